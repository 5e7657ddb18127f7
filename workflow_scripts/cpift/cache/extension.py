"""Finds the tasks of the run in `extends` that must be trained again."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cpift.cache.hashing import get_cached_hash
from cpift.config import Config, parse_config
from cpift.config.extension import find_finished_data
from cpift.data.io.discovery import DataFile
from cpift.data.io.sources import TaskSources, find_task_sources
from cpift.errors import UserError
from cpift.migrations import compare_legacy_source_hashes
from cpift.utils.files import read_json


def find_tasks_to_retrain(raw_config: Mapping[str, Any]) -> list[str]:
    """Return the inherited tasks that are listed in `relearn`, or whose source files have changed."""
    # Omit `baselines` and `fusion`, whose validation depends on the tasks that this function returns.
    config = parse_config({key: value for key, value in raw_config.items() if key not in ("baselines", "fusion")})
    task_names = sorted({*config.relearn, *_find_tasks_with_changed_files(config)})
    if not task_names and {task.name: task for task in config.tasks} == config.previous_run_tasks:
        raise UserError(
            f"config: tasks: nothing differs from the run in {config.extends}; list a task to train, or change one"
        )
    return task_names


def _find_tasks_with_changed_files(config: Config) -> Iterator[str]:
    """Yield the inherited tasks whose files changed. A task whose files are missing reuses the run's stored rows."""
    for name, task in config.inherited_tasks.items():
        try:
            sources = find_task_sources(task)
        except UserError:
            continue
        summary_path = find_finished_data(Path(str(config.extends)).expanduser()) / "data" / name / "summary.json"
        if summary_path.exists() and not matches_summary(sources, read_json(summary_path)):
            yield name


def matches_summary(sources: TaskSources, summary: Mapping[str, Any]) -> bool:
    """Return whether each split's local files hold the bytes that the task's `summary` records for that split."""
    file_hashes = (
        _hash_data_file(DataFile(file, file.name)) for source in sources.by_split.values() for file in source.files
    )
    if (is_legacy_match := compare_legacy_source_hashes(summary, file_hashes)) is not None:
        return is_legacy_match
    recorded = {split: sorted(hashes.values()) for split, hashes in summary["sha256"].items()}
    current = {
        split: sorted(map(_hash_data_file, source.location))
        for split, source in sources.by_split.items()
        if isinstance(source.location, tuple)
    }
    remote_splits = sources.by_split.keys() - current.keys()
    return current == {split: hashes for split, hashes in recorded.items() if split not in remote_splits}


def _hash_data_file(data_file: DataFile) -> str:
    """Return the SHA-256 of a file, or of one member of a zip archive."""

    def compute_hash(_: Path) -> str:
        with data_file.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return get_cached_hash(data_file.path, compute_hash, f"sha256 {data_file.member}")
