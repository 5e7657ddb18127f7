"""Builds the data that browse.js filters. Only wrong predictions are embedded, to keep a large report fast to open."""

from typing import Any

import pandas as pd

from cpift.evaluation.metrics.structured import are_class_labels, normalize_label
from cpift.report.results import RunResults
from cpift.report.run_diff import RunDiff
from cpift.report.turn_numbers import number_turns
from cpift.utils.formatting import truncate_middle


def format_source_location(row: Any) -> str:
    """Format the `file`, `row`, `id` and `turn` of `row`, omitting missing ones and turn 1: "a.jsonl, row 3, id 7"."""
    parts = [f"{row.file}, row {int(row.row)}"] if pd.notna(row.file) else []
    parts += [f"id {row.id}"] if pd.notna(row.id) else []
    return ", ".join(parts + ([f"turn {int(row.turn)}"] if getattr(row, "turn", 1) > 1 else []))


def collect_wrong_answers(results: RunResults, run_diff: RunDiff | None) -> dict[str, Any]:
    """Return each task's test examples, each model's wrong predictions, and the predictions in `run_diff`."""
    test_rows = number_turns(results.tables["predictions"]).query("split == 'test'").dropna(subset="prediction")
    tasks = {}
    for task, rows in test_rows.groupby("task"):
        examples = rows.drop_duplicates("example")
        indices = {example: index for index, example in enumerate(examples["example"])}
        changed_rows = rows[:0].assign(prediction_before="")
        if run_diff:
            changed_rows = run_diff.examples[run_diff.examples["task"] == task]
        tasks[str(task)] = {
            "hasLabels": are_class_labels(examples["reference"]),
            "examples": [
                [
                    format_source_location(row),
                    truncate_middle(row.prompt),
                    truncate_middle(normalize_label(row.reference)),
                ]
                for row in examples.itertuples()
            ],
            "wrong": {
                str(model): _serialize_predictions(model_rows[~(model_rows["score"] >= 1)], indices, "prediction")
                for model, model_rows in rows.groupby("model", sort=False)
            },
            "changed": _serialize_predictions(changed_rows, indices, "prediction", "prediction_before"),
        }
    # A list of pairs keeps the task order. A JavaScript object would move tasks with numeric names to the front.
    return {"tasks": [[task, tasks[task]] for task in results.tasks if task in tasks], "models": results.model_names}


def _serialize_predictions(rows: pd.DataFrame, indices: dict[int, int], *text_columns: str) -> list[list[Any]]:
    """Return `[example index, score, *texts]` for each row. `indices` maps the `example` column to that index."""
    texts = (rows[column].fillna("").map(normalize_label).map(truncate_middle) for column in text_columns)
    return list(map(list, zip(rows["example"].map(indices), rows["score"].fillna(0).round(2), *texts, strict=True)))
