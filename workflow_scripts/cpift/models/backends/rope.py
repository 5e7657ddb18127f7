"""Support for rotary embeddings whose frequencies depend on the length: LongRoPE (Phi-3) and dynamic NTK scaling.

transformers selects one set of frequencies per forward pass, from its longest sequence. Only sequences that would
select the same set are therefore batched together.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from cpift.data.dataset import Example
from cpift.models.backends.base import Backend, GenerationRequest, LossOutput


class RopeRanges:
    """The ranges of lengths over which a model's rotary frequencies stay the same. Most models have just one."""

    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config()
        settings = getattr(config, "rope_parameters", None) or {}
        ropes = [settings, *(per_layer for per_layer in settings.values() if isinstance(per_layer, dict))]
        limits = {rope["original_max_position_embeddings"] for rope in ropes if rope.get("rope_type") == "longrope"}
        # The inclusive upper bound of each range but the last.
        self._ends: list[int] = sorted(limits)
        # With dynamic scaling, each length above `_scaled_after` has different frequencies.
        self._scaled_after: int | None = None
        if any("dynamic" in (rope.get("rope_type") or "") for rope in ropes):
            self._scaled_after = config.max_position_embeddings
            for module in model.modules():
                if hasattr(module, "original_max_seq_len"):
                    module.register_forward_pre_hook(_reset_dynamic_rope)

    @property
    def depends_on_length(self) -> bool:
        return bool(self._ends or self._scaled_after)

    def get_range_index(self, length: int) -> int:
        """Return the zero-based index of the range that contains `length`."""
        return bisect_left(self._ends, length) + (max(0, length - self._scaled_after) if self._scaled_after else 0)


def _reset_dynamic_rope(rotary: Any, _inputs: object) -> None:
    """Restore the original RoPE frequencies. Dynamic scaling would keep those of the longest sequence so far."""
    for name, original in list(rotary.named_buffers(recurse=False, remove_duplicate=False)):
        if name.endswith("original_inv_freq"):
            layer_type = name.removesuffix("original_inv_freq")
            setattr(rotary, f"{layer_type}inv_freq", original.clone())
            setattr(rotary, f"{layer_type}max_seq_len_cached", rotary.original_max_seq_len)


class RopeGroupedBackend:
    """Wraps a backend so that each forward pass contains sequences of only one RoPE length range."""

    def __init__(self, backend: Backend, unbatched_backend: Backend, ranges: RopeRanges) -> None:
        self.name = backend.name
        self._backend, self._unbatched_backend, self._ranges = backend, unbatched_backend, ranges

    def _group_by_range(self, examples: Sequence[Example]) -> list[list[Example]]:
        return [
            list(group)
            for _, group in groupby(examples, lambda example: self._ranges.get_range_index(len(example.input_ids)))
        ]

    def split_microbatches(self, examples: Sequence[Example], token_budget: int) -> list[list[Example]]:
        return [
            microbatch
            for group in self._group_by_range(examples)
            for microbatch in self._backend.split_microbatches(group, token_budget)
        ]

    def compute_losses(self, examples: Sequence[Example]) -> LossOutput:
        outputs = [
            self._backend.compute_losses(list(map(self._pad_into_range, group)))
            for group in self._group_by_range(examples)
        ]
        per_token = [output._replace(router_loss=output.router_loss.expand(len(output.losses))) for output in outputs]
        return LossOutput(*map(torch.cat, zip(*per_token, strict=True)))

    def _pad_into_range(self, example: Example) -> Example:
        """Append a dummy token if omitting the last token, as backends do, would change the example's range."""
        if self._ranges.get_range_index(len(example.input_ids)) == self._ranges.get_range_index(
            len(example.input_ids) - 1
        ):
            return example
        return example._replace(
            input_ids=np.append(example.input_ids, 0), loss_mask=np.append(example.loss_mask, False)
        )

    def generate(self, requests: Sequence[GenerationRequest], stop_token_ids: Collection[int]) -> list[list[int]]:
        """Generate by RoPE range. A request that may cross a range boundary uses transformers' `generate`."""
        groups: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, (prompt, max_new_tokens) in enumerate(requests):
            groups[
                self._ranges.get_range_index(len(prompt)),
                self._ranges.get_range_index(len(prompt) + max_new_tokens - 1),
            ].append(index)
        answers: dict[int, list[int]] = {}
        for (first, last), indices in groups.items():
            backend = self._backend if first == last else self._unbatched_backend
            answers.update(
                zip(indices, backend.generate([requests[index] for index in indices], stop_token_ids), strict=True)
            )
        return [answers[index] for index in range(len(requests))]

    def fixed_weights(self) -> AbstractContextManager[None]:
        return self._backend.fixed_weights()
