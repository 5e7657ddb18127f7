"""Compares the saved final model with the base model on validation data, for the model card."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from cpift.checkpoint.safetensors_io import Checkpoint
from cpift.data.dataset import Example
from cpift.evaluation.base_comparison import PairedRows
from cpift.evaluation.validation import score_examples
from cpift.models.model import LoadedModel
from cpift.report.regression import describe_regression
from cpift.utils.parquet import Row


def build_regression_warning(
    model: LoadedModel,
    final_directory: Path,
    data: Mapping[str, Sequence[Example]],
    validation_metrics: Mapping[str, Sequence[Row]],
    task_weights: Mapping[str, float],
    backbone_kind: str,
    threads: int,
) -> str | None:
    """Return a warning if the checkpoint in `final_directory` is worse than the base model on `data`, or else None.

    `validation_metrics` has the results of `compute_validation_metrics` on `data` for `final`, `fused` and optionally
    `backbone`. This function overwrites the weights of `model`.
    """

    def score_checkpoint(directory: Path) -> dict[str, np.ndarray]:
        model.load_weights(Checkpoint(directory, model.manifest).read_block, threads)
        with model.fixed_weights():
            return {task: score_examples(model, examples) for task, examples in data.items()}

    base_sums = score_checkpoint(model.base_directory)
    losses = {name: {row["task"]: row["loss"] for row in rows} for name, rows in validation_metrics.items()}
    losses["base"] = {task: sums[0].sum() / sums[1].sum() for task, sums in base_sums.items()}
    # A lower loss on every task is the common case, and makes scoring the final model again unnecessary.
    if all(losses["final"][task] < losses["base"][task] for task in data):
        return None
    final_sums, pairs = score_checkpoint(final_directory), {}
    for task, examples in data.items():
        _, group_ids = np.unique([hash(tuple(example.input_ids.tolist())) for example in examples], return_inverse=True)
        rows = _convert_to_rows(final_sums[task]), _convert_to_rows(base_sums[task])
        pairs[task] = PairedRows(*rows, group_ids, task_weights.get(task, 1.0))
    regression = describe_regression(pairs, "validation", losses, backbone_kind)
    return " ".join(regression.sentences) if regression else None


def _convert_to_rows(sums: np.ndarray) -> list[Row]:
    """Convert the result of `score_examples` to one row per example.

    No answers are generated, so `score` is the mean of sequence and token accuracy, as in the validation error.
    """
    return [
        {
            "loss_sum": loss,
            "tokens": tokens,
            "right_tokens": correct,
            "score": ((correct == tokens) + correct / tokens) / 2,
        }
        for loss, tokens, correct in sums.T.tolist()
    ]
