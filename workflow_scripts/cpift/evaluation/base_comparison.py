"""Tests whether a model is worse than the base model on the same held-out rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from cpift.evaluation.intervals import (
    WeightedScores,
    compute_confidence_interval,
    compute_sign_test_p,
    draw_bootstrap_samples,
)
from cpift.evaluation.scoring import compute_token_loss, token_accuracy
from cpift.utils.parquet import Row

_SIGN_TEST_LEVEL = 0.001  # one-sided; being worse on 10 of 10 rows is significant


class PairedRows(NamedTuple):
    """One task's rows for a model and the base model, with `loss_sum`, `tokens`, `right_tokens` and `score`."""

    model: Sequence[Row]
    base: Sequence[Row]
    duplicate_group_ids: np.ndarray  # per row; the turns of a chat and its duplicates share an id
    weight: float = 1.0


@dataclass(frozen=True)
class MeasureComparison:
    """A model's and the base model's score, token accuracy or loss, as weighted means over tasks."""

    name: str
    value: float
    base_value: float
    worse_count: int  # distinct rows on which the model is worse than the base model
    row_count: int
    is_significantly_worse: bool
    is_significantly_better: bool


def find_regression(tasks: Mapping[str, PairedRows]) -> MeasureComparison | None:
    """Return the measure on which the model is significantly worse than the base model over `tasks`, or None.

    A task's metric may be 0 for both models, so loss and token accuracy are also tested, unless the score is
    significantly higher. Loss is ignored if score and token accuracy are both higher, because loss can rise while
    accuracy improves.
    """
    if not any(_is_worse_on_average(name, rows) for name in _MEASURES for rows in tasks.values()):
        return None  # skip the bootstrap in the common case
    score, accuracy, loss = (_compare_measure(name, tasks) for name in _MEASURES)
    if score.is_significantly_better:
        return None
    is_more_accurate = score.value > score.base_value and accuracy.value > accuracy.base_value
    measures = (accuracy, score) if is_more_accurate else (loss, accuracy, score)
    return next((measure for measure in measures if measure.is_significantly_worse), None)


def _read_scores(rows: Sequence[Row]) -> WeightedScores:
    return WeightedScores(np.array([row["score"] for row in rows], float), np.ones(len(rows)))


_MEASURES = {"score": _read_scores, "token accuracy": token_accuracy, "loss": compute_token_loss}


def _is_worse_on_average(measure_name: str, rows: PairedRows) -> bool:
    both_scores = map(_MEASURES[measure_name], (rows.model, rows.base))
    value, base_value = (np.nansum(scores.score_sums) / scores.weights.sum() for scores in both_scores)
    return bool(value > base_value if measure_name == "loss" else value < base_value)


def _compare_measure(measure_name: str, tasks: Mapping[str, PairedRows]) -> MeasureComparison:
    """Compare the model with the base model on one of `_MEASURES`, by paired bootstrap and by sign test."""
    mean_weight, measure = fmean(rows.weight for rows in tasks.values()), _MEASURES[measure_name]
    values, gains = [], []
    for task, rows in tasks.items():
        samples = draw_bootstrap_samples(
            [measure(rows.model), measure(rows.base)], rows.duplicate_group_ids, "base", task
        )
        model, base = (entry.scale_by(rows.weight / mean_weight) for entry in samples)
        values.append((model.value, base.value))
        gains.append(base.subtract_paired(model) if measure_name == "loss" else model.subtract_paired(base))
    gain, (value, base_value) = compute_confidence_interval(gains), np.mean(values, axis=0).tolist()
    row_gains = np.concatenate(
        [entry.example_scores[1] for entry in gains]
    )  # upper bounds, so unscored rows are not losses
    # The confidence interval allows for an unseen extreme row, so on few rows the exact sign test has more power.
    is_significant = gain.high < 0 or (gain.value < 0 and compute_sign_test_p(-row_gains) < _SIGN_TEST_LEVEL)
    return MeasureComparison(
        measure_name, value, base_value, int((row_gains < 0).sum()), len(row_gains), is_significant, gain.low > 0
    )
