"""The weight of each supervised token in a batch's loss."""

from collections.abc import Mapping, Sequence

import numpy as np

from cpift.config.phase_defaults import LossOver
from cpift.data.dataset import Example

# An example's total weight is its number of supervised tokens to this power.
_LENGTH_EXPONENTS: dict[LossOver, float] = {"tokens": 1, "sqrt_tokens": 0.5, "examples": 0}


def compute_token_weights(
    batch: Sequence[Example], task_weights: Mapping[str, float], loss_over: LossOver, replay_weight: float
) -> np.ndarray:
    """Return, for each example of `batch`, the weight of each of its supervised tokens.

    The weights of the tasks' tokens sum to 1, and those of the base model's replayed samples to `replay_weight`.
    """
    lengths = np.array([len(example.target_ids) for example in batch])
    is_replayed = np.array([example.soft_targets is not None for example in batch])
    weights = np.array([task_weights.get(example.task, 1.0) for example in batch]) * ~is_replayed
    exponent = _LENGTH_EXPONENTS[loss_over]
    task_token_weights = weights / (lengths ** (1 - exponent) * (lengths**exponent @ weights))
    return np.where(is_replayed, replay_weight / max(1, lengths @ is_replayed), task_token_weights)
