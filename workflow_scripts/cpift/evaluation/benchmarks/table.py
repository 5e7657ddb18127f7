"""Builds the rows of `benchmarks.parquet`: the harness's values, with 95% intervals and differences from `base`."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import pyarrow as pa

from cpift.evaluation.intervals import (
    BootstrapSamples,
    WeightedScores,
    compute_confidence_interval,
    draw_bootstrap_samples,
)
from cpift.utils.parquet import Row

_KEY_COLUMNS = dict.fromkeys(("task", "metric", "filter"), pa.string())
_DESCRIPTION_COLUMNS = {"n": pa.int64(), "higher_is_better": pa.bool_(), "num_fewshot": pa.int64()}
_DESCRIPTION_COLUMNS |= dict.fromkeys(("group", "dataset", "dataset_config", "split"), pa.string())
_INTERVAL_COLUMNS = "value", "ci_low", "ci_high"
_DIFFERENCE_COLUMNS = "difference", "difference_ci_low", "difference_ci_high"

# A task's row has `score_sums` and `weights` per document if its value is their ratio, and the value's bootstrap
# `replicates` if it can be resampled. A group's value is the mean of its `members`, weighted by `member_weights`.
MODEL_RESULT_SCHEMA = pa.schema(
    _KEY_COLUMNS
    | {"value": pa.float64(), **_DESCRIPTION_COLUMNS, "members": pa.list_(pa.string())}
    | dict.fromkeys(("member_weights", "score_sums", "weights", "replicates"), pa.list_(pa.float64()))
)
BENCHMARK_SCHEMA = pa.schema(
    {"model": pa.string(), **_KEY_COLUMNS}
    | dict.fromkeys((*_INTERVAL_COLUMNS, *_DIFFERENCE_COLUMNS), pa.float64())
    | _DESCRIPTION_COLUMNS
)

_Key = tuple[str, ...]  # the values of _KEY_COLUMNS
_Bounds = tuple[float, float] | tuple[None, None]


def build_benchmark_rows(rows_by_model: Mapping[str, Sequence[Row]]) -> list[Row]:
    """Return the rows of BENCHMARK_SCHEMA, given each model's rows of MODEL_RESULT_SCHEMA."""
    results: dict[_Key, dict[str, Row]] = {}
    for model, rows in rows_by_model.items():
        for row in rows:
            results.setdefault(tuple(row[column] for column in _KEY_COLUMNS), {})[model] = row
    draw_samples = cache(lambda key: _draw_accuracy_samples(results[key], key))

    def compute_bounds(key: _Key, model: str, versus: str | None = None) -> _Bounds:
        """Return the interval of the value of `model`, or of its paired difference from that of `versus`."""
        row, models = results[key][model], [model, versus] if versus else [model]
        member_keys = [(member, *key[1:]) for member in row["members"] or key[:1]]
        weights = np.array(row["member_weights"] or [1.0])
        if not all(name in results.get(member_key, ()) for member_key in member_keys for name in models):
            return None, None
        members = [member for member in map(draw_samples, member_keys) if member]
        if len(members) == len(member_keys):
            samples = [member[model].subtract_paired(member[versus]) if versus else member[model] for member in members]
            scaled = [member.scale_by(factor) for member, factor in zip(samples, weights / weights.mean(), strict=True)]
            interval = compute_confidence_interval(scaled)
            return interval.low, interval.high
        replicates = [[results[member_key][name]["replicates"] for member_key in member_keys] for name in models]
        return _compute_percentile_bounds(replicates, weights)

    table = []
    for key, by_model in results.items():
        for model, row in by_model.items():
            columns = dict(zip(_INTERVAL_COLUMNS, (row["value"], *compute_bounds(key, model)), strict=True))
            if model != "base" and "base" in by_model:
                difference = row["value"] - by_model["base"]["value"], *compute_bounds(key, model, "base")
                columns |= zip(_DIFFERENCE_COLUMNS, difference, strict=True)
            table.append(
                {"model": model, **columns} | {name: row[name] for name in _KEY_COLUMNS | _DESCRIPTION_COLUMNS}
            )
    return table


def _draw_accuracy_samples(row_by_model: Mapping[str, Row], key: _Key) -> dict[str, BootstrapSamples] | None:
    """Return each model's paired samples, or None unless all values are means of equally many scores in [0, 1]."""
    rows = row_by_model.values()
    if not all(row["score_sums"] for row in rows) or len({row["n"] for row in rows}) > 1:
        return None
    scores = [WeightedScores(np.array(row["score_sums"]), np.array(row["weights"])) for row in rows]
    if not all(((score.score_sums >= 0) & (score.score_sums <= score.weights)).all() for score in scores):
        return None
    samples = draw_bootstrap_samples(scores, np.arange(len(scores[0].weights)), "benchmark", *key)
    return dict(zip(row_by_model, samples, strict=True))


def _compute_percentile_bounds(replicates: Sequence[Sequence[list[float] | None]], weights: np.ndarray) -> _Bounds:
    """Return the percentile interval of the first model's weighted mean, minus the second's if there is one.

    `replicates` is indexed by model and then by task, and `weights` by task.
    """
    if not all(task for model in replicates for task in model):
        return None, None
    first, *others = np.average(np.array(replicates), axis=1, weights=weights)
    low, high = np.quantile(first - sum(others), [0.025, 0.975])
    return float(low), float(high)
