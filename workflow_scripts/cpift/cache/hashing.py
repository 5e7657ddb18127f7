"""Content hashes of values and files. A file's hash is cached until its `stat` metadata changes."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash

from cpift.cache.output_links import HASH_CACHE_DIRECTORY
from cpift.utils.files import to_json

# Timestamps have a coarse resolution, so a file younger than this may change again and keep the same timestamp.
_MIN_CACHEABLE_AGE_SECONDS = 2


def hash_value(value: object) -> str:
    return hash_text(to_json(value))


def hash_text(text: str) -> str:
    """Return the content hash of a UTF-8 file that holds `text`."""
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))


def compute_file_hash(path: Path) -> str:
    """Read the file at `path` and return its content hash, bypassing the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def hash_file(path: Path) -> str:
    """Return the content hash of the file at `path`, from the cache if possible."""
    return get_cached_hash(path, compute_file_hash)


def get_cached_hash(path: Path, compute_hash: Callable[[Path], str], kind: str | None = None) -> str:
    """Return `compute_hash(path)`, cached until the file's metadata changes. Each `kind` is cached separately."""
    status = path.stat()
    # Include ctime because, unlike mtime, it cannot be restored after an edit.
    metadata = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    entry = HASH_CACHE_DIRECTORY / hash_value([os.path.realpath(path), kind])
    with suppress(OSError):
        cached_metadata, _, cached_hash = entry.read_text().partition(":")
        if cached_metadata == metadata and cached_hash.endswith("\n"):
            return cached_hash.strip()
    is_cacheable = time.time() - status.st_ctime > _MIN_CACHEABLE_AGE_SECONDS
    content_hash = compute_hash(path)
    if is_cacheable:
        HASH_CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        entry.write_text(f"{metadata}:{content_hash}\n")
    return content_hash
