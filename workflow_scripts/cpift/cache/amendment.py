"""Updates a text file in a committed result, such as a model card, without rerunning the jobs that read the result."""

import os
from dataclasses import replace
from pathlib import Path

from cpift.cache.hashing import compute_file_hash, hash_text
from cpift.cache.managed_paths import is_deletable
from cpift.cache.metadata import OutputMetadata, get_metadata_path
from cpift.utils.files import write_atomically


def amend_result_file(output_directory: Path, path: str, file_name: str, text: str) -> None:
    """Replace the content of `file_name` in the result at `path` with `text`.

    The result's hash and modification time stay the same. Unless the user had edited the file, its new hash is
    recorded, so that rebuilding the result does not preserve the file as an edit.
    """
    result, metadata = output_directory / path, OutputMetadata.load_if_exists(output_directory, path)
    file, status = result / file_name, result.stat()
    if metadata and is_deletable(path, metadata, file_name, file):
        # The current hash is recorded too, in case this process is killed between the two writes.
        hashes = metadata.amended_hashes | {file_name: [compute_file_hash(file), hash_text(text)]}
        write_atomically(get_metadata_path(output_directory, path), replace(metadata, amended_hashes=hashes).to_json())
    write_atomically(file, text)
    os.utime(result, ns=(status.st_atime_ns, status.st_mtime_ns))
