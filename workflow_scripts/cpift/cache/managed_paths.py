"""Identifies the files in the output directory that cpift wrote. No other file is ever deleted or replaced."""

import os
from pathlib import Path

from cpift.cache.hashing import compute_file_hash
from cpift.cache.metadata import OutputMetadata
from cpift.errors import UserError
from cpift.migrations import is_legacy_result, is_legacy_result_file
from cpift.utils.files import read_json

# Lists the logs and timing tables that cpift wrote. Results have metadata files instead.
MANAGED_PATHS_FILE = ".cpift/owned.json"


def read_managed_paths(output_directory: Path) -> set[str]:
    """Return the paths in MANAGED_PATHS_FILE, or an empty set if that file is missing or corrupt."""
    try:
        return set(read_json(output_directory / MANAGED_PATHS_FILE))
    except FileNotFoundError, NotADirectoryError, ValueError, TypeError:
        return set()


def list_job_log_paths(job_name: str) -> list[str]:
    """Return the paths of a job's log and timing table."""
    return [f"logs/{job_name}.log", f"timings/{job_name}.tsv"]


def is_replaceable(output_directory: Path, path: str) -> bool:
    """Return whether `path` is absent, or is known to be a result that cpift wrote."""
    result = output_directory / path
    if path.startswith(".cpift/") or not os.path.lexists(result):
        return True
    return not result.is_symlink() and bool(
        OutputMetadata.load_if_exists(output_directory, path)
        or is_legacy_result(output_directory, path, read_managed_paths(output_directory))
    )


def check_path_is_managed(output_directory: Path, path: str) -> None:
    """Raise UserError if `path` exists and cpift did not write it."""
    if not is_replaceable(output_directory, path):
        raise UserError(
            f"config: output: {output_directory / path} was not made by cpift and would be replaced. "
            "Move it, or choose another `output`"
        )


def is_deletable(path: str, metadata: OutputMetadata | None, relative_path: str, file: Path) -> bool:
    """Return whether `file`, committed as `relative_path` in the result at `path`, has no content from the user."""
    if path.startswith(".cpift/"):
        return True
    if metadata is None:
        return is_legacy_result_file(relative_path)
    if relative_path not in metadata.files:
        return False
    fingerprint = metadata.files[relative_path]
    is_truncated = file.is_file() and file.suffix == ".safetensors" and file.stat().st_size < fingerprint.size
    amended_hashes = metadata.amended_hashes.get(relative_path, [])
    is_amended = bool(amended_hashes) and file.is_file() and compute_file_hash(file) in amended_hashes
    return is_truncated or is_amended or fingerprint.matches_file(file)
