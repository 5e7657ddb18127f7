"""The targets of a batch's supervised tokens, on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpift.data.dataset import Example, SoftTargets
from cpift.models.runtime import copy_to_device


class Targets(NamedTuple):
    ids: Tensor
    # The fields of SoftTargets for every token, or empty if no example of the batch has soft targets.
    soft: tuple[Tensor, ...] = ()

    @classmethod
    def from_examples(cls, examples: Sequence[Example], device: torch.device) -> Targets:
        ids = copy_to_device(np.concatenate([example.target_ids for example in examples], dtype=np.int64), device)
        width = next((example.soft_targets.ids.shape[1] for example in examples if example.soft_targets), 0)
        if not width:
            return cls(ids)
        columns = zip(*(example.soft_targets or _make_one_hot(example, width) for example in examples), strict=True)
        soft_ids, weights, entropy = (copy_to_device(np.concatenate(column), device) for column in columns)
        return cls(ids, (soft_ids.long(), weights, entropy))

    def split_chunks(self, size: int) -> list[Targets]:
        chunks = zip(*(values.split(size) for values in (self.ids, *self.soft)), strict=True)
        return [Targets(ids, tuple(soft)) for ids, *soft in chunks]


def _make_one_hot(example: Example, width: int) -> SoftTargets:
    """Return soft targets with `width` entries per token whose KL divergence is the example's cross-entropy."""
    ids = example.target_ids[:, None].repeat(width, 1)
    return SoftTargets(ids, np.full(ids.shape, 1 / width, np.float32), np.zeros(len(ids), np.float32))
