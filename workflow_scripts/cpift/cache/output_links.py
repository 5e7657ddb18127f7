"""Symlinks that represent the results as the inputs and outputs of rules.

Snakemake deletes a rule's outputs before the job starts, and again if the job fails. Declaring symlinks as the outputs
keeps the previous results intact. The symlinks are under .snakemake/, next to the job specs, and can be rebuilt from
the output directory.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from cpift.utils.files import remove_path

_CACHE_ROOT = Path(".snakemake/cpift")
HASH_CACHE_DIRECTORY = _CACHE_ROOT / "hashes"


def get_link_directory(output_directory: Path) -> Path:
    name = re.sub(r"[^\w-]", "", output_directory.name, flags=re.ASCII)
    return _CACHE_ROOT / f"{name}-{hashlib.sha256(os.fsencode(output_directory)).hexdigest()[:6]}"


def link_result(output_directory: Path, path: str) -> None:
    """Create or update the symlink to the result at `path`."""
    link, result = get_link_directory(output_directory) / path, (output_directory / path).absolute()
    if not (link.is_symlink() and link.readlink() == result):
        link.parent.mkdir(parents=True, exist_ok=True)
        remove_path(link)
        link.symlink_to(result)


def sync_result_links(output_directory: Path, paths: Iterable[str]) -> None:
    """Link the result at each of `paths`, then delete every broken symlink."""
    for path in paths:
        link_result(output_directory, path)
    for directory, _, names in os.walk(get_link_directory(output_directory)):
        for name in names:
            if not Path(directory, name).exists():
                Path(directory, name).unlink(missing_ok=True)
