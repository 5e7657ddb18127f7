"""RMSNorm kernels for [tokens, hidden_size] tensors, which compute in fp32."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from cpift.models.backends.cpu.launch import parallel_kernel
from cpift.models.backends.cpu.simd import LANE_COUNT, broadcast, load_vector, reduce_sum, store_vector

# The weight gradient is summed in fixed-size chunks of rows, so that it does not depend on the thread count.
_ROWS_PER_CHUNK = 32


@parallel_kernel
def _rms_norm_forward(x: Any, weight: Any, epsilon: float, out: Any, inverse_rms: Any) -> None:
    """Write the RMSNorm of `x` to `out`, and each row's reciprocal root mean square to `inverse_rms`."""
    hidden_size = x.shape[1]
    for row in prange(len(x)):
        squares = broadcast(0)
        for offset in range(0, hidden_size, LANE_COUNT):
            squares = squares + load_vector(x, (row, offset)) * load_vector(x, (row, offset))
        scale = inverse_rms[row] = 1 / np.sqrt(reduce_sum(squares) / hidden_size + epsilon)
        for offset in range(0, hidden_size, LANE_COUNT):
            store_vector(out, (row, offset), load_vector(x, (row, offset)) * scale * load_vector(weight, (offset,)))


@parallel_kernel
def _rms_norm_backward(x: Any, weight: Any, inverse_rms: Any, d_out: Any, d_x: Any, d_weights: Any) -> None:
    """Write the input gradient to `d_x`, and add each chunk's weight gradient to its row of `d_weights`."""
    hidden_size = x.shape[1]
    for chunk in prange(len(d_weights)):
        for row in range(chunk * _ROWS_PER_CHUNK, min((chunk + 1) * _ROWS_PER_CHUNK, len(x))):
            scale, dot_product = inverse_rms[row], broadcast(0)
            for offset in range(0, hidden_size, LANE_COUNT):
                product = load_vector(d_out, (row, offset)) * load_vector(x, (row, offset)) * scale
                dot_product = dot_product + product * load_vector(weight, (offset,))
                store_vector(d_weights, (chunk, offset), load_vector(d_weights, (chunk, offset)) + product)
            projection = reduce_sum(dot_product) / hidden_size * scale
            for offset in range(0, hidden_size, LANE_COUNT):
                weighted = load_vector(d_out, (row, offset)) * load_vector(weight, (offset,))
                store_vector(d_x, (row, offset), (weighted - load_vector(x, (row, offset)) * projection) * scale)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out, inverse_rms = torch.empty_like(x), torch.empty(len(x))
        _rms_norm_forward(x, weight, epsilon, out, inverse_rms)
        context.save_for_backward(x, weight, inverse_rms)
        return out

    @staticmethod
    def backward(context: Any, *d_outputs: Tensor) -> Any:
        x, weight, inverse_rms = context.saved_tensors
        d_x, d_weights = torch.empty_like(x), torch.zeros(-(-len(x) // _ROWS_PER_CHUNK), len(weight))
        _rms_norm_backward(x, weight, inverse_rms, d_outputs[0].contiguous(), d_x, d_weights)
        return d_x, d_weights.sum(0), None
