"""Removes results that are not part of the current run. Files that cpift did not write are kept."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from cpift.cache.job_spec import get_work_directory
from cpift.cache.managed_paths import MANAGED_PATHS_FILE, is_deletable, list_job_log_paths, read_managed_paths
from cpift.cache.metadata import (
    METADATA_DIRECTORY,
    OutputMetadata,
    find_replaced_inputs,
    get_metadata_path,
    iterate_result_files,
    list_recorded_results,
)
from cpift.migrations import list_legacy_results
from cpift.utils.files import remove_path, to_json, write_atomically


def is_valid_optional_result(output_directory: Path, path: str) -> bool:
    """Return whether `path` is built only on request, and was built from the current results."""
    is_optional = Path(path).name == "adapter" or path.startswith(("compared/", ".cpift/"))
    return is_optional and not find_replaced_inputs(output_directory, path)


def remove_results(output_directory: Path, is_obsolete: Callable[[str], bool]) -> list[str]:
    """Remove the results that `is_obsolete` selects, with the logs of their jobs. Return the removed paths."""
    managed_paths = read_managed_paths(output_directory)
    metadata_by_path = {
        path: OutputMetadata.load_if_exists(output_directory, path) for path in list_recorded_results(output_directory)
    }
    metadata_by_path = dict.fromkeys(list_legacy_results(output_directory, managed_paths)) | metadata_by_path
    obsolete = sorted(filter(is_obsolete, metadata_by_path))
    removed = [path for path in obsolete if _remove_result(output_directory, path, metadata_by_path[path])]

    remaining_jobs = {metadata.job for path, metadata in metadata_by_path.items() if metadata and path not in obsolete}
    obsolete_jobs = {metadata.job for metadata in metadata_by_path.values() if metadata} - remaining_jobs
    log_paths = managed_paths.intersection(path for job in obsolete_jobs for path in list_job_log_paths(job))
    _remove_files((output_directory / path for path in log_paths), output_directory)
    for job in obsolete_jobs:
        _remove_files((output_directory / "tensorboard" / job).glob("events.out.tfevents.*"), output_directory)
        remove_path(get_work_directory(output_directory, job))
    if obsolete:
        write_atomically(
            output_directory / MANAGED_PATHS_FILE, to_json(sorted(managed_paths - log_paths - set(obsolete)))
        )
    return removed


def _remove_result(output_directory: Path, path: str, metadata: OutputMetadata | None) -> bool:
    """Delete the files that cpift wrote for one result. Return whether there were any."""
    result = output_directory / path
    files = iterate_result_files(result) if result.exists() and not result.is_symlink() else ()
    deletable = [file for file in files if is_deletable(path, metadata, str(file.relative_to(result)), file)]
    _remove_files(deletable, output_directory)
    with suppress(OSError):  # Removes the result only if it is an empty directory.
        result.rmdir()
    # Keep the metadata while user files remain in the result, so that a later run may commit to this path.
    if not os.path.lexists(result):
        _remove_files([get_metadata_path(output_directory, path)], output_directory / METADATA_DIRECTORY)
    return bool(deletable)


def _remove_files(files: Iterable[Path], top_directory: Path) -> None:
    """Delete `files`, and the directories below `top_directory` that this leaves empty."""
    for file in list(files):
        file.unlink(missing_ok=True)
        with suppress(OSError):
            for directory in file.relative_to(top_directory).parents[:-1]:
                (top_directory / directory).rmdir()
