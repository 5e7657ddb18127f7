"""Launches numba kernels with torch tensors as arguments, on torch's thread pool."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import numba
import torch

from cpift.utils.numba_cache import cached_kernel

# Prefer OpenMP, so that numba shares torch's thread pool. A second pool would oversubscribe the CPUs.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]


def _to_kernel_argument(value: Any) -> Any:
    """Convert a tensor to a zero-copy NumPy view, with bf16 as uint16. Return other values unchanged."""
    if not isinstance(value, torch.Tensor):
        return value
    assert value.is_contiguous()
    return (value.detach().view(torch.uint16) if value.dtype == torch.bfloat16 else value.detach()).numpy()


@lru_cache(maxsize=1)
def _set_thread_count(thread_count: int) -> None:
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    torch.set_num_threads(thread_count)  # Starting numba's threads resets torch's thread count.


def parallel_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` as a numba kernel that accepts tensors and runs its `prange` loops on torch's threads.

    The kernel is compiled on first use and cached on disk.
    """
    compiled = cached_kernel(parallel=True, error_model="numpy")(function)

    @wraps(function)
    def launch_kernel(*arguments: Any) -> Any:
        _set_thread_count(torch.get_num_threads())
        return compiled(*map(_to_kernel_argument, arguments))

    return launch_kernel
