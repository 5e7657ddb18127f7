"""Fused AdamW kernels: freezing, clipping, the update and the cast to the compute dtype in one pass over memory."""

from typing import Any

import numpy as np
from numba import prange

from cpift.models.backends.cpu.launch import parallel_kernel
from cpift.models.backends.cpu.simd import (
    LANE_COUNT,
    broadcast,
    load_vector,
    reduce_sum,
    select_if_less,
    sqrt,
    store_vector,
)

_CHUNK_SIZE = 4096


@parallel_kernel
def compute_squared_norm(gradient: Any, frozen_mask: Any) -> float:
    """Return the squared L2 norm of the unfrozen elements of `gradient`. An empty `frozen_mask` freezes nothing."""
    chunk_sums = np.empty(-(-len(gradient) // _CHUNK_SIZE))
    for chunk in prange(len(chunk_sums)):
        squares = broadcast(0)
        for offset in range(chunk * _CHUNK_SIZE, min((chunk + 1) * _CHUNK_SIZE, len(gradient)), LANE_COUNT):
            grad = load_vector(gradient, (offset,))
            if len(frozen_mask):
                grad = select_if_less(0, load_vector(frozen_mask, (offset,)), 0, grad)
            squares = squares + grad * grad
        chunk_sums[chunk] = reduce_sum(squares)
    # Sum the chunks sequentially, so that the result does not depend on the thread count.
    squared_norm = 0.0
    for chunk_sum in chunk_sums:
        squared_norm += chunk_sum
    return squared_norm


@parallel_kernel
def apply_update(
    weight: Any, gradient: Any, exp_avg: Any, exp_avg_sq: Any, frozen_mask: Any, compute_weight: Any, factors: Any
) -> None:
    """Apply one AdamW step to `weight`, `exp_avg` and `exp_avg_sq` in place.

    Weights where `frozen_mask` is true stay unchanged. The new weights are also written to `compute_weight`, unless
    that array is empty.
    """
    clip_factor, beta1, beta2, epsilon, decay_factor, step_size, bias_correction2 = factors
    for chunk in prange(-(-len(weight) // _CHUNK_SIZE)):
        for offset in range(chunk * _CHUNK_SIZE, min((chunk + 1) * _CHUNK_SIZE, len(weight)), LANE_COUNT):
            is_frozen = load_vector(frozen_mask, (offset,)) if len(frozen_mask) else broadcast(0)
            grad = select_if_less(0, is_frozen, 0, load_vector(gradient, (offset,)) * clip_factor)
            old_weight = load_vector(weight, (offset,))
            new_exp_avg = load_vector(exp_avg, (offset,)) * beta1 + grad * (1 - beta1)
            new_exp_avg_sq = load_vector(exp_avg_sq, (offset,)) * beta2 + grad * grad * (1 - beta2)
            updated_weight = old_weight * decay_factor - new_exp_avg * step_size / (
                sqrt(new_exp_avg_sq * bias_correction2) + epsilon
            )
            new_weight = select_if_less(0, is_frozen, old_weight, updated_weight)
            store_vector(exp_avg, (offset,), new_exp_avg)
            store_vector(exp_avg_sq, (offset,), new_exp_avg_sq)
            store_vector(weight, (offset,), new_weight)
            if len(compute_weight):
                store_vector(compute_weight, (offset,), new_weight)
