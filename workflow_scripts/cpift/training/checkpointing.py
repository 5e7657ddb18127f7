"""Stores training state as torch distributed checkpoints, which can be loaded with any world size."""

import logging
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
lazy import torch.distributed.checkpoint as dcp  # it takes a second, and short jobs never save

from cpift.errors import UserError
from cpift.migrations import migrate_checkpoint_metadata, migrate_training_progress
from cpift.models.runtime import Runtime
from cpift.training.checksums import ChecksumRecorder, compute_file_checksum
from cpift.utils.files import read_json, remove_path, to_json, write_atomically, write_json
from cpift.utils.parquet import FORMAT_VERSION

log = logging.getLogger(__name__)

_PROGRESS_FILE = "progress.json"
Progress = dict[str, Any]


def get_checkpoint_name(step: int) -> str:
    return f"step-{step:09}"


class CheckpointManager:
    """Saves, verifies and prunes the checkpoints of one training job.

    A checkpoint is written to a temporary directory and then renamed, and its checksums are verified before it is
    loaded. Every method is a collective: all ranks must call it together.
    """

    def __init__(self, directory: Path, runtime: Runtime) -> None:
        self._directory, self._runtime = directory, runtime

    def register_attempt(self) -> int:
        """Record that the job has started, and return the attempt number, from 1."""
        return self._add_marker("attempt")

    def get_retry_count(self) -> int:
        """Return how many times `record_retry` was called, in this or an earlier attempt."""
        return self._count_markers("retry")

    def record_retry(self) -> None:
        """Delete all checkpoints, so that training restarts from step 0, and increment the retry count."""
        for kind in ("step", "best", "stage", "output"):
            self.prune_checkpoints(kind, set())
        self._add_marker("retry")

    def _count_markers(self, kind: str) -> int:
        return self._broadcast_from_rank_zero(len(list(self._directory.glob(f"{kind}-*"))))

    def _broadcast_from_rank_zero(self, value: int) -> int:
        """Return the `value` of rank 0. A network file system may list a directory differently on other nodes."""
        return int(self._runtime.all_reduce_sum(torch.tensor([value if self._runtime.rank == 0 else 0])))

    def _add_marker(self, kind: str) -> int:
        number = self._count_markers(kind) + 1
        if self._runtime.rank == 0:
            self._directory.mkdir(parents=True, exist_ok=True)
            (self._directory / f"{kind}-{number}").touch()
        return number

    def find_latest_checkpoint(
        self, get_dependencies: Callable[[Progress], Iterable[str]] = lambda progress: ()
    ) -> tuple[str, Progress] | None:
        """Return the name and progress of the newest intact step checkpoint, or None if there is none.

        The checkpoints that `get_dependencies` lists for it must be intact too.
        """
        steps = sorted(int(path.name.removeprefix("step-")) for path in self._directory.glob("step-" + "[0-9]" * 9))
        while step := self._broadcast_from_rank_zero(steps.pop() if steps else 0):
            name = get_checkpoint_name(step)
            progress = self._read_verified_progress(name)
            if progress is not None and all(
                self._read_verified_progress(other) is not None for other in get_dependencies(progress)
            ):
                return name, migrate_training_progress(progress)
            log.warning(f"skipping the resume checkpoint {name}: it or one of its dependencies is corrupt")
        return None

    def _read_verified_progress(self, name: str) -> Progress | None:
        """Return the progress in checkpoint `name`, or None if it is corrupt. The ranks share the hashing."""
        directory, runtime = self._directory / name, self._runtime
        try:
            metadata = read_json(directory / _PROGRESS_FILE)
            if metadata["format_version"] > FORMAT_VERSION:
                raise UserError(f"{directory} is from a newer cpift. Upgrade cpift to resume from it.")
            metadata = migrate_checkpoint_metadata(metadata, _hash_progress)
            progress: Progress | None = metadata["progress"]
            is_intact = all((directory / file).stat().st_size == size for file, size in metadata["files"].items())
            local_checksums = sorted(metadata["checksums"].items())[runtime.rank :: runtime.world_size]
            is_intact = is_intact and metadata["progress_checksum"] == _hash_progress(progress)
            is_intact = is_intact and all(
                compute_file_checksum(directory / file) == checksum for file, checksum in local_checksums
            )
        except FileNotFoundError, ValueError, KeyError, TypeError:
            progress, is_intact = None, False
        return None if runtime.all_reduce_sum(torch.tensor([int(not is_intact)])) else progress

    def save_checkpoint(self, name: str, tensors: dict[str, Any], progress: Progress) -> None:
        partial_directory, recorder = self._directory / "partial", ChecksumRecorder()
        if self._runtime.rank == 0:
            remove_path(partial_directory)
        self._runtime.barrier()
        self._save_or_load(tensors, partial_directory, recorder)
        write_json(partial_directory / f"checksums-{self._runtime.rank}.json", recorder.checksums)
        self._runtime.barrier()
        if self._runtime.rank == 0:
            checksums: dict[str, str] = {}
            for path in list(partial_directory.glob("checksums-*.json")):
                checksums |= read_json(path)
                path.unlink()
            self._write_progress(partial_directory, list(partial_directory.iterdir()), checksums, progress)
            remove_path(self._directory / name)
            partial_directory.rename(self._directory / name)
        self._runtime.barrier()

    def register_directory(self, name: str, directory: Path) -> None:
        """Record the checksums of the files in the external `directory` as the checkpoint `name`."""
        if self._runtime.rank == 0:
            self._write_progress(
                self._directory / name, [path for path in directory.rglob("*") if path.is_file()], {}, {}
            )

    def _write_progress(
        self, directory: Path, paths: Iterable[Path], known_checksums: Mapping[str, str], progress: Progress
    ) -> None:
        files = {os.path.relpath(path, directory): path for path in paths}
        metadata = {
            "format_version": FORMAT_VERSION,
            "files": {name: path.stat().st_size for name, path in files.items()},
            "checksums": {
                name: known_checksums.get(name) or compute_file_checksum(path) for name, path in files.items()
            },
            "progress": progress,
            "progress_checksum": _hash_progress(progress),
        }
        write_atomically(directory / _PROGRESS_FILE, to_json(metadata))

    def load_checkpoint(self, name: str, tensors: dict[str, Any], verify: bool = True) -> None:
        """Load the checkpoint `name` into `tensors`. One from `find_latest_checkpoint` is already verified."""
        if verify and self._read_verified_progress(name) is None:
            raise UserError(
                f"the checkpoint {self._directory / name} is corrupt. "
                "Check the disk, then run again to retrain from an earlier checkpoint"
            )
        self._save_or_load(tensors, self._directory / name)

    def prune_checkpoints(self, kind: str, names_to_keep: set[str | None]) -> None:
        """Delete the checkpoints named `<kind>-*`, except those in `names_to_keep`."""
        if self._runtime.rank == 0:
            for checkpoint in self._directory.glob(f"{kind}-*"):
                if checkpoint.name not in names_to_keep:
                    (checkpoint / _PROGRESS_FILE).unlink(missing_ok=True)
                    remove_path(checkpoint)

    def _save_or_load(self, tensors: dict[str, Any], directory: Path, recorder: ChecksumRecorder | None = None) -> None:
        """Save `tensors` to `directory` through `recorder`, or load them from it if `recorder` is None."""
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                is_single_process = not self._runtime.is_distributed
                if recorder is None:
                    dcp.load(tensors, checkpoint_id=directory, no_dist=is_single_process)
                else:
                    # On a GPU, write one file per tensor: the writer holds its host copies until their file is closed.
                    single_file = not self._runtime.on_gpu
                    writer = dcp.FileSystemWriter(directory, single_file_per_rank=single_file, per_thread_copy_ahead=0)
                    writer.fs.create_stream = recorder.create_stream  # type: ignore[method-assign]
                    dcp.save(tensors, storage_writer=writer, no_dist=is_single_process)
        except dcp.CheckpointException as error:
            failure = next(iter(error.failures.values()))[0]
        else:
            return
        raise failure  # raised outside `except`, so that it keeps its original cause, such as a full disk


def _hash_progress(progress: Progress | None) -> str:
    return xxhash.xxh3_128_hexdigest(to_json(progress).encode())
