"""Packs examples into one sequence, without padding."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from cpift.data.dataset import Example
from cpift.models.backends.targets import Targets
from cpift.models.lora.layers import has_lora_dropout
from cpift.models.meta_init import has_router_loss
from cpift.models.runtime import copy_to_device


class PackedTokens(NamedTuple):
    """The tokens of one forward pass, and the indices that attention needs."""

    input_ids: np.ndarray
    positions: np.ndarray
    # For each sequence in turn, the storage index of each of its tokens. A shared token is listed by every sequence.
    rows: np.ndarray
    # One row per sequence: its offset in `rows`, its number of shared or cached tokens, its length, and the index in
    # `input_ids` of its first new token.
    spans: np.ndarray
    # The entries of `rows` that refer to another sequence's tokens. Only the backward pass needs them.
    shared_prefix_indices: np.ndarray


class Packing:
    """Concatenates `sequences`. With `share_prefixes`, a common prefix is stored and computed once.

    That is exact for a causal model, and saves most of the computation on a shared system prompt.
    """

    def __init__(self, sequences: Sequence[np.ndarray], share_prefixes: bool) -> None:
        self.rows: list[np.ndarray] = [np.empty(0, np.int64)] * len(sequences)  # each sequence's token indices
        spans, new_positions, token_count, index_count = [], [], 0, 0
        order = _order_by_shared_prefix(sequences)
        for index, neighbor in order:
            sequence = sequences[index]
            shared_length = (
                _get_common_prefix_length(sequence, sequences[neighbor]) if share_prefixes and neighbor != index else 0
            )
            new_indices = np.arange(token_count, token_count + len(sequence) - shared_length)
            self.rows[index] = np.concatenate([self.rows[neighbor][:shared_length], new_indices])
            spans.append((index_count, shared_length, len(sequence), token_count))
            new_positions.append(np.arange(shared_length, len(sequence)))
            token_count, index_count = token_count + len(new_indices), index_count + len(sequence)
        shared_lengths = [(index, span[1]) for (index, _), span in zip(order, spans, strict=True)]
        self.tokens = PackedTokens(
            input_ids=np.concatenate(
                [sequences[index][shared_length:] for index, shared_length in shared_lengths], dtype=np.int64
            ),
            positions=np.concatenate(new_positions),
            rows=np.concatenate([self.rows[index] for index, _ in shared_lengths]),
            spans=np.array(spans),
            shared_prefix_indices=np.concatenate(
                [self.rows[index][:shared_length] for index, shared_length in shared_lengths]
            ),
        )


class PackedExamples(NamedTuple):
    packing: Packing
    prediction_indices: torch.Tensor  # of each token that precedes a supervised token
    targets: Targets


def has_dropout(model: PreTrainedModel) -> bool:
    config = model.config.get_text_config().to_dict()
    has_rate = any("drop" in key and isinstance(rate, float) and rate > 0 for key, rate in config.items())
    return has_rate or any(map(has_lora_dropout, model.modules()))


class ExamplePacker:
    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._model, self._device = model, device
        # A shared token would have one dropout mask for all its examples, and would count once in a router loss.
        self._shares_prefixes_in_training = not (has_dropout(model) or has_router_loss(model))

    def __call__(self, examples: Sequence[Example]) -> PackedExamples:
        share_prefixes = self._shares_prefixes_in_training or not self._model.training
        # An example's last token has no target, so it is left out of the input.
        packing = Packing([example.input_ids[:-1] for example in examples], share_prefixes)
        prediction_indices = [rows[example.loss_mask[1:]] for rows, example in zip(packing.rows, examples, strict=True)]
        return PackedExamples(
            packing,
            concatenate_on_device(prediction_indices, self._device),
            Targets.from_examples(examples, self._device),
        )


def concatenate_on_device(arrays: Sequence[np.ndarray], device: torch.device) -> torch.Tensor:
    return copy_to_device(np.concatenate(arrays, dtype=np.int64), device)


def _order_by_shared_prefix(sequences: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """Return pairs of a sequence's index and that of an earlier sequence with which it may share a prefix.

    The longest sequence comes first, paired with itself. In sorted order a sequence has its longest common prefix with
    a neighbor, so the pairs proceed outward from there.
    """
    sorted_indices = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    first = max(range(len(sorted_indices)), key=lambda rank: len(sequences[sorted_indices[rank]]))
    neighbors = [*pairwise(sorted_indices[first:]), *pairwise(sorted_indices[first::-1])]
    return [(sorted_indices[first], sorted_indices[first]), *((later, earlier) for earlier, later in neighbors)]


def _get_common_prefix_length(a: np.ndarray, b: np.ndarray) -> int:
    min_length = min(len(a), len(b))
    return int(np.append(a[:min_length] != b[:min_length], True).argmax())
