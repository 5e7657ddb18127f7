"""Numba kernels over one block of weights. They release the GIL, so threads can run them in parallel."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import overload

from cpift.checkpoint.safetensors_io import Array
from cpift.utils.numba_cache import cached_kernel

# `reassoc` lets sums be vectorized. Unlike full fastmath, it preserves NaN and infinity.
_reassociating_kernel = cached_kernel(nogil=True, fastmath={"reassoc"})
_exact_kernel = cached_kernel(nogil=True)
_CHUNK_SIZE = 2048


def to_kernel_operand(values: Array) -> Array:
    """Convert `values` for Numba, which has no 16-bit floats: view bf16 as uint16, and cast anything else to fp32."""
    return values.view(np.uint16) if values.dtype == ml_dtypes.bfloat16 else values.astype(np.float32, copy=False)


def _to_float32(element: Any) -> Any:
    """Return an operand's element as fp32. Only kernels can call this stub, which the overload below implements."""


@overload(_to_float32, strict=False)
def _compile_to_float32(element: Any) -> Callable[[Any], Any]:
    if element == types.uint16:
        return lambda element: np.uint32(np.uint32(element) << 16).view(np.float32)
    return lambda element: element


@_exact_kernel
def _compute_magnitude_bits(origin: Array, probe: Array, bits: Array) -> None:
    """Write the fp32 bit pattern of |probe − origin| to `bits`."""
    for i in range(origin.size):
        bits[i] = np.float32(_to_float32(probe[i]) - _to_float32(origin[i])).view(np.uint32) & 0x7FFFFFFF


@_reassociating_kernel
def _accumulate_moments(magnitudes: Array, moments: Array) -> None:
    """Add the sum of `magnitudes` to `moments[0]`, and the sum of their squares to `moments[1]`."""
    total, squares = 0.0, 0.0
    for i in range(magnitudes.size):
        magnitude = np.float64(magnitudes[i])
        total += magnitude
        squares += magnitude * magnitude
    moments[0] += total
    moments[1] += squares


@_exact_kernel
def scan_delta(origin: Array, probe: Array, threshold: int) -> tuple[Array, Array, Array]:
    """Find the elements where the fp32 bit pattern of |Δ| = |probe − origin| is at least `threshold`.

    Return their offsets, Δ at those offsets, and the sum, sum of squares and maximum of |Δ| over all elements.
    """
    offsets, moments = np.empty(origin.size, np.int32), np.zeros(3)
    scratch, is_match = np.empty(_CHUNK_SIZE, np.uint32), np.zeros(_CHUNK_SIZE, np.uint8)
    match_words, threshold_bits, max_bits, count = is_match.view(np.uint64), np.uint32(threshold), np.uint32(0), 0
    for start in range(0, origin.size, _CHUNK_SIZE):
        bits = scratch[: min(_CHUNK_SIZE, origin.size - start)]
        _compute_magnitude_bits(origin[start : start + _CHUNK_SIZE], probe[start : start + _CHUNK_SIZE], bits)
        _accumulate_moments(bits.view(np.float32), moments)
        for i in range(bits.size):
            max_bits, is_match[i] = max(max_bits, bits[i]), bits[i] >= threshold_bits
        is_match[bits.size :] = 0
        # Matches are rare, so test eight one-byte flags at a time, as one uint64.
        for word_index in range(_CHUNK_SIZE // 8):
            word = match_words[word_index]
            while word:
                offsets[count] = start + 8 * word_index + np.int64(trailing_zeros(word)) // 8  # type: ignore[call-arg]
                word, count = word & (word - np.uint64(1)), count + 1
    moments[2] = np.uint32(max_bits).view(np.float32)
    deltas = np.empty(count, np.float32)
    for i in range(count):
        deltas[i] = _to_float32(probe[offsets[i]]) - _to_float32(origin[offsets[i]])
    return offsets[:count].copy(), deltas, moments


@_reassociating_kernel
def compute_dot_products(backbone: Array, probe: Array, core_counts: Array) -> tuple[float, float, float]:
    """Return backbone·backbone, backbone·probe and probe·probe over the elements where `core_counts` is 0.

    Core elements are multiplied by 0 instead of skipped, so that a NaN in one still propagates to the result.
    """
    backbone_squared_norm, dot_product, probe_squared_norm = 0.0, 0.0, 0.0
    for i in range(backbone.size):
        mask = np.float64(core_counts[i] == 0)
        backbone_value, probe_value = (
            np.float64(_to_float32(backbone[i])) * mask,
            np.float64(_to_float32(probe[i])) * mask,
        )
        backbone_squared_norm += backbone_value * backbone_value
        dot_product += backbone_value * probe_value
        probe_squared_norm += probe_value * probe_value
    return backbone_squared_norm, dot_product, probe_squared_norm


@_exact_kernel
def add_scaled(total: Array, values: Array, factor: float) -> None:
    """Add `factor * values` to the float64 array `total` in place."""
    for i in range(total.size):
        total[i] += factor * np.float64(_to_float32(values[i]))
