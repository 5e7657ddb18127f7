"""A job's settings and paths. They are written to a file at planning time, so later config edits do not affect it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cpift.utils.files import read_json

NamedPaths = Mapping[str, str | list[str]]  # A rule's inputs or outputs, relative to the output directory.


def flatten_paths(paths: NamedPaths) -> list[str]:
    return [path for entry in paths.values() for path in ([entry] if isinstance(entry, str) else entry)]


@dataclass(frozen=True)
class JobSpec:
    job: str  # The job's name, such as `probe-math` or `sweeps/percent-1/overlap`.
    rule: str
    version: int
    inputs: NamedPaths
    outputs: NamedPaths
    settings: dict[str, Any]
    decisive: dict[str, Any]  # The settings that are part of the cache key.
    user_files: dict[str, list[str]]
    root: str  # The output directory.
    invocation: str  # The ID of the Snakemake invocation that planned the job.
    forced: bool = False

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**read_json(path))


def get_work_directory(output_directory: Path, job_name: str) -> Path:
    """Return the directory for a job's uncommitted outputs and checkpoints."""
    return output_directory / ".cpift/work" / job_name.replace("/", "+").lstrip(".")


def get_time_limit_marker(output_directory: Path, job_name: str) -> Path:
    """Return the file that exists if the job's last attempt saved its progress and stopped before its time limit."""
    return get_work_directory(output_directory, job_name) / "stopped-at-time-limit"
