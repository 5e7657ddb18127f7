"""Decides which jobs are stale, and makes Snakemake's scheduler agree.

Snakemake compares modification times, whereas cpift compares content hashes. So the output links of a current job get
an mtime no earlier than its inputs', and those of a stale job get an mtime in the distant past. Snakemake then sees
that a stale job's spec file is newer than its outputs, and runs the job.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from snakemake.io import ancient

from cpift.cache.invalidation import RerunReason, find_rerun_reasons
from cpift.cache.job_spec import JobSpec, flatten_paths
from cpift.cache.metadata import OutputMetadata
from cpift.cache.output_links import get_link_directory
from cpift.snakemake_integration.internals import SnakemakeInternals
from cpift.snakemake_integration.job_graph import Job, JobGraph
from cpift.utils.files import to_json, write_json

_STALE_MTIME_NS = 10**9
# Snakemake reruns a job whose input paths change, so renaming any of these three would rerun existing outputs.
_SPECS_DIRECTORY, _SPEC_FILE, _PREFLIGHT_MARKER_FILE = ".orders", "order.json", "checked"

_get_type_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


class RerunPlanner:
    def __init__(
        self,
        output_directory: Path,
        invocation_id: str,
        internals: SnakemakeInternals,
        job_graph: JobGraph,
        check_job_paths: Callable[[Job], None],
    ) -> None:
        self._output_directory, self._link_directory = output_directory, get_link_directory(output_directory)
        self._invocation_id, self._internals, self._job_graph = invocation_id, internals, job_graph
        self._check_job_paths = check_job_paths
        self.spec_directory = self._get_spec_directory(invocation_id)
        self.preflight_marker = self.spec_directory / _PREFLIGHT_MARKER_FILE
        self.required_jobs: set[Job] = set()  # the jobs in Snakemake's DAG, whether stale or current
        self._rerun_reasons: dict[Job, list[RerunReason]] = {}
        self._specs: dict[Job, JobSpec] = {}
        self._mtimes_ns: dict[Job, int] = {}

    def get_rerun_reasons(self, job: Job) -> list[RerunReason]:
        """Return why `job` is stale, followed by why its dependencies are. The list is empty if `job` is current."""
        if job not in self._rerun_reasons:
            dependencies = self._job_graph.get_dependencies(job)
            inherited = [reason for dependency in dependencies for reason in self.get_rerun_reasons(dependency)]
            self._check_job_paths(job)
            direct = find_rerun_reasons(self._build_spec(job), are_dependencies_current=not inherited)
            self._rerun_reasons[job] = list(dict.fromkeys(direct + inherited))
        return self._rerun_reasons[job]

    def list_scheduled_jobs(self) -> set[Job]:
        """Return the jobs that Snakemake runs in this invocation."""
        return {self._job_graph.find_job(rule, wildcards) for rule, wildcards in self._internals.list_scheduled_jobs()}

    def get_scheduled_reruns(self) -> dict[Job, list[RerunReason]]:
        """Return the rerun reasons of each stale, scheduled job that has results, in topological order."""
        jobs = self.list_scheduled_jobs()
        return {job: reasons for job, reasons in self._rerun_reasons.items() if reasons and job in jobs and job.outputs}

    def is_up_to_date(self, result_path: str) -> bool:
        """Return whether this run needs `result_path`, and every stale job that it depends on has now finished."""
        if not any(result_path in flatten_paths(job.outputs) for job in self.required_jobs):
            return False
        return all(
            not self.get_rerun_reasons(job) or self._read_last_invocation_id(job) == self._invocation_id
            for job in self._job_graph.get_transitive_dependencies(result_path)
        )

    def prepare_spec_input(self, job: Job) -> Any:
        """Write the spec file of `job`, set the mtimes of its output links, and return the file as a rule input."""
        spec_path = self._get_spec_path(job, self._select_invocation_id(job))
        if not self._internals.is_main_process:
            return str(spec_path)
        is_stale = bool(self.get_rerun_reasons(job))
        if job not in self.required_jobs:
            self.required_jobs.add(job)
            self._write_spec(job, spec_path)
            mtime_ns = _STALE_MTIME_NS if is_stale else self._compute_mtime_ns(job)
            for path in flatten_paths(job.outputs):
                with suppress(FileNotFoundError):
                    os.utime(self._link_directory / path, ns=(mtime_ns, mtime_ns), follow_symlinks=False)
        return str(spec_path) if is_stale else ancient(str(spec_path))

    def prepare_preflight_input(self, job: Job) -> Any:
        """Return the preflight marker of this run if `job` is stale, or else that of the run which executed `job`."""
        marker = self._get_spec_directory(self._select_invocation_id(job)) / _PREFLIGHT_MARKER_FILE
        if marker == self.preflight_marker:
            return str(marker)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        return ancient(str(marker))

    def _get_spec_directory(self, invocation_id: str) -> Path:
        return self._link_directory / _SPECS_DIRECTORY / invocation_id

    def _get_spec_path(self, job: Job, invocation_id: str) -> Path:
        # One directory per job: Snakemake caches directory listings, and would miss a file that is added later.
        return self._get_spec_directory(invocation_id) / job.name / _SPEC_FILE

    def _read_last_invocation_id(self, job: Job) -> str | None:
        """Return the id of the invocation that last executed `job`, or None if `job` has no stored result."""
        metadata = OutputMetadata.load_if_exists(self._output_directory, flatten_paths(job.outputs)[0])
        return metadata.invocation if metadata else None

    def _select_invocation_id(self, job: Job) -> str:
        """Return the id of the invocation whose spec file and preflight marker are inputs of `job`.

        A current job keeps those of its last execution, because Snakemake reruns a job whose input paths change.
        """
        if self._internals.is_main_process:
            is_stale = bool(self.get_rerun_reasons(job))
        else:
            is_stale = self._get_spec_path(job, self._invocation_id).exists()
        return (None if is_stale else self._read_last_invocation_id(job)) or self._invocation_id

    def _build_spec(self, job: Job) -> JobSpec:
        if job not in self._specs:
            config = job.config
            output_paths = (self._output_directory / path for path in flatten_paths(job.outputs))
            self._specs[job] = JobSpec(
                job=job.name,
                rule=job.rule,
                version=config.version,
                inputs=job.inputs,
                outputs=job.outputs,
                settings=_get_type_adapter(type(config)).dump_python(config, mode="json", exclude_unset=True),
                decisive=config.get_cache_key_fields(),
                user_files={role: list(map(str, files)) for role, files in config.get_user_files().items()},
                root=str(self._output_directory),
                invocation=self._invocation_id,
                forced=self._internals.is_forced(job.rule, output_paths),
            )
        return self._specs[job]

    def _write_spec(self, job: Job, spec_path: Path) -> None:
        # A current job needs a spec too: Snakemake may run the job for another reason, such as an earlier crash.
        spec = asdict(self._build_spec(job)) | {"invocation": self._select_invocation_id(job)}
        if not spec_path.exists() or spec_path.read_text(encoding="utf-8").strip() != to_json(spec):
            spec_path.parent.mkdir(parents=True, exist_ok=True)
            write_json(spec_path, spec)

    def _compute_mtime_ns(self, job: Job) -> int:
        """Return the latest mtime among the results of `job` and its upstream jobs, which a copy may have reordered."""
        if job not in self._mtimes_ns:
            mtimes_ns = [(self._output_directory / path).stat().st_mtime_ns for path in flatten_paths(job.outputs)]
            mtimes_ns += map(self._compute_mtime_ns, self._job_graph.get_dependencies(job))
            self._mtimes_ns[job] = max(mtimes_ns)
        return self._mtimes_ns[job]
