"""Attention over a packed sequence, registered through transformers' attention interface.

The model's mask function is applied within each example, so sliding windows and soft caps are preserved, and no example
attends to another.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from cpift.errors import UserError
from cpift.models.backends.bucketed_attention import BucketedAttention, build_window_mask
from cpift.models.backends.varlen_attention import FlashAttention, supports_flash_attention

_PACKED_PREFIX = "cpift_packed_"
_SAMPLED_QUERIES = 16


class PackingUnsupportedError(UserError):
    """The model's architecture cannot run on packed examples."""


@dataclass
class AttentionContext:
    """The attention implementations that are available to one forward pass."""

    max_length: int  # of a sequence, in tokens
    flash: FlashAttention | None  # used by every layer that the kernel supports
    create_bucketed_attention: Callable[[], BucketedAttention] | None = None  # for the other layers

    @cached_property
    def bucketed_attention(self) -> BucketedAttention:
        if not self.create_bucketed_attention:
            raise PackingUnsupportedError("the flash kernel does not support this model's attention")
        return self.create_bucketed_attention()

    @property
    def used_only_flash(self) -> bool:
        return "bucketed_attention" not in vars(self)


_current_context: ContextVar[AttentionContext] = ContextVar("attention context")


@contextmanager
def use_attention_context(context: AttentionContext) -> Iterator[None]:
    """Make `context` available to the forward pass that runs inside this block."""
    token = _current_context.set(context)
    try:
        yield
    finally:
        _current_context.reset(token)


class _PackedMask:
    """Replaces the attention mask tensor, to pass the attention context and window size to each layer."""

    def __init__(self, mask_function: Callable[..., Tensor], **_: Any) -> None:
        self.context = _current_context.get()
        # Evaluate `mask_function` on the CPU, to avoid synchronizing with the GPU.
        keys, zero = torch.arange(self.context.max_length), torch.tensor(0)
        queries = keys.flip(0)[:: -(-len(keys) // _SAMPLED_QUERIES)]
        allowed = mask_function(zero, zero, queries[:, None], keys[None, :])
        window = int(allowed[0].sum())
        if not torch.equal(allowed, build_window_mask(queries, keys, window)):
            raise PackingUnsupportedError("this model's attention is neither causal nor a sliding window")
        self.window = window if window < len(keys) else None


def _create_mask(**kwargs: Any) -> _PackedMask | None:
    """Return a packed mask, or None outside a decoder pass, where a multimodal wrapper builds an unused mask."""
    return _PackedMask(**kwargs) if _current_context.get(None) else None


def _compute_packed_attention(
    eager: bool,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _PackedMask,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _PackedMask):
        raise PackingUnsupportedError("this model does not use transformers' attention mask interface")
    context, window = attention_mask.context, attention_mask.window
    if context.flash and not eager and supports_flash_attention(query, value, kwargs):
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        return context.flash.compute_attention(query, key, value, window, kwargs.get("scaling")).unsqueeze(0), None
    window = window or context.max_length
    attention_function = (
        sys.modules[type(module).__module__].eager_attention_forward if eager else sdpa_attention_forward
    )
    return context.bucketed_attention.compute_attention(
        lambda *inputs: attention_function(module, *inputs, **kwargs)[0], eager, query, key, value, window
    ), None


def set_attention_implementation(model: PreTrainedModel, packed: bool) -> None:
    """Switch between the model's native `sdpa` or `eager` attention and its packed variant."""
    current = model.config._attn_implementation
    native = current.removeprefix(_PACKED_PREFIX)
    target = _PACKED_PREFIX + native if packed else native
    if target == current:
        return
    if packed:
        AttentionInterface.register(target, partial(_compute_packed_attention, native == "eager"))
        AttentionMaskInterface.register(target, _create_mask)
    model.config._attn_implementation = target
