"""Attention over a packed sequence by torch's variable-length flash kernel."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from cpift.models.backends.packing import Packing
from cpift.models.runtime import copy_to_device

_MAX_HEAD_DIM, _HEAD_DIM_MULTIPLE = 256, 8


def supports_flash_attention(query: Tensor, value: Tensor, kwargs: Mapping[str, Any]) -> bool:
    head_dim = query.shape[-1]
    is_plain = not kwargs.get("dropout") and kwargs.get("position_bias") is None
    has_supported_shape = (
        head_dim == value.shape[-1] and head_dim <= _MAX_HEAD_DIM and head_dim % _HEAD_DIM_MULTIPLE == 0
    )
    return is_plain and has_supported_shape and query.dtype == value.dtype == torch.bfloat16


class FlashAttention(Protocol):
    """Causal attention for one forward pass. Every layer calls it once."""

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None
    ) -> Tensor:
        """Map [tokens, heads, head_dim] states to the output. A token sees itself and `window` − 1 earlier tokens."""


class VarlenAttention:
    """Flash attention in which an example's keys include its shared prefix, and its queries do not.

    The kernel aligns the last query with the last key, which keeps the attention causal.
    """

    def __init__(self, packing: Packing, device: torch.device) -> None:
        _, shared_lengths, key_lengths, _ = packing.tokens.spans.T
        has_queries = key_lengths > shared_lengths
        rows, query_lengths, key_lengths = (
            packing.tokens.rows[np.repeat(has_queries, key_lengths)],
            (key_lengths - shared_lengths)[has_queries],
            key_lengths[has_queries],
        )
        # Keys are gathered even if no prefix is shared, so that a compiled layer has one graph.
        self._key_rows = copy_to_device(rows, device)
        self._bounds = [
            copy_to_device(np.append(0, lengths.cumsum()).astype(np.int32), device)
            for lengths in (query_lengths, key_lengths)
        ]
        self._max_lengths = int(query_lengths.max()), int(key_lengths.max())

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None
    ) -> Tensor:
        key, value = key.index_select(0, self._key_rows), value.index_select(0, self._key_rows)
        (query_bounds, key_bounds), (max_query_length, max_key_length) = self._bounds, self._max_lengths
        output: Any = varlen_attn(
            query.contiguous(), key, value, query_bounds, key_bounds, max_query_length, max_key_length,
            scale=scale, window_size=(window - 1 if window else -1, 0), enable_gqa=True,
        )  # fmt: skip
        return output
