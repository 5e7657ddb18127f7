"""Counts each model's tool call errors by kind."""

from typing import NamedTuple

import pandas as pd

from cpift.evaluation.metrics.tool_calls import CallError


class CallOutcome(NamedTuple):
    """One row of a task's table."""

    label: str
    turn_count: int  # the turns on which this outcome is possible
    counts: dict[str, int]  # by model


def count_call_outcomes(predictions: pd.DataFrame) -> dict[str, list[CallOutcome]]:
    """Return the outcomes on the test turns of each task that is scored by tool_call. Absent errors are omitted."""
    rows = predictions[(predictions["split"] == "test") & predictions["reference_calls"].notna()]
    return {str(task): _count_task_outcomes(task_rows) for task, task_rows in rows.groupby("task", sort=False)}


def _count_task_outcomes(rows: pd.DataFrame) -> list[CallOutcome]:
    expects_call, outcomes = rows["reference_calls"] != "[]", []
    for prefix, turns in (("call expected", rows[expects_call]), ("no call expected", rows[~expects_call])):
        counts = pd.crosstab(turns["call_error"].fillna("correct"), turns["model"])
        counts = counts.reindex(["correct", *map(str, CallError)], fill_value=0)
        outcomes += [
            CallOutcome(
                f"{prefix}: {str(kind).replace('_', ' ')}",
                int(counts.sum().max()),
                {str(model): int(count) for model, count in by_model.items()},
            )
            for kind, by_model in counts.iterrows()
            if len(turns) and (kind == "correct" or by_model.any())
        ]
    return outcomes
