"""The state behind the live view: job counts per phase, and the latest progress of each running job."""

import re
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

_PROGRESS_PATTERN = re.compile(r"^((?:step|fitted layer) .*)  (.* left)$", re.MULTILINE)
_LOG_TAIL_BYTES = 4096


class RunningJob(NamedTuple):
    phase: str
    log_path: Path | None

    def get_status_line(self) -> str:
        """Return the job's name and the last progress line in its log. Cluster jobs log to a shared file system."""
        if not self.log_path:
            return self.phase
        matches = [("", "waiting")]
        with suppress(OSError), self.log_path.open("rb") as file:
            file.seek(max(0, self.log_path.stat().st_size - _LOG_TAIL_BYTES))
            matches = _PROGRESS_PATTERN.findall(file.read().decode(errors="replace"))
        return "  ".join([self.log_path.stem, *reversed(matches[-1] if matches else ())])


class ProgressState:
    def __init__(self, job_count_by_rule: Mapping[str, int], phase_by_rule: Mapping[str, str | None]) -> None:
        self._phase_by_rule = {**phase_by_rule, "total": None}  # Snakemake adds the key "total" to its job counts.
        total_counts = Counter(dict.fromkeys(filter(None, phase_by_rule.values()), 0))  # fixes the order of phases
        for rule, job_count in job_count_by_rule.items():
            if phase := self._phase_by_rule.get(rule, rule):
                total_counts[phase] += job_count
        self.total_counts, self.finished_counts = +total_counts, Counter[str]()  # Unary + drops empty phases.
        self.running_jobs: dict[int, RunningJob] = {}
        self._start_time = time.monotonic()

    def start_job(self, job_id: int, rule: str, log_paths: list[str]) -> None:
        if phase := self._phase_by_rule.get(rule, rule):
            self.running_jobs[job_id] = RunningJob(phase, Path(log_paths[0]) if log_paths else None)

    def finish_job(self, job_id: int, has_failed: bool = False) -> str | None:
        """Record the end of a job. Return its phase if all jobs of that phase have now succeeded."""
        if (job := self.running_jobs.pop(job_id, None)) is None or has_failed:
            return None
        self.finished_counts[job.phase] += 1
        return job.phase if self.finished_counts[job.phase] == self.total_counts[job.phase] else None

    @property
    def elapsed_time(self) -> timedelta:
        return timedelta(seconds=round(time.monotonic() - self._start_time))

    def get_status_lines(self, phase: str | None = None) -> list[str]:
        """Return a status line for each running job of `phase`, or of all phases if `phase` is None."""
        return [job.get_status_line() for job in list(self.running_jobs.values()) if phase in (None, job.phase)]
