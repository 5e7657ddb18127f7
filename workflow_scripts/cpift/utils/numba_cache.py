"""Makes numba's disk cache safe for concurrent jobs.

Numba writes its index file before the compiled code that the index refers to. Between the two writes, another job would
load stale code from that path. A file lock therefore lets only one process at a time compile or load a kernel.
"""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from threading import get_ident
from typing import Any

from filelock import FileLock
from numba import njit
from numba.core import event

from cpift.utils.imports import block_imports

# Numba imports this module before the first kernel. It would import SciPy for BLAS, which no kernel uses.
with block_imports("scipy"):
    import_module("numba.np.arraymath")

# Numba selects a writable cache directory, and exposes it only through a cached function.
_CACHE_DIRECTORY = njit(cache=True)(lambda: None).stats.cache_path


def cached_kernel[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]:
    """Return a `numba.njit` decorator that caches the compiled function on disk."""
    return njit(cache=True, **options)


@cache
def _get_cache_lock(_process_id: int, _thread_id: int) -> FileLock:
    """Return one FileLock per process and thread, because a FileLock cannot be used after a fork."""
    return FileLock(f"{_CACHE_DIRECTORY}/kernels.lock")


class _CompilerLockListener(event.Listener):
    """Holds the file lock for as long as numba holds its in-process compiler lock."""

    def on_start(self, _: event.Event) -> None:
        _get_cache_lock(os.getpid(), get_ident()).acquire(poll_interval=0.005)

    def on_end(self, _: event.Event) -> None:
        _get_cache_lock(os.getpid(), get_ident()).release()


event.register("numba:compiler_lock", _CompilerLockListener())
