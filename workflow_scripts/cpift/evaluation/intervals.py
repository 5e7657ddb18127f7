"""Computes 95% confidence intervals that remain valid for few examples and for scores of 0% or 100%.

A plain bootstrap uses only the observed examples, so one correct answer gives the interval [100%, 100%]. This module
uses a Bayesian bootstrap (random example weights) with one added unseen example, which has the worst possible score for
the lower bound and the best possible score for the upper bound. For binary scores the result is the Clopper-Pearson
interval, and the interval of a paired difference excludes 0 when the exact sign test is significant.

With graded scores, the worst possible example would outweigh dozens of small differences of the same sign. Therefore,
as the sign test's p-value falls, the unseen example's difference is interpolated from the worst possible value to the
worst observed value, or to 0 if that is lower.
"""

from collections.abc import Sequence
from math import exp, lgamma, log
from typing import NamedTuple

import numpy as np

from cpift.utils.seeding import derive_seed

BOOTSTRAP_SAMPLE_COUNT = 4000
_TAIL_PROBABILITY = 0.025
# One-sided sign test p-values between which the unseen example's score is interpolated: 10 and 40 wins with no loss.
_SIGN_TEST_P_RANGE = 2.0**-10, 2.0**-40
_EXAMPLE_CHUNK_SIZE = 1024


class WeightedScores(NamedTuple):
    """Per-example terms of the score Σ score_sums / Σ weights. A score sum is NaN for an unscored example."""

    score_sums: np.ndarray
    weights: np.ndarray
    max_score: float = 1.0  # upper limit of an example's score sum per unit of weight


class ConfidenceInterval(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def is_significant(self) -> bool:
        return self.low > 0 or self.high < 0


class BootstrapSamples(NamedTuple):
    """A score with bootstrap replicates for its lower and upper bounds.

    Unscored examples count as 0 in `value` and the lower bound, and as the maximum score in the upper bound.
    """

    value: float
    low: np.ndarray
    high: np.ndarray
    diluted_low: np.ndarray  # replicates that include an unseen example with score 0
    diluted_high: np.ndarray
    unseen_fraction: np.ndarray  # the unseen example's fraction of each replicate's total weight
    # The next two fields hold a lower and an upper bound along axis 0.
    possible_range: np.ndarray  # the range that any example's score lies in
    example_scores: np.ndarray  # per distinct example; the bounds differ only for unscored examples

    def scale_by(self, factor: float) -> BootstrapSamples:
        """Multiply the score and its replicates by the positive `factor`."""
        scaled = BootstrapSamples(self.value * factor, *(array * factor for array in self[1:]))
        return scaled._replace(unseen_fraction=self.unseen_fraction)

    @np.errstate(invalid="ignore")
    def subtract_paired(self, other: BootstrapSamples) -> BootstrapSamples:
        """Return `self` minus `other`. Both must come from the same call of `draw_bootstrap_samples`."""
        return BootstrapSamples(
            self.value - other.value,
            self.low - other.high,
            self.high - other.low,
            self.diluted_low - other.diluted_high,
            self.diluted_high - other.diluted_low,
            np.maximum(self.unseen_fraction, other.unseen_fraction),  # equal unless the tokenizers differ
            self.possible_range - other.possible_range[::-1],
            self.example_scores - other.example_scores[::-1],
        )


@np.errstate(invalid="ignore")  # a diverged model's loss is infinite
def draw_bootstrap_samples(
    scores: Sequence[WeightedScores], duplicate_group_ids: np.ndarray, *seed: object
) -> list[BootstrapSamples]:
    """Draw paired bootstrap replicates for each of `scores`, which must cover the same examples.

    `duplicate_group_ids` numbers the independent examples from 0. Duplicates, and the turns of one chat, share an id
    and one random weight. The parts of `seed` are passed to `derive_seed`.
    """
    terms = [
        (np.where(np.isnan(sums), 0, sums), np.where(np.isnan(sums), weights * max_score, 0), weights)
        for sums, weights, max_score in scores
    ]
    per_example = np.array([[np.bincount(duplicate_group_ids, column) for column in columns] for columns in terms])
    example_count = per_example.shape[-1]
    generator = np.random.default_rng(derive_seed(*seed))
    totals = np.zeros((len(scores), 3, BOOTSTRAP_SAMPLE_COUNT))
    for start in range(0, example_count, _EXAMPLE_CHUNK_SIZE):
        chunk = per_example[..., start : start + _EXAMPLE_CHUNK_SIZE]
        random_weights = generator.standard_exponential((chunk.shape[-1], BOOTSTRAP_SAMPLE_COUNT))
        totals += (chunk.reshape(-1, chunk.shape[-1]) @ random_weights).reshape(totals.shape)
    unseen_random_weight = generator.standard_exponential(BOOTSTRAP_SAMPLE_COUNT)
    # The Bayesian bootstrap underestimates the variance of few examples, a bias that persists in a mean over tasks.
    spread_correction = np.sqrt((example_count + 1) / max(example_count - 1, 1))

    samples = []
    for score, (sums, unscored_sums, weights), (total, unscored_total, total_weight) in zip(
        scores, per_example, totals, strict=True
    ):
        value, max_value = sums.sum() / weights.sum(), (sums + unscored_sums).sum() / weights.sum()
        # The unseen example gets the token-weighted mean length of the observed examples.
        unseen_weight = unseen_random_weight * (weights @ weights) / weights.sum()
        samples.append(
            BootstrapSamples(
                value=float(value),
                low=value + spread_correction * (total / total_weight - value),
                high=max_value + spread_correction * ((total + unscored_total) / total_weight - max_value),
                diluted_low=total / (total_weight + unseen_weight),
                diluted_high=(total + unscored_total) / (total_weight + unseen_weight),
                unseen_fraction=unseen_weight / (total_weight + unseen_weight),
                possible_range=np.array([0, score.max_score]),
                example_scores=np.array([sums, sums + unscored_sums]) / weights,
            )
        )
    return samples


@np.errstate(invalid="ignore")
def compute_confidence_interval(tasks: Sequence[BootstrapSamples]) -> ConfidenceInterval:
    """Return the mean of the scores in `tasks` with its 95% confidence interval.

    One unseen example is added in total, to the task where it shifts the bound furthest.
    """
    value = float(np.mean([task.value for task in tasks]))
    low = _compute_lower_bound(tasks)
    high = -_compute_lower_bound([_negate_samples(task) for task in tasks])
    # Round the bounds so that floating-point error around 0 does not make a difference significant.
    return ConfidenceInterval(value, min(value, round(low, 12)), max(value, round(high, 12)))


def _negate_samples(samples: BootstrapSamples) -> BootstrapSamples:
    return BootstrapSamples(
        -samples.value, -samples.high, -samples.low, -samples.diluted_high, -samples.diluted_low,
        samples.unseen_fraction, -samples.possible_range[::-1], -samples.example_scores[::-1],
    )  # fmt: skip


def _compute_lower_bound(tasks: Sequence[BootstrapSamples]) -> float:
    """Return the lower confidence bound of the mean over `tasks`."""
    observed = np.concatenate([task.example_scores[0] for task in tasks])
    start, end = _SIGN_TEST_P_RANGE
    evidence = log(start / np.clip(compute_sign_test_p(observed), end, start)) / log(start / end)

    def compute_shift(task: BootstrapSamples) -> np.ndarray:
        unseen_score = task.possible_range[0]  # -inf for an unbounded loss; avoid multiplying -inf by 0
        if evidence:
            worst = max(unseen_score, observed.min(initial=0))
            unseen_score = worst if evidence == 1 else evidence * worst + (1 - evidence) * unseen_score
        return np.asarray(task.diluted_low + task.unseen_fraction * unseen_score - task.low)

    shifts = map(compute_shift, tasks)
    totals = sum(task.low for task in tasks) + min(shifts, key=np.mean)
    return float(np.quantile(totals, _TAIL_PROBABILITY, method="lower")) / len(tasks)


def compute_sign_test_p(differences: np.ndarray) -> float:
    """Return the exact one-sided p-value for `differences` being positive more often than negative."""
    loss_count = int((differences < 0).sum())
    total = loss_count + int((differences > 0).sum())
    log_factor = lgamma(total + 1) - total * log(2)
    return sum(exp(log_factor - lgamma(count + 1) - lgamma(total - count + 1)) for count in range(loss_count + 1))
