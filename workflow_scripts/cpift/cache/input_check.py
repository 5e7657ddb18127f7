"""Detects a change to a job's inputs while the job runs, so that its cache key matches the bytes it read."""

from pathlib import Path

from cpift.cache.job_spec import JobSpec, flatten_paths
from cpift.cache.metadata import OutputMetadata
from cpift.errors import UserError
from cpift.utils.files import remove_path


class InputChangedError(UserError):
    """An input file changed while the job was running."""


def _read_file_status(file: Path) -> tuple[int, ...] | None:
    """Return the `stat` fields that any write to `file` changes, or None if `file` is missing."""
    try:
        status = file.stat()
    except FileNotFoundError, NotADirectoryError:
        return None
    # Unlike mtime, ctime cannot be restored. A new hard link changes it too, and jobs link weight files.
    change_time = 0 if file.suffix == ".safetensors" else status.st_ctime_ns
    return status.st_ino, status.st_size, status.st_mtime_ns, change_time


class InputMonitor:
    """A snapshot of the state of a job's inputs. Create it before computing the job's cache key.

    The user's files are compared by `stat` fields, which also reveal an edit that was reverted. Other jobs' results
    are compared by content, so that touching one does not discard hours of training.
    """

    def __init__(self, job_spec: JobSpec) -> None:
        output_directory = Path(job_spec.root)
        self._file_statuses = {file: _read_file_status(file) for file in map(Path, flatten_paths(job_spec.user_files))}
        self._metadata_by_result = {
            output_directory / path: metadata
            for path in flatten_paths(job_spec.inputs)
            if (metadata := OutputMetadata.load_if_exists(output_directory, path))
        }

    def check_input_results(self) -> None:
        """Raise InputChangedError if a result that the job reads differs from its metadata."""
        for result, metadata in self._metadata_by_result.items():
            if integrity_error := metadata.find_integrity_error(result):
                raise InputChangedError(
                    f"{integrity_error}, so this job wrote no outputs. Run again to rebuild that input."
                )

    def discard_if_changed(self, scratch_directory: Path) -> None:
        """If any input has changed, delete `scratch_directory`, with its checkpoints, and raise InputChangedError."""
        try:
            self._check_user_files()
            self.check_input_results()
        except InputChangedError:
            remove_path(scratch_directory)
            raise

    def _check_user_files(self) -> None:
        for file, status in self._file_statuses.items():
            if _read_file_status(file) != status:
                raise InputChangedError(
                    f"{file} changed while this job was running, so the job wrote no outputs. "
                    "Run again once the file is no longer being written."
                )
