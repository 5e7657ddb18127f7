"""Atomically replaces a job's previous outputs with its new outputs.

Every write that needs disk space happens first, in staging paths next to the previous outputs. Writing a journal file
then commits the job, and only renames and deletions follow. If the job is killed during those, the next run reads the
journal and completes them.
"""

import os
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from cpift.cache.job_spec import JobSpec, flatten_paths, get_work_directory
from cpift.cache.managed_paths import check_path_is_managed, is_deletable
from cpift.cache.metadata import CacheKey, FileFingerprint, OutputMetadata, get_metadata_path, iterate_result_files
from cpift.errors import UserError
from cpift.utils.files import read_json, remove_path, to_json, write_atomically

_JOURNAL_FILE = "publishing.json"


def create_job_lock(work_directory: Path) -> FileLock:
    return FileLock(work_directory.with_name(f"{work_directory.name}.lock"))


def _get_staging_path(path: Path, version: str) -> Path:
    """Return a hidden sibling of `path` for its `new` or `old` version. A sibling can be renamed atomically."""
    return path.with_name(f".{path.name}.cpift-{version}")


def commit_outputs(job_spec: JobSpec, cache_key: CacheKey, source_directory: Path) -> None:
    """Move the job's outputs from `source_directory` to the same relative paths in the output directory."""
    output_directory, paths = Path(job_spec.root), flatten_paths(job_spec.outputs)
    journal = get_work_directory(output_directory, job_spec.job) / _JOURNAL_FILE
    try:
        for path in paths:
            check_path_is_managed(output_directory, path)
            new_result = _get_staging_path(output_directory / path, "new")
            new_result.parent.mkdir(parents=True, exist_ok=True)
            remove_path(new_result)
            shutil.move(source_directory / path, new_result)
            files = {
                str(file.relative_to(new_result)): _fsync_and_fingerprint_file(file, output_directory)
                for file in iterate_result_files(new_result)
            }
            metadata = OutputMetadata(job_spec.job, job_spec.invocation, cache_key, files)
            write_atomically(_get_staging_path(get_metadata_path(output_directory, path), "new"), metadata.to_json())
        write_atomically(journal, to_json(paths))
    except BaseException:
        for path in () if journal.exists() else paths:
            remove_path(_get_staging_path(output_directory / path, "new"))
        raise
    finish_commit(output_directory, journal.parent)


def refresh_metadata(job_spec: JobSpec, cache_key: CacheKey) -> None:
    """After a cache hit, store the current invocation ID and `cache_key` in the metadata of the job's outputs."""
    output_directory = Path(job_spec.root)
    for path in flatten_paths(job_spec.outputs):
        if metadata := OutputMetadata.load_if_exists(output_directory, path):
            refreshed = replace(metadata, invocation=job_spec.invocation, identity=cache_key)
            write_atomically(get_metadata_path(output_directory, path), refreshed.to_json())


def _fsync_and_fingerprint_file(file: Path, output_directory: Path) -> FileFingerprint:
    """Flush `file` to disk, or make it relative if it is a symlink within the project, and return its fingerprint."""
    if not file.is_symlink():
        with file.open("rb") as stream:
            os.fsync(stream.fileno())  # A network file system may not report a full disk until fsync.
    elif all(path.resolve().is_relative_to(Path.cwd()) for path in (file, output_directory)):
        # A relative symlink to the user's weights stays valid if the project directory is moved.
        relative_target = os.path.relpath(file.resolve(), file.parent.resolve())
        file.unlink()
        file.symlink_to(relative_target)
    return FileFingerprint.from_file(file)


def finish_commit(output_directory: Path, work_directory: Path) -> None:
    """Complete the commit in the job's journal, if any. Idempotent; the caller must hold the job's lock."""
    journal = work_directory / _JOURNAL_FILE
    if not journal.exists():
        return
    try:
        paths = read_json(journal)
    except ValueError:
        raise UserError(f"{journal} is corrupt. Delete it and run again; incomplete results are rebuilt") from None
    previous_metadata = {path: OutputMetadata.load_if_exists(output_directory, path) for path in paths}
    for path in paths:
        result, new_result = output_directory / path, _get_staging_path(output_directory / path, "new")
        if os.path.lexists(new_result):
            if os.path.lexists(result):
                result.rename(_get_staging_path(result, "old"))
            new_result.rename(result)
    for path in paths:
        _remove_old_output(
            path, previous_metadata[path], _get_staging_path(output_directory / path, "old"), output_directory / path
        )
        if (staged_metadata := _get_staging_path(get_metadata_path(output_directory, path), "new")).exists():
            staged_metadata.replace(get_metadata_path(output_directory, path))
    journal.unlink()


def finish_interrupted_commits(output_directory: Path) -> None:
    """Complete the commits of jobs that were killed after writing their journal."""
    for journal in output_directory.glob(f".cpift/work/*/{_JOURNAL_FILE}"):
        try:
            with create_job_lock(journal.parent).acquire(timeout=0):
                finish_commit(output_directory, journal.parent)
        except Timeout:  # The job is still running, and completes the commit itself.
            continue


def _remove_old_output(
    path: str, metadata: OutputMetadata | None, old_result: Path, new_result: Path, relative_path: str = "."
) -> None:
    """Delete the files that cpift wrote in `old_result`, and move the user's files, such as .git, to `new_result`."""
    source, target = old_result / relative_path, new_result / relative_path
    if not os.path.lexists(source):
        return
    if source.is_dir() and not source.is_symlink():
        has_managed_files = path.startswith(".cpift/") or (
            metadata and any(Path(f).is_relative_to(relative_path) for f in metadata.files)
        )
        if not (has_managed_files or target.exists()):
            _move_user_file(source, target)
            return
        for entry in list(source.iterdir()):
            _remove_old_output(path, metadata, old_result, new_result, str(Path(relative_path, entry.name)))
        source.rmdir()
    elif is_deletable(path, metadata, relative_path, source):
        source.unlink()
    else:
        _move_user_file(source, target)


def _move_user_file(source: Path, target: Path) -> None:
    """Move `source` to `target` or, if `target` exists, to a name such as `README.edited-1.md`."""
    alternatives = (target.with_name(f"{target.stem}.edited-{number}{target.suffix}") for number in count(1))
    unused_path = next(path for paths in ([target], alternatives) for path in paths if not os.path.lexists(path))
    unused_path.parent.mkdir(parents=True, exist_ok=True)
    source.rename(unused_path)
