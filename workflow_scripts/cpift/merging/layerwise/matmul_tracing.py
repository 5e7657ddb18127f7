"""Intercepts every multiplication of activations by a weight matrix, in any module.

Module hooks would miss routers and experts, which multiply by their parameters directly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cpift.merging.layerwise.layer_weights import Weights

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
# The index of the activations among each function's arguments. The weight matrix is the next argument.
_INPUT_POSITIONS: dict[Any, int] = {torch.nn.functional.linear: 0, torch.addmm: 1, **dict.fromkeys(_MATMULS, 0)}


@dataclass(frozen=True)
class MatmulCall:
    name: str  # of the weight
    expert: int  # the index in a stack of expert matrices; 0 for a single matrix
    transposed: bool  # the weight is stored as (inputs, outputs)
    inputs: Tensor
    compute_outputs: Callable[[], Tensor]
    token_indices: Tensor | None  # for each row of `inputs`, its token's index in the batch, if they were gathered

    @cached_property
    def outputs(self) -> Tensor:
        """The product. It is computed on first use, which must be within `on_matmul`, where autocast is active."""
        return self.compute_outputs()


class MatmulTracer(TorchFunctionMode):
    """A context in which each matmul with one of `weights` calls `on_matmul`, whose result replaces the output."""

    def __init__(self, weights: Weights, on_matmul: Callable[[MatmulCall], Tensor]) -> None:
        super().__init__()
        self._weights, self._on_matmul = weights, on_matmul
        self._names_by_address = {
            _get_storage_address(values): name for name, values in weights.items() if values.ndim in (2, 3)
        }
        self._last_gather_index: Tensor | None = None

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compute_result = partial(function, *args, **(kwargs or {}))
        if function is Tensor.__getitem__ and _is_row_gather(*args):
            self._last_gather_index = args[1]
        position = _INPUT_POSITIONS.get(function, len(args))
        if position + 1 >= len(args) or args[position + 1].ndim != 2:
            return compute_result()
        inputs, matrix = args[position : position + 2]
        if (
            name := self._names_by_address.get(_get_storage_address(matrix))
        ) is None or matrix.numel() != _get_matrix_size(self._weights[name]):
            return compute_result()
        matrix = matrix if function is torch.nn.functional.linear else matrix.T
        transposed = matrix.stride() != self._weights[name].stride()[-2:]
        transposed |= matrix.shape != self._weights[name].shape[-2:]
        index = self._last_gather_index
        token_indices = index if index is not None and index.shape == inputs.shape[:-1] else None
        expert = matrix.storage_offset() // matrix.numel()
        return self._on_matmul(MatmulCall(name, expert, transposed, inputs, compute_result, token_indices))


def _get_storage_address(values: Tensor) -> int:
    return values.untyped_storage().data_ptr()


def _get_matrix_size(weight: Tensor) -> int:
    return weight.shape[-2] * weight.shape[-1]


def _is_row_gather(values: Tensor, index: Any) -> bool:
    """Return whether `values[index]` gathers rows of a matrix, as when tokens are routed to an expert."""
    return values.ndim == 2 and isinstance(index, Tensor) and index.ndim == 1 and index.dtype == torch.int64
