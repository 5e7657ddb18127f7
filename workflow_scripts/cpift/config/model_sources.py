"""Resolve a model source in the config: a Hub id, or a local file or directory."""

from pathlib import Path

from cpift.errors import UserError

# Optimizer state, logs and other files that trainers save beside a model. cpift neither reads nor hashes them.
_IGNORED_SUFFIXES = (".pt", ".pth", ".md", ".log")


def is_local_source(source: str) -> bool:
    """Return whether `source` is a path. A Hub id has at most one slash, and does not start with one."""
    return Path(source).expanduser().exists() or source.count("/") > 1 or source[0] in "./~"


def find_model_files(config_key: str, source: str) -> list[Path]:
    """Return the files of the local model `source`, or [] for a Hub id. Errors name `config_key`."""
    if not is_local_source(source):
        return []
    path = Path(source).expanduser()
    candidates = [*path.glob("[!.]*"), *path.glob("additional_chat_templates/*")] if path.is_dir() else [path]
    if not (files := sorted(file for file in candidates if file.is_file() and file.suffix not in _IGNORED_SUFFIXES)):
        raise UserError(f"config: {config_key}: no file at {source!r}. Use the path of a model, or a Hub id")
    return files
