"""Detects a training stage that made the model worse.

The check compares the loss on a sample of the stage's training rows before and after the stage. Those rows always
exist, and are inputs of the job. Unlike the validation loss, their loss does not rise with overfitting, or when a stage
forgets an earlier stage's tasks.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, sqrt
from typing import Self

import numpy as np

from cpift.data.dataset import Example
from cpift.errors import UserError

_SAMPLE_SIZE, _MIN_ROWS_PER_TASK = 32, 8
_OUTLIER_FRACTION = 1 / 8  # this fraction of each task's rows, those with the largest loss increase, is ignored
# In nats per token. Tasks trade off against each other, so one among several may rise further than the majority.
_MAX_MAJORITY_INCREASE, _MAX_TASK_INCREASE = 0.2, 1.0
_MIN_RELATIVE_WEIGHT = 0.1  # a task below this fraction of the largest task weight is allowed to get worse
# Overflowed weights can yield uniform predictions, whose loss may be no higher than an untrained model's. So a step
# loss above this factor times the larger of the initial and the uniform loss also counts as divergence.
_MAX_STEP_LOSS_FACTOR, _UNIFORM_LOSS = 10, 10.0  # _UNIFORM_LOSS is ln(22,000), for a vocabulary of that size


class DivergenceError(UserError):
    """Training raised the loss or made it non-finite. A lower learning rate may avoid that."""


@dataclass(frozen=True)
class DivergenceCheck:
    examples: Sequence[Example]
    task_weights: Mapping[str, float]  # each task's total weight in the stage

    @classmethod
    def from_examples(cls, examples: Sequence[Example], row_weights: Mapping[str, float], seed: int) -> Self:
        """Sample equally many distinct rows of each task in `examples`. `row_weights` maps a task to its weight."""
        by_task = defaultdict[str, list[Example]](list)
        for example in examples:
            by_task[example.task].append(example)
        generator, sample = np.random.default_rng(seed), []
        for rows in by_task.values():
            distinct = list({id(row): row for row in rows}.values())
            row_count = max(_MIN_ROWS_PER_TASK, _SAMPLE_SIZE // len(by_task))
            sample += [distinct[index] for index in generator.permutation(len(distinct))[:row_count]]
        return cls(sample, {task: len(rows) * row_weights.get(task, 1.0) for task, rows in by_task.items()})

    def check_losses(
        self, start_losses: Sequence[float], end_losses: Sequence[float], peak_step_loss: float = 0
    ) -> None:
        """Raise DivergenceError if the per-token losses of `examples` rose too far, or a step's loss exploded."""
        start, end = np.array(start_losses), np.array(end_losses)
        if not np.isfinite(end).all():
            raise DivergenceError("the loss on the training rows became NaN or infinite")
        tasks, weights = np.array([example.task for example in self.examples]), self.task_weights
        increases = {task: _compute_trimmed_mean((end - start)[tasks == task]) for task in weights}
        # The margin grows with the standard error where the stage has fewer rows than a full sample.
        margin = min(_MAX_MAJORITY_INCREASE * sqrt(max(1, _SAMPLE_SIZE / len(tasks))), _MAX_TASK_INCREASE)
        diverged = [task for task in weights if increases[task] > margin]
        if sum(weights[task] for task in diverged) <= sum(weights.values()) / 2:
            min_weight = _MIN_RELATIVE_WEIGHT * max(weights.values())
            diverged = [
                task for task in diverged if increases[task] > _MAX_TASK_INCREASE and weights[task] >= min_weight
            ]
        if diverged:
            task = max(diverged, key=increases.__getitem__)
            before, after = (losses[tasks == task].mean() for losses in (start, end))
            raise DivergenceError(
                f"the loss on the training rows of task {task!r} rose from {before:.2f} to {after:.2f}"
            )
        if peak_step_loss > _MAX_STEP_LOSS_FACTOR * max(start.max(), _UNIFORM_LOSS):
            raise DivergenceError(f"the training loss rose from {start.mean():.2f} to {peak_step_loss:.3g}")


def _compute_trimmed_mean(increases: np.ndarray) -> float:
    outlier_count = ceil(_OUTLIER_FRACTION * (len(increases) - 1))
    return float(np.sort(increases)[: len(increases) - outlier_count].mean())
