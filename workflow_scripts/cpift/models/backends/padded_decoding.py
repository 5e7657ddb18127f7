"""Generation with the model's native attention, on left-padded prompts and a preallocated KV cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from cpift.models.backends.base import GenerationRequest
from cpift.models.backends.generation import select_next_tokens
from cpift.models.runtime import copy_to_device
from cpift.resources import constants

# Removing finished rows copies the KV cache, so they stay in the batch until at most this fraction is active.
_MIN_ACTIVE_FRACTION = 0.75


class _PreallocatedCacheLayer(DynamicLayer):
    """A KV cache layer allocated for `capacity` tokens. A forward pass may use only its leading rows.

    The attention mask applies any sliding window.
    """

    def __init__(self, rows: int, capacity: int) -> None:
        super().__init__()
        self._rows, self._capacity, self._length, self._buffers = rows, capacity, 0, list[Tensor]()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        states = key_states, value_states
        if not self._buffers:
            # Initialize with zeros: unwritten padding is masked, but a NaN in it would still propagate.
            self._buffers = [new.new_zeros(self._rows, new.shape[1], self._capacity, new.shape[3]) for new in states]
            self.is_initialized = True
        start, self._length = self._length, self._length + key_states.shape[2]
        for buffer, new in zip(self._buffers, states, strict=True):
            buffer[: len(new), :, start : self._length] = new
        return self._expose_filled_slices(len(key_states))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._buffers:
            self._buffers = [buffer[indices] for buffer in self._buffers]
            self._expose_filled_slices(len(indices))

    def _expose_filled_slices(self, rows: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = keys, values = [buffer[:rows, :, : self._length] for buffer in self._buffers]
        return keys, values


class PaddedDecodeState:
    def __init__(
        self, model: Any, requests: Sequence[GenerationRequest], token_budget: int, device: torch.device
    ) -> None:
        # Sort by descending length, so that the prompts that have started by any column are the leading rows.
        order = np.argsort([-len(request.prompt) for request in requests], kind="stable")
        prompts, max_new_tokens = (
            [requests[index].prompt for index in order],
            max(request.max_new_tokens for request in requests),
        )
        config, prompt_length = model.config.get_text_config(), len(prompts[0])
        self._model, self._device, self._length = model, device, 0
        layers: list[Any] = [
            _PreallocatedCacheLayer(len(prompts), prompt_length + max_new_tokens)
            for _ in range(config.num_hidden_layers)
        ]
        self._cache = Cache(layers=layers)
        self._prompts = copy_to_device(
            np.array([[0] * (prompt_length - len(prompt)) + prompt for prompt in prompts]), device
        )
        self._first_columns = np.array([prompt_length - len(prompt) for prompt in prompts])
        self._padding = copy_to_device(self._first_columns[:, None], device)
        self._rows = np.argsort(order)  # the cache row of each active request
        if config._attn_implementation == "eager":  # eager attention materializes all scores
            token_budget = min(token_budget, constants.LOGITS_PER_CHUNK // (config.num_attention_heads * prompt_length))
        self._token_budget = token_budget

    def prefill(self) -> list[int]:
        """Cache the prompts in chunks of columns within the token budget, and return each one's next token."""
        while True:
            ends = np.arange(self._length, self._prompts.shape[1]) + 1
            row_counts = np.searchsorted(self._first_columns, ends)
            last = max(0, int((row_counts * (ends - self._length) <= self._token_budget).sum()) - 1)
            ids = self._prompts[: row_counts[last], self._length : ends[last]]
            if last == len(ends) - 1:
                return self._predict_next_tokens(ids)
            self._compute_logits(ids)

    def decode_step(self, active_indices: Sequence[int], tokens: Sequence[int]) -> list[int]:
        self._rows = self._rows[list(active_indices)]
        if len(self._rows) <= _MIN_ACTIVE_FRACTION * len(self._padding):
            active_rows = copy_to_device(self._rows, self._device)
            self._cache.batch_select_indices(active_rows)
            self._padding, self._rows = self._padding[active_rows], np.arange(len(self._rows))
        ids = np.zeros((len(self._padding), 1), np.int64)
        ids[self._rows, 0] = tokens
        return self._predict_next_tokens(copy_to_device(ids, self._device))

    def _predict_next_tokens(self, ids: Tensor) -> list[int]:
        tokens: list[int] = select_next_tokens(self._compute_logits(ids)).cpu().numpy()[self._rows].tolist()
        return tokens

    def _compute_logits(self, ids: Tensor) -> Tensor:
        self._length += ids.shape[1]
        positions = torch.arange(self._length, device=self._device) - self._padding[: len(ids)]
        # A finished row stays at position 0, so that it cannot exceed the model's maximum position.
        is_active = copy_to_device(np.isin(np.arange(len(ids)), self._rows)[:, None], self._device)
        kwargs = {
            "attention_mask": positions >= 0,
            "position_ids": positions[:, -ids.shape[1] :].clamp(min=0) * is_active,
        }
        logits: Tensor = self._model(ids, **kwargs, past_key_values=self._cache, logits_to_keep=1).logits[:, -1]
        return logits
