"""Samples and orders the examples of training stages. The results depend only on the data, the config and a seed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import ClassVar, NamedTuple

import numpy as np

from cpift.config.phase_defaults import MAX_SMALL_TASK_REPEATS, SHORT_ANSWER_TOKENS
from cpift.data.dataset import Example, count_tokens
from cpift.utils.seeding import derive_seed

TaskExamples = Mapping[str, Sequence[Example]]
_TARGET_STEP_COUNT, _MIN_BATCH_SIZE = 200, 4
# Adam's first step changes every weight by the same magnitude, so the top-k |Δ| is meaningful only after many steps.
MIN_PROBE_STEPS = 20


class TrainingBatch(NamedTuple):
    examples: Sequence[Example]
    stage_step_count: int  # the stage's total; may be an estimate, but is exact in the stage's last batch


@dataclass(frozen=True)
class Stage:
    """The examples of one training stage, in order. Each stage resets the optimizer and the learning rate schedule."""

    needs_losses: ClassVar[bool] = False
    examples: Sequence[Example]
    frozen_tasks: Sequence[str] = ()  # the tasks whose cores are frozen during this stage
    replayed: Sequence[Example] = ()  # the base model's samples, which are spread evenly over the batches
    replay_weight: float = 1.0  # the factor on their KL divergence in the loss

    @property
    def max_length(self) -> int:
        return max((len(example.input_ids) for example in (*self.examples, *self.replayed)), default=0)

    def iter_batches(self, batch_size: int, losses: Sequence[float]) -> Iterator[TrainingBatch]:
        """Yield the stage's batches in order.

        If `needs_losses` is set, the caller must append the summed loss of each example that is not replayed to
        `losses` before requesting the next batch.
        """
        planned_step_count = ceil(len(self.examples) / batch_size)
        for index, (examples, step_count) in enumerate(self._iter_task_batches(batch_size, losses)):
            first, last = (len(self.replayed) * boundary // planned_step_count for boundary in (index, index + 1))
            yield TrainingBatch([*examples, *self.replayed[first:last]], step_count)

    def _iter_task_batches(self, batch_size: int, losses: Sequence[float]) -> Iterator[TrainingBatch]:
        starts = range(0, len(self.examples), batch_size)
        return (TrainingBatch(self.examples[start : start + batch_size], len(starts)) for start in starts)


def _shuffle_examples(examples: Sequence[Example], *seed: object) -> list[Example]:
    return [examples[i] for i in np.random.default_rng(derive_seed(*seed)).permutation(len(examples))]


def sample_examples(examples: Sequence[Example], count: int, *seed: object) -> list[Example]:
    """Return `count` examples from consecutive shuffled epochs, so that none repeats before all have been used."""
    epoch_indices = range(ceil(count / len(examples)))
    return [example for epoch in epoch_indices for example in _shuffle_examples(examples, *seed, epoch)][:count]


def count_sampled_rows(row_count: int, epochs: float) -> int:
    return max(1, round(epochs * row_count))


def sample_mixture(data: TaskExamples, tasks: Sequence[str], epochs: float, seed: int) -> list[Example]:
    """Pool the examples of `tasks`, and return `epochs` shuffled epochs of them."""
    pooled = [example for task in sorted(tasks) for example in data[task]]
    return sample_examples(pooled, count_sampled_rows(len(pooled), epochs), seed, *sorted(tasks))


def compute_balanced_epochs(sizes: Mapping[str, tuple[int, int]], epochs: float, balance: float) -> dict[str, float]:
    """Return epochs per task that make its sampled rows proportional to rows^(1 − `balance`).

    `sizes` maps each task to its (row count, token count). The total token count stays that of `epochs` plain epochs,
    and no task gets more than MAX_SMALL_TASK_REPEATS times the epochs of the largest.
    """
    max_rows = max(rows for rows, _ in sizes.values())
    repeats = {task: min((max_rows / rows) ** balance, MAX_SMALL_TASK_REPEATS) for task, (rows, _) in sizes.items()}
    repeated_tokens = sum(repeats[task] * tokens for task, (_, tokens) in sizes.items())
    return {
        task: epochs * repeat * sum(tokens for _, tokens in sizes.values()) / repeated_tokens
        for task, repeat in repeats.items()
    }


def has_short_answers(examples: Sequence[Example]) -> bool:
    """Return whether the mean answer length is at most SHORT_ANSWER_TOKENS.

    Only such tasks benefit from extra epochs and small batches. Long, open-ended answers would be memorized.
    """
    return sum(int(example.loss_mask.sum()) for example in examples) <= SHORT_ANSWER_TOKENS * len(examples)


def get_small_task_batch_size(row_count: int, batch_size: int) -> int:
    """Return a reduced batch size for a probe with `row_count` sampled rows. Small tasks need more, smaller steps."""
    return min(batch_size, max(_MIN_BATCH_SIZE, ceil(row_count / _TARGET_STEP_COUNT)))


def limit_probe_batch(row_count: int, batch_size: int) -> int:
    """Return the largest batch size, up to `batch_size`, that makes MIN_PROBE_STEPS steps of `row_count` rows."""
    return max(1, min(batch_size, row_count // MIN_PROBE_STEPS))


def interleave_evenly[Item](lists: Sequence[Sequence[Item]]) -> list[Item]:
    """Merge `lists`, spacing each one's items evenly, so that every batch has about the same mix.

    Lists of equal length are merged round-robin.
    """
    positions = np.concatenate([(np.arange(len(items)) + 0.5) / len(items) for items in lists])
    pooled = [item for items in lists for item in items]
    return [pooled[index] for index in np.argsort(positions, kind="stable")]


def sample_interleaved(data: TaskExamples, epochs: Mapping[str, float], seed: int) -> list[Example]:
    return interleave_evenly([sample_mixture(data, [task], epochs[task], seed) for task in sorted(data)])


def _get_earlier_tasks(groups: Sequence[Sequence[str]], stage_index: int) -> list[str]:
    return [task for group in groups[:stage_index] for task in group]


def build_sequential_stages(
    data: TaskExamples, groups: Sequence[Sequence[str]], epochs: float, seed: int, freeze: bool
) -> list[Stage]:
    """Return one stage per task group. With `freeze`, each stage freezes the cores of all earlier groups."""
    return [
        Stage(sample_mixture(data, group, epochs, seed), _get_earlier_tasks(groups, stage) if freeze else ())
        for stage, group in enumerate(groups)
    ]


def sample_for_consolidation(
    data: TaskExamples, fraction: float, epochs: float, seed: int, unsampled_tasks: Sequence[str] = ()
) -> dict[str, list[Example]]:
    """Sample equally many rows of each task, `fraction` of all rows in total, and repeat them for `epochs`.

    The sample does not depend on the clusters. If there are `unsampled_tasks`, all their rows are used for `epochs`,
    and the other tasks are sampled for one epoch.
    """
    if unsampled_tasks:
        unsampled = {task: sample_mixture(data, [task], epochs, derive_seed(seed, "new")) for task in unsampled_tasks}
        return (
            sample_for_consolidation(
                {task: data[task] for task in data if task not in unsampled_tasks}, fraction, 1, seed
            )
            | unsampled
        )
    rows_per_task = ceil(round(fraction * sum(map(len, data.values())) / max(1, len(data)), 6))
    samples = {task: sample_examples(data[task], rows_per_task, seed, "sample", task) for task in sorted(data)}
    return {
        task: sample_examples(sample, ceil(rows_per_task * epochs), seed, "epochs", task) if sample else []
        for task, sample in samples.items()
    }


def build_consolidation_stages(
    sample: TaskExamples, groups: Sequence[Sequence[str]], mixed: bool, freeze: bool, first_is_done: bool = False
) -> list[Stage]:
    """Return one stage per task group, from the consolidation `sample`.

    With `mixed`, each stage gets an equal slice of all tasks' rows, and otherwise the rows of its group. With
    `first_is_done`, the first group holds the tasks inherited through `extends`: its stage is empty, and its rows are
    only replayed in later stages.
    """
    interleaved, done_count = interleave_evenly([sample[task] for task in sorted(sample)]), int(first_is_done)
    boundaries = [
        len(interleaved) * max(0, stage - done_count) // max(1, len(groups) - done_count)
        for stage in range(len(groups) + 1)
    ]
    return [
        Stage(
            interleaved[boundaries[stage] : boundaries[stage + 1]]
            if mixed or stage < done_count
            else interleave_evenly([sample[task] for task in group]),
            _get_earlier_tasks(groups, stage) if freeze else (),
        )
        for stage, group in enumerate(groups)
    ]


def build_continuation_stage(
    new_data: TaskExamples, replay_examples: Sequence[Example], token_budget: int, seed: int
) -> list[Stage]:
    """Return one shuffled stage of `replay_examples`, filled up to `token_budget` with examples from `new_data`."""
    (new_stage,) = build_budgeted_stages(new_data, [list(new_data)], token_budget - count_tokens(replay_examples), seed)
    return [Stage(_shuffle_examples([*new_stage.examples, *replay_examples], seed, "continued"))]


def build_budgeted_stages(
    data: TaskExamples, groups: Sequence[Sequence[str]], token_budget: int, seed: int
) -> list[Stage]:
    """Return one stage per task group, all with the same number of epochs, that together use `token_budget`."""
    epochs = token_budget / sum(map(count_tokens, data.values()))
    return [
        Stage(
            _truncate_to_token_budget(
                sample_mixture(data, group, ceil(epochs), seed),
                epochs * sum(count_tokens(data[task]) for task in group),
            )
        )
        for group in groups
    ]


def build_balanced_budgeted_stages(data: TaskExamples, token_budget: int, seed: int) -> list[Stage]:
    """Return one stage of `token_budget` tokens that samples the tasks round-robin, so small tasks repeat more."""
    tokens_per_round = sum(count_tokens(examples) / len(examples) for examples in data.values())
    round_count = ceil(token_budget / tokens_per_round) + max(map(len, data.values()))
    return [
        Stage(
            _truncate_to_token_budget(
                interleave_evenly([sample_examples(data[task], round_count, seed, task) for task in sorted(data)]),
                token_budget,
            )
        )
    ]


def _truncate_to_token_budget(examples: list[Example], token_budget: float) -> list[Example]:
    """Return the shortest prefix of `examples` with at least `token_budget` tokens, or all of them."""
    return examples[: np.searchsorted(np.cumsum([len(example.input_ids) for example in examples]), token_budget) + 1]


def assign_random_groups(tasks: Sequence[str], group_count: int, seed: int) -> list[list[str]]:
    shuffled_tasks = sorted(tasks, key=lambda task: derive_seed(seed, "groups", task))
    return [shuffled_tasks[first::group_count] for first in range(min(group_count, len(shuffled_tasks)))]
