"""Builds the rows of the tables of scores, means and paired comparisons."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import numpy as np
import pyarrow as pa

from cpift.evaluation.intervals import (
    BootstrapSamples,
    ConfidenceInterval,
    WeightedScores,
    compute_confidence_interval,
    draw_bootstrap_samples,
)
from cpift.utils.parquet import Row

MIN_EVALUATION_ROWS = 10  # a split with fewer rows is excluded from the mean score and the recommendation

_INTERVAL_COLUMNS = dict.fromkeys(("value", "ci_low", "ci_high"), pa.float64())
_COUNT_COLUMNS = dict.fromkeys(("n", "failures", "left_out"), pa.int64())
SCORE_SCHEMA = pa.schema(
    dict.fromkeys(("model", "task", "split", "metric"), pa.string()) | _INTERVAL_COLUMNS | _COUNT_COLUMNS
)
MEAN_SCHEMA = pa.schema(dict.fromkeys(("model", "split"), pa.string()) | _INTERVAL_COLUMNS)
COMPARISON_SCHEMA = pa.schema(dict.fromkeys(("model", "versus", "task", "split"), pa.string()) | _INTERVAL_COLUMNS)


@dataclass(frozen=True)
class ScoredSplit:
    """Every model's per-example scores on one split of one task."""

    task: str
    split: str
    primary_metric: str
    weight: float  # weight in the mean score; 0 for a task that is not trained
    duplicate_group_ids: np.ndarray  # per row; the turns of a chat and its duplicates share an id
    scores: Mapping[str, Mapping[str, WeightedScores]]  # by model and metric
    excluded_count: int = 0  # rows of the split that no model was scored on


def build_score_rows(scored_splits: Iterable[ScoredSplit], seed: int) -> tuple[list[Row], list[Row], list[Row]]:
    """Return the rows of SCORE_SCHEMA, MEAN_SCHEMA and COMPARISON_SCHEMA, with confidence intervals."""
    score_rows, mean_rows, comparison_rows = [], [], []
    tasks_in_mean: defaultdict[str, list[tuple[dict[str, BootstrapSamples], float]]] = defaultdict(list)
    for scored in scored_splits:
        task, split, row_count = scored.task, scored.split, len(scored.duplicate_group_ids)
        scores = {
            (model, metric): by_metric[metric] for model, by_metric in scored.scores.items() for metric in by_metric
        }
        replicates = draw_bootstrap_samples(list(scores.values()), scored.duplicate_group_ids, seed, task, split)
        samples = dict(zip(scores, replicates, strict=True))
        for (model, metric), score in scores.items():
            keys = {"model": model, "task": task, "split": split, "metric": metric}
            failure_count = int(np.isnan(score.score_sums).sum())
            counts = {"n": row_count, "failures": failure_count, "left_out": scored.excluded_count}
            score_rows.append(
                keys | _convert_to_columns(compute_confidence_interval([samples[model, metric]])) | counts
            )
        by_model = {model: samples[model, scored.primary_metric] for model in scored.scores}
        comparison_rows += [
            row | {"task": task, "split": split} for row in _compare_model_pairs([by_model], list(by_model))
        ]
        if scored.weight and row_count >= MIN_EVALUATION_ROWS:
            tasks_in_mean[split].append((by_model, scored.weight))

    for split, weighted_tasks in tasks_in_mean.items():
        mean_weight = fmean(weight for _, weight in weighted_tasks)
        tasks = [
            {model: by_model[model].scale_by(weight / mean_weight) for model in by_model}
            for by_model, weight in weighted_tasks
        ]
        # With `extends`, only the new tasks have probes. A mean over fewer tasks is not comparable, so it is omitted.
        models = [model for model in tasks[0] if all(model in task for task in tasks)]
        for model in models:
            interval = compute_confidence_interval([task[model] for task in tasks])
            mean_rows.append({"model": model, "split": split} | _convert_to_columns(interval))
        comparison_rows += [row | {"task": None, "split": split} for row in _compare_model_pairs(tasks, models)]
    return score_rows, mean_rows, comparison_rows


def _compare_model_pairs(tasks: Sequence[Mapping[str, BootstrapSamples]], models: Sequence[str]) -> Iterator[Row]:
    """Yield the paired difference of the mean over `tasks` for each pair of `models`, in both directions."""
    for model, versus in combinations(models, 2):
        difference = compute_confidence_interval([task[model].subtract_paired(task[versus]) for task in tasks])
        yield {"model": model, "versus": versus} | _convert_to_columns(difference)
        yield {"model": versus, "versus": model} | _convert_to_columns(
            ConfidenceInterval(0 - difference.value, -difference.high, -difference.low)
        )


def _convert_to_columns(interval: ConfidenceInterval) -> Row:
    return dict(zip(_INTERVAL_COLUMNS, interval, strict=True))
