"""Per-output metadata: the cache key of the job that wrote the output, and a fingerprint of each of its files.

The field names of CacheKey and OutputMetadata are stored in the metadata files, and must not be renamed.
"""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

from cpift.cache.hashing import compute_file_hash, hash_file, hash_value
from cpift.cache.job_spec import JobSpec, flatten_paths
from cpift.errors import UserError
from cpift.utils.files import read_json
from cpift.utils.format_version import FORMAT_VERSION

METADATA_DIRECTORY = ".cpift/records"

HashedPath = tuple[str, str]  # A path and the hash of its content.


@dataclass(frozen=True)
class CacheKey:
    """Everything that determines a job's outputs. The input paths are not hashed; they appear in rerun reasons."""

    rule: str
    version: int
    settings: dict[str, Any]
    user_files: dict[str, list[HashedPath]]  # Keyed by role.
    inputs: dict[str, list[HashedPath]]  # Keyed by input name. An input that is not built yet has the hash "".

    @classmethod
    def from_job_spec(cls, job_spec: JobSpec) -> Self:
        def get_result_hash(path: str) -> str:
            metadata = OutputMetadata.load_if_exists(Path(job_spec.root), path)
            return metadata.hash if metadata else ""

        files = {role: [(path, hash_file(Path(path))) for path in paths] for role, paths in job_spec.user_files.items()}
        inputs = {
            name: [(path, get_result_hash(path)) for path in flatten_paths({name: paths})]
            for name, paths in job_spec.inputs.items()
        }
        return cls(job_spec.rule, job_spec.version, job_spec.decisive, files, inputs)

    @property
    def named_user_files(self) -> dict[str, list[tuple[str, str]]]:
        """The user's files as (file name, hash). The name selects the format and is stored with the model."""
        return {
            role: [(Path(path).name, content_hash) for path, content_hash in hashed_paths]
            for role, hashed_paths in self.user_files.items()
        }

    @property
    def hash(self) -> str:
        inputs = {
            name: [content_hash for _, content_hash in hashed_paths] for name, hashed_paths in self.inputs.items()
        }
        return hash_value([self.rule, self.version, self.settings, self.named_user_files, inputs])


class FileFingerprint(NamedTuple):
    """The size, modification time and content hash of a file when cpift committed it."""

    size: int
    mtime_ns: int
    hash: str

    @classmethod
    def from_file(cls, file: Path) -> Self:
        status = file.stat()
        return cls(status.st_size, status.st_mtime_ns, (hash_file if file.is_symlink() else compute_file_hash)(file))

    def matches_file(self, file: Path) -> bool:
        """Return whether `file` is unchanged. The content is hashed only if the modification time differs."""
        try:
            status = file.stat()
        except OSError:
            return False
        return status.st_size == self.size and (status.st_mtime_ns == self.mtime_ns or hash_file(file) == self.hash)


@dataclass(frozen=True)
class OutputMetadata:
    job: str
    invocation: str
    identity: CacheKey
    files: dict[str, FileFingerprint]  # Keyed by path within the result, or by "." for a single-file result.
    # The hashes that a file in `files` may have since cpift amended it. They are not part of the result's hash.
    amended_hashes: dict[str, list[str]] = field(default_factory=dict)

    @property
    def hash(self) -> str:
        return hash_value({name: fingerprint.hash for name, fingerprint in self.files.items()})

    def find_integrity_error(self, result: Path) -> str | None:
        """Return a message if a file of `result` is missing or was modified, else None."""
        if not result.exists():
            return f"{result} is missing"
        for name, fingerprint in self.files.items():
            file = result / name
            if not (fingerprint.matches_file(file) or (name != "." and _is_allowed_edit(file))):
                return f"{file} is {'modified or corrupt' if file.exists() else 'missing'}"
        return None

    def to_json(self) -> str:
        stored = {"format_version": FORMAT_VERSION, **asdict(self)}
        if not self.amended_hashes:
            del stored["amended_hashes"]
        return json.dumps(stored)

    @classmethod
    def from_file(cls, file: Path) -> Self | None:
        try:
            stored = read_json(file)
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"{file} is from a newer cpift. Upgrade cpift to continue this run.")
            files = {name: FileFingerprint(*fingerprint) for name, fingerprint in stored["files"].items()}
            identity = CacheKey(**stored["identity"])
            return cls(stored["job"], stored["invocation"], identity, files, stored.get("amended_hashes", {}))
        except FileNotFoundError, NotADirectoryError:
            return None
        except ValueError, KeyError, TypeError:
            raise UserError(
                f"{file} is corrupt. Delete it, move away the result that it describes, and run again"
            ) from None

    @classmethod
    def load_if_exists(cls, output_directory: Path, path: str) -> Self | None:
        """Load the metadata of the result at `path`, or return None if it has none."""
        return cls.from_file(get_metadata_path(output_directory, path))


def is_cache_hit(job_spec: JobSpec, cache_key: CacheKey) -> bool:
    """Return whether the job is not forced, and all its outputs are intact and were built with `cache_key`."""
    output_directory = Path(job_spec.root)
    metadata_by_path = {
        path: OutputMetadata.load_if_exists(output_directory, path) for path in flatten_paths(job_spec.outputs)
    }
    return (
        bool(metadata_by_path)
        and not job_spec.forced
        and all(
            metadata
            and metadata.identity.hash == cache_key.hash
            and not metadata.find_integrity_error(output_directory / path)
            for path, metadata in metadata_by_path.items()
        )
    )


def get_metadata_path(output_directory: Path, path: str) -> Path:
    return output_directory / METADATA_DIRECTORY / f"{path}.json"


def list_recorded_results(output_directory: Path) -> list[str]:
    """Return the relative paths of all results that have a metadata file."""
    files = (file for file in (output_directory / METADATA_DIRECTORY).rglob("*.json") if file.is_file())
    return [str(file.relative_to(output_directory / METADATA_DIRECTORY)).removesuffix(".json") for file in files]


def find_upstream_jobs(output_directory: Path, paths: Iterable[str]) -> set[str]:
    """Return the names of the jobs that wrote `paths`, and of their transitive dependencies."""
    jobs, pending, visited = set(), set(paths), set()
    while pending:
        visited.add(path := pending.pop())
        if metadata := OutputMetadata.load_if_exists(output_directory, path):
            jobs.add(metadata.job)
            pending |= {
                source for hashed_paths in metadata.identity.inputs.values() for source, _ in hashed_paths
            } - visited
    return jobs


def find_replaced_inputs(output_directory: Path, path: str) -> set[str]:
    """Return the results that `path` was made from, directly or not, and that have since been replaced or removed."""
    load_metadata = cache(partial(OutputMetadata.load_if_exists, output_directory))
    replaced, pending, visited_jobs = set(), [path], set()
    while pending:
        if (metadata := load_metadata(pending.pop())) and metadata.job not in visited_jobs:
            visited_jobs.add(metadata.job)
            for source, expected_hash in chain.from_iterable(metadata.identity.inputs.values()):
                if (source_metadata := load_metadata(source)) and source_metadata.hash == expected_hash:
                    pending.append(source)
                else:
                    replaced.add(source)
    return replaced


def iterate_result_files(result: Path) -> Iterator[Path]:
    if not result.is_dir():
        yield result
    for directory, _, names in os.walk(result):
        yield from (Path(directory, name) for name in sorted(names))


def _is_allowed_edit(file: Path) -> bool:
    """Return whether `file` is a model card, or a usable template or JSON config. Editing these reruns no job."""
    if file.suffix == ".json":
        try:
            return isinstance(read_json(file), dict)
        except OSError, ValueError:
            return False
    return file.suffix == ".md" or (file.suffix == ".jinja" and file.is_file() and file.stat().st_size > 0)
