"""Checksums of checkpoint files, computed during the write because reading them back would double a save's I/O."""

import hashlib
import io
import os
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash


def compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


class _HashingWriter(io.BufferedWriter):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.digest = xxhash.xxh3_128()

    def write(self, data: Buffer, /) -> int:
        self.digest.update(memoryview(data))
        return super().write(data)


class ChecksumRecorder:
    """Opens files for sequential writing, and keeps their `checksums` by file name."""

    def __init__(self) -> None:
        self.checksums: dict[str, str] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[io.IOBase]:
        """Open `path`. The signature is that of `create_stream` in torch's distributed checkpoint file system."""
        with _HashingWriter(path) as stream:
            yield stream
        self.checksums[Path(path).name] = stream.digest.hexdigest()
