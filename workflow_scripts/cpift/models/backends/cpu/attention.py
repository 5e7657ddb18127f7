"""An autograd function that runs the rotary embedding and attention kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpift.models.backends.cpu import attention_kernels as kernels
from cpift.models.backends.packing import PackedTokens


class AttentionConfig(NamedTuple):
    kv_head_count: int
    queries_per_kv_head: int
    sliding_window: int
    scale: float

    @property
    def query_head_count(self) -> int:
        return self.kv_head_count * self.queries_per_kv_head


class LayerCache(NamedTuple):
    """One layer's KV cache, and the rows of it that receive the current forward pass's keys and values."""

    key_values: Tensor
    new_rows: Tensor


def _apply_rope(states: Tensor, cosines: Tensor, sines: Tensor, config: AttentionConfig, dtype: torch.dtype) -> Tensor:
    """Return a copy of `states` in `dtype`, with rotary embedding applied to the query and key heads."""
    target, split_shape = torch.empty_like(states, dtype=dtype), (*states.shape[:2], 2, -1)
    kernels.apply_rotary_embedding(
        states.view(split_shape),
        cosines,
        sines,
        config.query_head_count + config.kv_head_count,
        target.view(split_shape),
    )
    return target


class RotaryAttention(torch.autograd.Function):
    """Rotary embedding followed by causal attention.

    Maps `states` [tokens, query + key + value heads, head_dim] to [tokens, query heads, head_dim].
    """

    @staticmethod
    def forward(
        context: Any,
        states: Tensor,
        cos_sin: tuple[Tensor, Tensor],
        tokens: PackedTokens,
        config: AttentionConfig,
        cache: LayerCache | None,
    ) -> Tensor:
        key_values = states = _apply_rope(states, *cos_sin, config, states.dtype)
        if cache:
            key_values = cache.key_values.index_copy_(0, cache.new_rows, states[:, config.query_head_count :])
        out = states.new_empty(len(states), config.query_head_count, states.shape[2])
        is_decode_step = cache and (tokens.spans[:, 2] - tokens.spans[:, 1] == 1).all()
        attention_kernel = kernels.attention_decode if is_decode_step else kernels.attention_forward
        attention_kernel(
            states, key_values, tokens.rows, tokens.spans, config[:3], config.scale, torch.get_num_threads(), out
        )
        context.save_for_backward(states)
        context.attention_inputs = cos_sin, tokens, config
        return out

    @staticmethod
    def backward(context: Any, *d_outputs: Tensor) -> Any:
        (states,), ((cosines, sines), tokens, config) = context.saved_tensors, context.attention_inputs
        d_states = torch.empty(len(states) + len(tokens.shared_prefix_indices), *states.shape[1:])
        kernel_arguments = tokens.rows, tokens.spans, config[:3], config.scale, torch.get_num_threads()
        kernels.attention_backward(states, *kernel_arguments, d_outputs[0].contiguous(), d_states)
        d_tokens, d_shared_prefixes = d_states[: len(states)], d_states[len(states) :, config.query_head_count :]
        d_tokens[:, config.query_head_count :].index_add_(
            0, torch.from_numpy(tokens.shared_prefix_indices), d_shared_prefixes
        )
        return _apply_rope(d_tokens, cosines, -sines, config, states.dtype), None, None, None, None
