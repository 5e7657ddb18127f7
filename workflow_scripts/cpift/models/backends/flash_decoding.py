"""Generation on a GPU: packed prompts, a KV cache without padding, and decoding steps replayed as CUDA graphs."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from cpift.data.dataset import Example, split_by_token_budget
from cpift.models.backends.base import GenerationRequest
from cpift.models.backends.cuda_graph import GraphedFunction
from cpift.models.backends.generation import select_next_tokens
from cpift.models.backends.packed_attention import AttentionContext, PackingUnsupportedError
from cpift.models.backends.packing import Packing, concatenate_on_device
from cpift.models.backends.varlen_attention import VarlenAttention
from cpift.models.runtime import copy_to_device

log = logging.getLogger(__name__)

# A batch is padded to a power of two, so that few graphs are captured. Fewer rows than this are no faster.
_MIN_BATCH_SIZE = 32
_TOLERANCE = 0.1  # of the check's logits, relative to their standard deviation

# Takes packed token ids, positions, the attention context and token indices; returns the logits at those indices.
ComputeLogits = Callable[[Tensor, Tensor, AttentionContext, Tensor | slice], Tensor]


class _KVCache:
    """Keys and values as [slots, heads, head_dim], for each attention call of a forward pass."""

    def __init__(self, slot_count: int) -> None:
        self._slot_count, self._layers = slot_count, list[list[Tensor]]()

    def write_layer(self, layer_index: int, slots: Tensor, *states: Tensor) -> list[Tensor]:
        """Store the keys and values at `slots`, and return the layer's whole key and value caches."""
        if layer_index == len(self._layers):
            self._layers.append([new.new_zeros(self._slot_count, *new.shape[1:]) for new in states])
        return [cache.index_copy_(0, slots, new) for cache, new in zip(self._layers[layer_index], states, strict=True)]


class _PrefillAttention(VarlenAttention):
    """Attention over packed prompts, which also copies each prompt's keys and values to its cache slots."""

    def __init__(self, packing: Packing, starts: np.ndarray, cache: _KVCache, device: torch.device) -> None:
        super().__init__(packing, device)
        self._cache, self._layer_indices = cache, count()
        self._rows = concatenate_on_device(packing.rows, device)
        self._slots = concatenate_on_device(
            [s + np.arange(len(rows)) for s, rows in zip(starts, packing.rows, strict=True)], device
        )

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None
    ) -> Tensor:
        self._cache.write_layer(next(self._layer_indices), self._slots, key[self._rows], value[self._rows])
        return super().compute_attention(query, key, value, window, scale)


class _DecodeAttention:
    """Attention from one new token per sequence to its cached tokens, which begin at slot `starts`."""

    def __init__(self, starts: Tensor, positions: Tensor, cache: _KVCache, max_length: int) -> None:
        self._starts, self._slots, self._cache, self._max_length = starts, starts + positions, cache, max_length
        self._layer_indices = count()
        self._bounds: dict[tuple[int, int | None], tuple[Tensor, Tensor, Tensor]] = {}

    def _compute_bounds(self, group_size: int, window: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the offsets of each sequence's queries and visible keys, and the number of those keys."""
        ends = self._slots + 1
        starts = self._starts.maximum(ends - window) if window else self._starts
        query_bounds = torch.arange(len(starts) + 1, device=starts.device) * group_size
        return query_bounds.int(), torch.cat([starts, ends[-1:]]).int(), (ends - starts).int()

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None
    ) -> Tensor:
        keys, values = self._cache.write_layer(next(self._layer_indices), self._slots, key, value)
        group_size = query.shape[1] // key.shape[1]
        if (group_size, window) not in self._bounds:
            self._bounds[group_size, window] = self._compute_bounds(group_size, window)
        query_bounds, key_bounds, key_counts = self._bounds[group_size, window]
        # The query heads that share a key head go in as separate tokens, so that the kernel reads its cache once.
        grouped = query.unflatten(1, (-1, group_size)).transpose(1, 2).flatten(0, 1).contiguous()
        output: Any = varlen_attn(
            grouped, keys, values, query_bounds, key_bounds, group_size, self._max_length,
            scale=scale, seqused_k=key_counts,
        )  # fmt: skip
        return output.unflatten(0, (-1, group_size)).transpose(1, 2).flatten(1, 2)


def _decode_step(compute_logits: ComputeLogits, cache: _KVCache, max_length: int, inputs: Tensor) -> Tensor:
    ids, positions, starts = inputs
    context = AttentionContext(max_length, _DecodeAttention(starts, positions, cache, max_length))
    return compute_logits(ids, positions, context, slice(None))


class FlashDecodeState:
    """A batch's KV cache and decoding step. Each request has consecutive slots, so removing one copies nothing."""

    def __init__(
        self,
        compute_logits: ComputeLogits,
        device: torch.device,
        token_budget: int,
        use_graphs: bool,
        requests: Sequence[GenerationRequest],
    ) -> None:
        self._compute_logits, self._device, self._token_budget = compute_logits, device, token_budget
        self._prompts = [np.array(request.prompt) for request in requests]
        self._lengths = np.array([len(prompt) for prompt in self._prompts])
        capacities = self._lengths + [request.max_new_tokens for request in requests]
        self._starts = capacities.cumsum() - capacities
        self._padding_slots = capacities.sum() + np.arange(_pad_batch_size(len(requests)))
        self._cache = _KVCache(int(self._padding_slots[-1]) + 1)
        # A bound method would form a reference cycle, which would keep this cache allocated during the next batch.
        step = partial(_decode_step, compute_logits, self._cache, int(capacities.max()))
        self._step = GraphedFunction(step) if use_graphs else step

    def prefill(self) -> list[int]:
        return select_next_tokens(self.compute_prefill_logits()).tolist()

    def decode_step(self, active_indices: Sequence[int], tokens: Sequence[int]) -> list[int]:
        return select_next_tokens(self.compute_step_logits(active_indices, tokens)).tolist()

    def compute_prefill_logits(self) -> Tensor:
        """Cache the prompts, and return the logits of each one's next token."""
        logits, done_count = [], 0
        examples = [Example(prompt, np.zeros(len(prompt), bool)) for prompt in self._prompts]
        for batch in split_by_token_budget(examples, self._token_budget, padded=False):
            packing = Packing([example.input_ids for example in batch], share_prefixes=True)
            attention = _PrefillAttention(packing, self._starts[done_count:][: len(batch)], self._cache, self._device)
            ids, positions, last = (
                copy_to_device(values, self._device)
                for values in (
                    packing.tokens.input_ids,
                    packing.tokens.positions,
                    np.array([r[-1] for r in packing.rows]),
                )
            )
            context = AttentionContext(max(len(example.input_ids) for example in batch), attention)
            logits.append(self._compute_logits(ids, positions, context, last))
            done_count += len(batch)
        return torch.cat(logits)

    def compute_step_logits(self, indices: Sequence[int], tokens: Sequence[int]) -> Tensor:
        """Keep the sequences at `indices`, append one of `tokens` to each, and return their next logits."""
        self._starts, positions = self._starts[list(indices)], self._lengths[list(indices)]
        self._lengths = positions + 1
        inputs = np.zeros((3, _pad_batch_size(len(tokens))), np.int64)
        inputs[2] = self._padding_slots[: inputs.shape[1]]
        inputs[:, : len(tokens)] = tokens, positions, self._starts
        return self._step(copy_to_device(inputs, self._device))[: len(tokens)]


def _pad_batch_size(row_count: int) -> int:
    return max(_MIN_BATCH_SIZE, 1 << (row_count - 1).bit_length())


def passes_decoding_check(
    create_state: Callable[[list[GenerationRequest]], FlashDecodeState], vocabulary_size: int
) -> bool:
    """Return whether decoding a prompt's last token from the cache gives the logits that a whole prefill gives."""
    prompts = [(ids % vocabulary_size).tolist() for ids in (np.arange(20, 33), np.arange(7, 12))]
    try:
        expected = create_state([GenerationRequest(prompt, 1) for prompt in prompts]).compute_prefill_logits().float()
    except PackingUnsupportedError:
        return False
    state = create_state([GenerationRequest(prompt[:-1], 2) for prompt in prompts])
    state.compute_prefill_logits()
    error = (state.compute_step_logits([0, 1], [prompt[-1] for prompt in prompts]) - expected).std(-1).max()
    if not (passed := bool(error <= _TOLERANCE * expected.std())):
        log.info("the flash kernel's KV cache does not reproduce this model's logits, so generation is slower")
    return passed
