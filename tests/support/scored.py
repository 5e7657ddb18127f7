"""Builds synthetic model outputs and their score tables."""

from cpift.config.metrics import ScoredTask
from cpift.evaluation.scoring import OUTPUT_SCHEMA, score_outputs
from cpift.utils.parquet import write_table


def make_output_rows(task, split, predictions):
    """Return one output row per prediction, each with the reference "right"."""
    return [
        {
            "task": task,
            "split": split,
            "example": index,
            "prompt": f"q{index}",
            "reference": "right",
            "prediction": text,
        }
        | {"tokens": 4, "right_tokens": 4 if text == "right" else 2, "loss_sum": 1.0 if text == "right" else 4.0}
        for index, text in enumerate(predictions)
    ]


def build_score_tables(
    directory, outputs, metric="exact_match", tasks=None, judge=None, short_answers=True, splits=None
):
    """Score the rows in `outputs`, keyed by model, and return the score tables as DataFrames."""
    for model, rows in outputs.items():
        write_table(directory / f"{model}.parquet", rows, OUTPUT_SCHEMA)
    tasks = tasks or {row["task"]: ScoredTask(metric) for rows in outputs.values() for row in rows}
    summaries = {task: {"short_answers": short_answers, "splits": splits or {}} for task in tasks}
    paths = {model: [directory / f"{model}.parquet"] for model in outputs}
    tables = score_outputs(paths, tasks, summaries, judge, directory / "judge", seed=0)
    return {name: table.to_pandas() for name, table in tables._asdict().items()}
