"""Reads what earlier releases stored. No other module contains a fallback for an earlier format.

A `migrate_*` function converts a value in memory as it is loaded, and returns a current value unchanged. Files are
never rewritten, because their hashes are part of other jobs' cache keys.

A legacy result is one that cpift 0.1 wrote. It has no metadata file, and is listed among the managed paths instead.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

_SNAKEMAKE_TIMESTAMP = ".snakemake_timestamp"
_LEGACY_MODEL_FILE_PATTERNS = (
    *("model*.safetensors", "model.safetensors.index.json", "config.json", "generation_config.json", "cpift.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", _SNAKEMAKE_TIMESTAMP),
)


def is_legacy_result(output_directory: Path, path: str, managed_paths: Collection[str]) -> bool:
    """Return whether cpift 0.1 wrote the result at `path`. Snakemake left a timestamp in each directory result."""
    result = output_directory / path
    return path in managed_paths and (result.is_file() or (result / _SNAKEMAKE_TIMESTAMP).exists())


def list_legacy_results(output_directory: Path, managed_paths: Collection[str]) -> list[str]:
    """Return the paths of the user-visible legacy results in `output_directory`."""
    candidates = (path for path in managed_paths if not path.startswith(("logs/", "timings/", ".cpift/")))
    return [path for path in candidates if is_legacy_result(output_directory, path, managed_paths)]


def is_legacy_result_file(relative_path: str) -> bool:
    """Return whether cpift 0.1 wrote the file at `relative_path` in a legacy result. "." is a single-file result."""
    file_name = Path(relative_path).name
    return relative_path == "." or any(fnmatchcase(file_name, pattern) for pattern in _LEGACY_MODEL_FILE_PATTERNS)


def find_provenance_table(path: Path | None) -> Path | None:
    """Return `path` if that table exists. cpift 0.1 did not store the file and row that each example came from."""
    return path if path and path.exists() else None


def matches_unlabeled_table(table_hash: str, recorded_hashes: Iterable[str]) -> bool:
    """Return whether a new table without its `task` or `job` column has the hash that is recorded for its path.

    Earlier releases wrote no such column. Adding it would change the table's hash, and so retrain its dependents.
    """
    return table_hash in recorded_hashes


def migrate_task_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Add the fields that the `summary.json` of cpift 0.1 lacks."""
    return {"files": {}, "skipped_files": {}, "notes": [], "unused_columns": [], **summary}


def compare_legacy_source_hashes(summary: Mapping[str, Any], file_hashes: Iterable[str]) -> bool | None:
    """Return whether a `summary` from cpift 0.1 lists all of `file_hashes`, or None if the summary is newer.

    cpift 0.1 hashed every file that a source matched, even the files that it did not read.
    """
    if summary.get("files"):
        return None
    return set(file_hashes) <= {file_hash for hashes in summary["sha256"].values() for file_hash in hashes.values()}


def migrate_consolidation_result(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Add the validation errors to the `outcome` in `cpift.json`. cpift 0.1 selected the final model by loss."""
    return {"error": stored["loss"], "backbone_error": stored["backbone_loss"], **stored}


def migrate_checkpoint_metadata(stored: Mapping[str, Any], hash_progress: Callable[[Any], str]) -> dict[str, Any]:
    """Convert a `progress.json` without checksums, so that only the sizes of the checkpoint's files are verified."""
    if "checksums" in stored:
        return dict(stored)
    return {**stored, "checksums": {}, "progress_checksum": hash_progress(stored["progress"])}


def migrate_training_progress(progress: Mapping[str, Any]) -> dict[str, Any]:
    """Add `task_losses` to the step rows of a checkpoint from cpift 0.1. A snapshot of weights alone has no rows."""
    if "steps" not in progress:
        return dict(progress)
    return {**progress, "steps": [{"task_losses": {}, **row} for row in progress["steps"]]}
