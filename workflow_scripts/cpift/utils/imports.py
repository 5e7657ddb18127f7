"""Blocks optional packages, which libraries import whenever they are installed. This shortens a job's start-up."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def block_imports(*packages: str) -> Iterator[None]:
    """Make importing `packages` fail inside the context. Packages that are already imported stay available."""
    unloaded = [package for package in packages if package not in sys.modules]
    sys.modules.update(dict.fromkeys(unloaded))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for package in unloaded:
            del sys.modules[package]
