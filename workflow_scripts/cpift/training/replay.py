"""Adds the base model's samples to training stages, where a KL loss on them limits drift."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np

from cpift.data.dataset import Example
from cpift.training.sampling import Stage, sample_examples


class ReplayPlan(NamedTuple):
    rows_per_sample: int  # the number of task rows for each replayed sample
    weight: float  # the factor on the KL divergence in the loss

    def select_samples(self, samples: Sequence[Example], task_row_count: int, seed: int) -> list[Example]:
        """Return the `samples` to replay beside `task_row_count` task rows, in shuffled epochs."""
        return sample_examples(samples, ceil(task_row_count / self.rows_per_sample), seed, "replay") if samples else []

    def add_to_stages(self, stages: Sequence[Stage], samples: Sequence[Example], seed: int) -> list[Stage]:
        """Return `stages`, each with replayed `samples` in proportion to its size."""
        row_counts = np.cumsum([0, *(len(stage.examples) for stage in stages)])
        replayed = self.select_samples(samples, row_counts[-1], seed)
        boundaries = pairwise(len(replayed) * row_counts // max(1, row_counts[-1]))
        return [
            replace(stage, replayed=replayed[start:end], replay_weight=self.weight)
            for stage, (start, end) in zip(stages, boundaries, strict=True)
        ]


# Light replay keeps the backbone close enough to the base model for fusion to undo most of the remaining drift.
BACKBONE_REPLAY = ReplayPlan(rows_per_sample=32, weight=0.5)
CONSOLIDATION_REPLAY = ReplayPlan(rows_per_sample=8, weight=1.0)
