"""Attention over a packed sequence by SDPA or eager attention, on examples grouped into length buckets."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cpift.models.backends.packing import Packing
from cpift.models.runtime import copy_to_device
from cpift.resources import constants

# An example joins a bucket if it has at least _MIN_LENGTH_RATIO of the bucket's maximum length. Examples of up to
# _SINGLE_BUCKET_LENGTH tokens all share one bucket.
_MIN_LENGTH_RATIO, _SINGLE_BUCKET_LENGTH = 0.7, 64

AttentionFunction = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # takes query, key, value and mask


class BucketedAttention:
    """Gathers packed tokens into padded [examples, positions] buckets of similar length, and scatters the result."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        rows, (starts, _, lengths, _) = packing.tokens.rows, packing.tokens.spans.T
        remaining = np.argsort(-lengths, kind="stable")
        buckets, slots, slot_count = [], np.empty(len(packing.tokens.input_ids), np.int64), 0
        while len(remaining):
            max_length = lengths[remaining[0]]
            count = np.count_nonzero(
                lengths[remaining] >= (max_length * _MIN_LENGTH_RATIO if max_length > _SINGLE_BUCKET_LENGTH else 0)
            )
            members, remaining = remaining[:count, None], remaining[count:]
            # Padding repeats the example's last token. It is on the right, so causal attention never reads it.
            bucket = rows[starts[members] + np.minimum(np.arange(max_length), lengths[members] - 1)]
            is_token = np.arange(max_length) < lengths[members]
            slots[bucket[is_token]] = slot_count + np.flatnonzero(is_token)
            slot_count += bucket.size
            buckets.append(bucket)
        self._shapes = [bucket.shape for bucket in buckets]
        self._tokens = copy_to_device(np.concatenate([bucket.flatten() for bucket in buckets]), device)
        self._slots = copy_to_device(slots, device)

    def compute_attention(
        self, kernel: AttentionFunction, eager: bool, query: Tensor, key: Tensor, value: Tensor, window: int
    ) -> Tensor:
        """Map [1, heads, tokens, head_dim] states to a [1, tokens, heads, head_dim] output.

        Each token attends to itself and to `window` − 1 earlier tokens.
        """
        # On a CPU, SDPA's bf16 kernels are several times slower than its fp32 ones.
        dtype = torch.float32 if query.is_cpu and not eager else value.dtype
        buckets = zip(*(self._gather_buckets(states.to(dtype)) for states in (query, key, value)), strict=True)
        attend = partial(_attend_in_chunks if eager else _attend_fused, kernel, window)
        outputs = [attend(*bucket).flatten(0, 1) for bucket in buckets]
        concatenated = torch.cat(outputs) if outputs[1:] else outputs[0]
        return concatenated.index_select(0, self._slots).unsqueeze(0).to(value.dtype)

    def _gather_buckets(self, states: Tensor) -> list[Tensor]:
        """Return `states` as one [examples, heads, positions, head_dim] tensor per bucket."""
        gathered = states.squeeze(0).transpose(0, 1).index_select(0, self._tokens)
        parts = gathered.split([rows * length for rows, length in self._shapes]) if self._shapes[1:] else [gathered]
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self._shapes, strict=True)]


def build_window_mask(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    """Return the causal sliding-window mask for the positions in `queries` and `keys`. True means visible."""
    return (keys <= queries[:, None]) & (keys > queries[:, None] - window)


def _attend_fused(kernel: AttentionFunction, window: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if window >= key.shape[2]:  # without a mask, SDPA uses its fastest causal kernel
        return kernel(query, key, value, None)
    positions = torch.arange(key.shape[2], device=key.device)
    return kernel(query, key, value, build_window_mask(positions, positions, window)[None, None])


def _attend_in_chunks(kernel: AttentionFunction, window: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Run eager attention on chunks of queries, recomputed in the backward pass, to bound the scores' memory."""
    examples, heads, length, _ = query.shape
    size = max(1, constants.LOGITS_PER_CHUNK // (examples * heads * length))
    positions = torch.arange(length, device=key.device)

    def attend_chunk(queries: Tensor, start: int, stop: int) -> Tensor:
        allowed = build_window_mask(positions[start:stop], positions[:stop], window)[None, None]
        mask = torch.zeros_like(allowed, dtype=query.dtype).masked_fill_(~allowed, torch.finfo(query.dtype).min)
        return kernel(queries, key[:, :, :stop], value[:, :, :stop], mask)

    run = partial(checkpoint, attend_chunk, use_reentrant=False) if torch.is_grad_enabled() else attend_chunk
    chunks = zip(query.split(size, 2), range(0, length, size), strict=True)
    return torch.cat([run(queries, start, start + size) for queries, start in chunks], 1)
