"""Prefill and decoding on the CPU kernels, with one preallocated, unpadded KV cache tensor per layer."""

from collections.abc import Sequence

import numpy as np
import torch

from cpift.models.backends.base import GenerationRequest
from cpift.models.backends.cpu.attention import LayerCache
from cpift.models.backends.cpu.decoder import KernelDecoder
from cpift.models.backends.generation import select_next_tokens
from cpift.models.backends.packing import PackedTokens, Packing

_PREFILL_CHUNK_TOKENS = 1024


class KernelDecodeState:
    """The KV cache and sequence lengths of one batch of generation requests. Implements `DecodeState`."""

    def __init__(self, decoder: KernelDecoder, requests: Sequence[GenerationRequest]) -> None:
        prompts, max_new_tokens = zip(*requests, strict=True)
        self._decoder = decoder
        self._prompts = [np.array(prompt) for prompt in prompts]
        self._lengths = np.array([len(prompt) for prompt in prompts])
        capacities = self._lengths + max_new_tokens
        self._starts = np.cumsum(capacities) - capacities
        # The KV cache row of each token of each sequence. Prefill points shared prompt prefixes to the same rows.
        self._rows = np.arange(capacities.sum())
        self._kv_cache = decoder.allocate_kv_cache(len(self._rows))

    def prefill(self) -> list[int]:
        boundaries = np.flatnonzero(np.diff(np.cumsum(self._lengths) // _PREFILL_CHUNK_TOKENS)) + 1
        return [
            token
            for chunk in np.split(np.arange(len(self._prompts)), boundaries)
            for token in self._prefill_chunk(chunk)
        ]

    def _prefill_chunk(self, prompt_indices: np.ndarray) -> list[int]:
        """Cache the keys and values of the prompts at `prompt_indices`, and return the next token of each."""
        packing = Packing([self._prompts[index] for index in prompt_indices], share_prefixes=True)
        token_slots = [self._starts[index] + np.arange(self._lengths[index]) for index in prompt_indices]
        cache_rows = np.empty(len(packing.tokens.input_ids), np.int64)
        cache_rows[np.concatenate(packing.rows)] = np.concatenate(token_slots)
        self._rows[np.concatenate(token_slots)] = cache_rows[np.concatenate(packing.rows)]
        tokens = packing.tokens._replace(rows=cache_rows[packing.tokens.rows])
        return self._predict_next_tokens(
            tokens, cache_rows, output_indices=np.array([rows[-1] for rows in packing.rows])
        )

    def decode_step(self, active_indices: Sequence[int], tokens: Sequence[int]) -> list[int]:
        self._starts, cached_lengths = self._starts[active_indices], self._lengths[active_indices]
        self._lengths, batch_indices = cached_lengths + 1, np.arange(len(active_indices))
        spans = np.stack([self._starts, cached_lengths, self._lengths, batch_indices], 1)
        return self._predict_next_tokens(
            PackedTokens(np.array(tokens), cached_lengths, self._rows, spans, batch_indices[:0]),
            self._starts + cached_lengths,
            batch_indices,
        )

    def _predict_next_tokens(self, tokens: PackedTokens, new_rows: np.ndarray, output_indices: np.ndarray) -> list[int]:
        """Run a forward pass that writes cache rows `new_rows`, and return the next token at `output_indices`."""
        caches = [LayerCache(layer_cache, torch.from_numpy(new_rows)) for layer_cache in self._kv_cache]
        hidden = self._decoder(tokens, torch.from_numpy(output_indices), caches)
        return select_next_tokens(self._decoder.compute_logits(hidden)).tolist()
