"""Hard-example sampling: after the first epoch, prefer the examples that the model still gets wrong."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from math import ceil, expm1
from typing import ClassVar, Self

import numpy as np

from cpift.data.dataset import Example, count_tokens
from cpift.training.sampling import (
    Stage,
    TaskExamples,
    TrainingBatch,
    count_sampled_rows,
    interleave_evenly,
    sample_interleaved,
)
from cpift.utils.seeding import derive_seed

# Above zero, because a learned example can be forgotten, and only sampling it again would reveal that.
_MIN_SAMPLING_PROBABILITY = 0.1


@dataclass(frozen=True, kw_only=True)
class HardExampleStage(Stage):
    """A stage with the token count and task mix of `examples`, which resamples each task's rows by their loss.

    After the first epoch, a row is sampled with probability 1 − exp(−loss), for its last summed loss: the probability
    that the model generates a different answer. That is close to 1 for long or open-ended answers, so such tasks train
    as they would in a plain Stage.
    """

    needs_losses: ClassVar[bool] = True
    data: TaskExamples
    task_order: Sequence[str]
    seed: int

    @classmethod
    def from_epochs(cls, data: TaskExamples, epochs: Mapping[str, float], seed: int) -> Self:
        task_order = interleave_evenly(
            [[task] * count_sampled_rows(len(data[task]), epochs[task]) for task in sorted(data)]
        )
        return cls(sample_interleaved(data, epochs, seed), data=data, task_order=task_order, seed=seed)

    @property
    def max_length(self) -> int:
        return max(len(example.input_ids) for examples in (*self.data.values(), self.replayed) for example in examples)

    def _iter_task_batches(self, batch_size: int, losses: Sequence[float]) -> Iterator[TrainingBatch]:
        probabilities = {task: np.ones(len(examples)) for task, examples in self.data.items()}
        row_iterators = {task: self._iter_row_indices(task, probabilities[task]) for task in self.data}
        sampled_rows = ((task, next(row_iterators[task])) for task in cycle(self.task_order))
        token_budget, token_count, example_count = count_tokens(self.examples), 0, 0
        for step in count(1):
            rows, examples = [], list[Example]()
            for task, row in islice(sampled_rows, batch_size):
                rows.append((task, row))
                examples.append(self.data[task][row])
                if (token_count := token_count + len(examples[-1].input_ids)) >= token_budget:
                    yield TrainingBatch(examples, step)
                    return
            mean_batch_tokens = token_budget / len(self.examples) * batch_size
            yield TrainingBatch(examples, step + ceil((token_budget - token_count) / mean_batch_tokens))
            for (task, row), loss in zip(rows, losses[example_count : example_count + batch_size], strict=True):
                probabilities[task][row] = max(_MIN_SAMPLING_PROBABILITY, -expm1(-loss))
            example_count += batch_size

    def _iter_row_indices(self, task: str, probabilities: np.ndarray) -> Iterator[int]:
        """Yield row indices in shuffled epochs forever, keeping each with its current entry in `probabilities`."""
        for epoch in count():
            generator = np.random.default_rng(derive_seed(self.seed, task, epoch))
            order, uniform_samples = generator.permutation(len(probabilities)), generator.random(len(probabilities))
            yield from (
                row for row, uniform in zip(order, uniform_samples, strict=True) if uniform < probabilities[row]
            )
