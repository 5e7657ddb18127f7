"""Finding, copying and replacing files."""

import glob
import json
import os
import shutil
from pathlib import Path
from typing import Any


def find_files(pattern: str | Path) -> list[Path]:
    """Return the sorted files that match a path, directory or glob. Hidden files inside a directory are skipped."""
    path = Path(pattern).expanduser()
    matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)
    file_names: list[str] = []
    for match in matches:
        file_names += glob.glob(f"{glob.escape(match)}/**", recursive=True) if os.path.isdir(match) else [match]
    return sorted({Path(name) for name in file_names if os.path.isfile(name)})


def remove_path(path: Path) -> None:
    """Delete a file, symlink or directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Hard-link `source` to `target` to save space, or copy it if the file system does not allow the link."""
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copyfile(source, target)


def copy_result(source: str | Path, target: str | Path) -> None:
    """Copy a file or directory. Weights are hard-linked; other files are copied so that editing one copy is safe."""
    if os.path.isdir(source):
        shutil.copytree(source, target, copy_function=copy_result, ignore=shutil.ignore_patterns(".*"))
    else:
        (link_or_copy if str(source).endswith(".safetensors") else shutil.copyfile)(source, target)


def to_json(value: object) -> str:
    """Serialize `value` deterministically, with sorted keys. Cache keys depend on this exact format."""
    return json.dumps(value, indent=1, sort_keys=True, ensure_ascii=False)


def write_json(path: Path, value: object) -> None:
    path.write_text(to_json(value) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_atomically(path: Path, text: str) -> None:
    """Write `text` to `path` so that a reader sees either the old or the new content, even after a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{os.getpid()}.partial")
    with temporary_path.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
