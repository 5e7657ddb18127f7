"""Applies each task's metrics to the models' predictions, and builds the score tables."""

import json
import logging
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cpift.config import Judge
from cpift.config.metrics import TOOL_CALL, ScoredTask, get_metric_spec, resolve_metrics
from cpift.data.dataset import SOURCE_LOCATION_SCHEMA
from cpift.errors import UserError
from cpift.evaluation.excluded_rows import count_excluded_rows
from cpift.evaluation.intervals import WeightedScores
from cpift.evaluation.metrics.text import Metric, exact_match, load_metric
from cpift.evaluation.metrics.tool_calls import find_turn_error, get_reference_calls
from cpift.evaluation.statistics import (
    COMPARISON_SCHEMA,
    MEAN_SCHEMA,
    MIN_EVALUATION_ROWS,
    SCORE_SCHEMA,
    ScoredSplit,
    build_score_rows,
)
from cpift.evaluation.turn_context import describe_turns
from cpift.utils.parquet import Row, read_rows

log = logging.getLogger(__name__)

_ANSWER_SCHEMA = pa.schema(
    {"task": pa.string(), "split": pa.string(), "example": pa.int64()}
    | dict.fromkeys(("prompt", "reference", "prediction"), pa.string())
    | {"tokens": pa.int64(), "right_tokens": pa.int64(), "loss_sum": pa.float64()}
)
# `later_answers` counts the example's answers after this one. `calls` is the result of `serialize_calls`.
OUTPUT_SCHEMA = pa.schema([*_ANSWER_SCHEMA, ("later_answers", pa.int64()), ("calls", pa.string())])
_TURN_SCHEMA = pa.schema(
    dict.fromkeys(("chat", "turn"), pa.int64()) | dict.fromkeys(("calls", "reference_calls", "call_error"), pa.string())
)
PREDICTION_SCHEMA = pa.schema(
    [("model", pa.string()), *_ANSWER_SCHEMA, ("score", pa.float64()), *SOURCE_LOCATION_SCHEMA, *_TURN_SCHEMA]
)

Measure = Callable[[Sequence[Row]], WeightedScores]


class ScoreTables(NamedTuple):
    scores: pa.Table
    means: pa.Table
    comparisons: pa.Table
    predictions: pa.Table


def check_metrics(tasks: Iterable[ScoredTask], judge: Judge | None) -> None:
    """Raise UserError before training if a metric of `tasks` lacks a package, a function or an API key."""
    for name, language in dict.fromkeys((name, task.language) for task in tasks for name in task.metrics):
        kind = get_metric_spec(name)
        if kind.needs_judge:
            pkgutil.resolve_name(kind.implementation).validate_judge_settings(judge)
        elif not kind.takes_rows:
            metric = load_metric(name, language)
            if kind.file is None:  # a custom metric may legitimately reject this dummy answer
                metric("x", "x")


def score_outputs(
    outputs: Mapping[str, Sequence[Path]],
    tasks: Mapping[str, ScoredTask],
    summaries: Mapping[str, Mapping[str, Any]],
    judge: Judge | None,
    judge_cache: Path,
    seed: int,
    origins: Mapping[tuple[str, str], Path] | None = None,
) -> ScoreTables:
    """Score the predictions in `outputs` with the metrics of `tasks`.

    `outputs` maps each model, in display order, to its Parquet files with OUTPUT_SCHEMA. `origins` maps (task, split)
    to the provenance table that has each example's source file, row, id and conversation.
    """
    grouped: defaultdict[tuple[str, str], defaultdict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for model, paths in outputs.items():
        for path in paths:
            for row in read_rows(path):
                grouped[row["task"], row["split"]][model].append(row)

    metrics = {name: resolve_metrics(task.metrics, summaries[name]) for name, task in tasks.items()}
    primary_metrics = {name: task_metrics[0] for name, task_metrics in metrics.items()}
    measures: dict[str, dict[str, Measure]] = {name: {} for name in tasks}
    for name, scored_task in tasks.items():
        for metric in metrics[name]:
            measures[name] |= _load_measures(metric, scored_task.language, judge, judge_cache)
    scored_splits, predictions = [], []
    for (task, split), rows_by_model in sorted(grouped.items()):
        turns = describe_turns(next(iter(rows_by_model.values())), origins[task, split] if origins else None)
        for rows in rows_by_model.values():
            for row, turn in zip(rows, turns, strict=True):
                row |= turn
        scores = {
            model: {name: measure(rows) for name, measure in measures[task].items()}
            for model, rows in rows_by_model.items()
        }
        group_ids = np.array([turn["chat"] for turn in turns])
        excluded_count = sum(count_excluded_rows(summaries[task], split, len(group_ids)).values())
        weight = tasks[task].weight * tasks[task].trained
        scored_splits.append(ScoredSplit(task, split, primary_metrics[task], weight, group_ids, scores, excluded_count))
        # Macro-F1 is not defined per example, so the predictions table records exact match instead.
        example_metric = "exact_match" if primary_metrics[task] == "macro_f1" else primary_metrics[task]
        for model, rows in rows_by_model.items():
            example_scores = scores[model][example_metric]
            predictions += [
                row
                | {"model": model, "score": None if np.isnan(score) else score}
                | (_describe_calls(row) if TOOL_CALL in metrics[task] else {"calls": None})
                for row, score in zip(rows, example_scores.score_sums / example_scores.weights, strict=True)
            ]
    _check_unrated_answers(predictions)
    schemas = (SCORE_SCHEMA, MEAN_SCHEMA, COMPARISON_SCHEMA, PREDICTION_SCHEMA)
    return ScoreTables(
        *map(pa.Table.from_pylist, (*build_score_rows(scored_splits, seed), predictions), schemas, strict=True)
    )


def _describe_calls(row: Row) -> Row:
    calls = [{key: call.get(key) for key in ("name", "arguments")} for call in get_reference_calls(row)]
    return {"reference_calls": json.dumps(calls), "call_error": find_turn_error(row)}


def compute_token_loss(rows: Sequence[Row]) -> WeightedScores:
    losses, tokens = _get_column(rows, "loss_sum"), _get_column(rows, "tokens")
    losses[np.isnan(losses)] = np.inf  # a diverged model; NaN is reserved for unscored examples
    # Loss is unbounded. With enough rows, the confidence interval assumes a limit of twice the highest observed loss.
    return WeightedScores(
        losses, tokens, max_score=2 * float((losses / tokens).max()) if len(rows) >= MIN_EVALUATION_ROWS else np.inf
    )


def token_accuracy(rows: Sequence[Row]) -> WeightedScores:
    return WeightedScores(_get_column(rows, "right_tokens"), _get_column(rows, "tokens"))


def _get_column(rows: Sequence[Row], name: str) -> np.ndarray:
    return np.array([row[name] for row in rows], float)


def _load_measures(name: str, language: str, judge: Judge | None, judge_cache: Path) -> dict[str, Measure]:
    """Return the metric `name`, plus loss, token accuracy and, if answers are generated, exact match."""
    kind = get_metric_spec(name)
    likelihood_measures: dict[str, Measure] = {"loss": compute_token_loss, "token_accuracy": token_accuracy}
    if not kind.needs_generation:
        return likelihood_measures | {name: pkgutil.resolve_name(kind.implementation)}
    if kind.needs_judge:
        measure = _wrap_judge(pkgutil.resolve_name(kind.implementation)(judge, judge_cache))
    elif kind.takes_rows:
        measure = pkgutil.resolve_name(kind.implementation)
    else:
        measure = _wrap_metric(load_metric(name, language))
    return likelihood_measures | {"exact_match": _wrap_metric(exact_match)} | {name: measure}


def _wrap_metric(metric: Metric) -> Measure:
    """Turn `metric(prediction, reference)` into a function of prediction rows."""
    return lambda rows: _weight_equally([metric(row["prediction"], row["reference"]) for row in rows])


def _wrap_judge(client: Any) -> Measure:
    """Turn the JudgeClient `client` into a function of prediction rows."""
    return lambda rows: _weight_equally(client.score_turns(rows))


def _weight_equally(scores: Sequence[float | None]) -> WeightedScores:
    return WeightedScores(np.array(scores, float), np.ones(len(scores)))


def _check_unrated_answers(predictions: Sequence[Row]) -> None:
    """Log each task's number of answers without a judge rating. Raise UserError if a task has no rating at all."""
    unrated: defaultdict[str, list[bool]] = defaultdict(list)
    for row in predictions:
        unrated[row["task"]].append(row["score"] is None)
    for task, flags in unrated.items():
        if all(flags):
            raise UserError(
                f"evaluation.judge: the judge rated none of the {len(flags)} answers for task {task!r}. Check that its "
                "server is running and that `model` is an instruction-tuned model."
            )
        if any(flags):
            log.info(f"{task}: the judge gave no rating for {sum(flags)} of {len(flags)} answers, which score 0")
