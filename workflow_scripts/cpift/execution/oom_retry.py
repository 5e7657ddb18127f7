"""Marker files that count a job's CUDA out-of-memory errors. They are deleted with the job's checkpoints."""

from pathlib import Path

from cpift.resources.constants import WORKING_MEMORY_FRACTIONS

MAX_OOM_RETRIES = len(WORKING_MEMORY_FRACTIONS) - 1


def get_oom_marker(scratch_directory: Path, world_size: int, oom_count: int) -> Path:
    """Return the file that exists if `world_size` ranks ran out of memory after `oom_count` earlier failures."""
    return scratch_directory / f"out-of-memory-{world_size}-{oom_count}"


def count_oom_errors(scratch_directory: Path, world_size: int) -> int:
    return len(list(scratch_directory.glob(f"out-of-memory-{world_size}-*")))


def count_oom_escalations(work_directory: Path) -> int:
    """Return the number of world sizes at which the job ran out of memory on every retry."""
    return len(list(work_directory.glob(f"*/out-of-memory-*-{MAX_OOM_RETRIES}")))
