"""Compares the final model's test predictions with those of the previous run in the same output directory."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from cpift.errors import UserError
from cpift.evaluation.intervals import (
    ConfidenceInterval,
    WeightedScores,
    compute_confidence_interval,
    draw_bootstrap_samples,
)
from cpift.report.results import RunResults
from cpift.report.turn_numbers import number_turns
from cpift.utils.formatting import format_count, format_points
from cpift.utils.parquet import open_table, write_table

_EXAMPLE_KEY_COLUMNS = ["task", "prompt", "reference", "copy"]
_HISTORY_COLUMNS = [
    "task",
    "metric",
    "task_score",
    "example",
    "chat",
    "prompt",
    "reference",
    "prediction",
    "score",
    "loss_sum",
]


class TaskDiff(NamedTuple):
    previous_score: float | None  # None if the task was absent or had too few examples
    current_score: float | None
    difference: ConfidenceInterval | None  # current minus previous mean score, on the rows that both runs share
    fixed_count: int
    broken_count: int


@dataclass(frozen=True)
class RunDiff:
    tasks: dict[str, TaskDiff]
    examples: pd.DataFrame  # fixed or broken examples, with the previous prediction in `prediction_before`

    @property
    def summary_line(self) -> str:
        diffs = self.tasks.values()
        pairs = [(diff.previous_score, diff.current_score) for diff in diffs]
        shared_pairs = [pair for pair in pairs if None not in pair]
        if not shared_pairs:
            return "The previous run has no task with the same metric, so nothing can be compared."
        previous_mean, current_mean = map(format_points, np.array(shared_pairs, float).mean(axis=0))
        fixed_count, broken_count = sum(diff.fixed_count for diff in diffs), sum(diff.broken_count for diff in diffs)
        task_count = format_count(len(shared_pairs), "task")
        return (
            f"Since the previous run, the final model's mean test score on {task_count} went "
            f"from {previous_mean} to {current_mean}: {fixed_count:,} fixed, {broken_count:,} broken."
        )


def update_prediction_history(results: RunResults, history_path: Path, output_path: Path) -> pd.DataFrame:
    """Write and return the final model's test predictions, with `run` set to "now", and the previous ones as "before".

    The predictions in `history_path` become "before" only if they differ, so regenerating a report keeps the diff.
    """
    current = number_turns(results.tables["predictions"]).query("model == 'final' and split == 'test'")
    scores = {task: score.value for task in results.tasks if (score := results.get_score("final", task))}
    current = current.assign(
        metric=current["task"].map(results.primary_metrics), task_score=current["task"].map(scores)
    )[_HISTORY_COLUMNS]
    history = current.assign(run="now")
    if (stored_history := _read_history(history_path)) is not None:
        latest = stored_history.query("run == 'now'")
        fingerprints = (table[["task", "prompt", "loss_sum"]].to_numpy().tolist() for table in (latest, current))
        previous = stored_history.query("run == 'before'") if next(fingerprints) == next(fingerprints) else latest
        history = pd.concat([history, previous.assign(run="before")])
    write_table(output_path, pa.Table.from_pandas(history, preserve_index=False))
    return history


def _read_history(path: Path) -> pd.DataFrame | None:
    """Read the prediction history. Return None if it is missing or corrupt, since only the run diff needs it."""
    try:
        history: pd.DataFrame = open_table(path).read().to_pandas()
    except UserError, OSError, pa.ArrowException:
        return None
    return history


def compute_run_diff(history: pd.DataFrame) -> RunDiff | None:
    """Compare the two runs in `history` on tasks whose metric is unchanged. Return None if there is only one run."""
    history = history.assign(copy=history.groupby(["run", *_EXAMPLE_KEY_COLUMNS[:-1]]).cumcount())
    current, previous = (history[history["run"] == run] for run in ("now", "before"))
    if previous.empty:
        return None
    metrics = dict(zip(current["task"], current["metric"], strict=True))
    previous = previous[previous["task"].map(metrics).fillna(previous["metric"]) == previous["metric"]]
    shared_rows = current.merge(previous, on=_EXAMPLE_KEY_COLUMNS, suffixes=("", "_before"))
    changed_rows = shared_rows[
        ((shared_rows["score"] >= 1) != (shared_rows["score_before"] >= 1)) & shared_rows["prediction"].notna()
    ]
    scores = [run.groupby("task")["task_score"].first().dropna().to_dict() for run in (previous, current)]
    tasks = {}
    for task in dict.fromkeys([*current["task"], *previous["task"]]):
        rows = shared_rows[shared_rows["task"] == task]
        is_fixed = changed_rows.loc[changed_rows["task"] == task, "score"] >= 1
        counts = int(is_fixed.sum()), int((~is_fixed).sum())
        tasks[str(task)] = TaskDiff(scores[0].get(task), scores[1].get(task), _compute_score_difference(rows), *counts)
    return RunDiff(tasks, changed_rows)


def _compute_score_difference(rows: pd.DataFrame) -> ConfidenceInterval | None:
    """Return the mean of `score` minus `score_before` with its confidence interval, or None if `rows` is empty."""
    if rows.empty:
        return None
    scores = [WeightedScores(rows[column].to_numpy(float), np.ones(len(rows))) for column in ("score", "score_before")]
    current, previous = draw_bootstrap_samples(scores, pd.factorize(rows["chat"])[0], "changes")
    return compute_confidence_interval([current.subtract_paired(previous)])
