"""Teacher-forced validation metrics, and the validation error that is used for model selection."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf, isfinite
from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow as pa
import torch

from cpift.config.job_config import ValidationSubset
from cpift.config.retention import DRIFT_PENALTY, RETENTION_TASK
from cpift.data.dataset import Example, read_held_out_sample
from cpift.models.model import LoadedModel
from cpift.utils.parquet import Row

VALIDATION_SCHEMA = pa.schema(
    {"stage": pa.int64(), "step": pa.int64(), "task": pa.string()}
    | dict.fromkeys(("loss", "token_accuracy", "all_tokens_right"), pa.float64())
    | {"kept": pa.bool_()}
)
_LOSS_WEIGHT = 0.01


def load_validation_data(tables: Mapping[str, Path], sample: ValidationSubset) -> dict[str, list[Example]]:
    return {task: read_held_out_sample(table, sample.limit, sample.seed)[0] for task, table in tables.items()}


@torch.no_grad()
def run_teacher_forcing(
    model: LoadedModel, examples: Sequence[Example]
) -> Iterator[tuple[Example, np.ndarray, np.ndarray]]:
    """Yield this rank's examples in any order, each with the loss and the argmax token of its supervised positions."""
    model.model_with_loss.eval()
    for microbatch, is_real_batch in model.get_local_microbatches(examples, model.inference_token_budget):
        output = model.model_with_loss(microbatch)
        boundaries = np.cumsum([len(example.target_ids) for example in microbatch])[:-1]
        losses, argmax_ids = (
            np.split(values.cpu().numpy(), boundaries) for values in (output.losses, output.argmax_ids)
        )
        if is_real_batch:
            yield from zip(microbatch, losses, argmax_ids, strict=True)
    model.reshard_parameters()


def compute_validation_metrics(model: LoadedModel, data: Mapping[str, Sequence[Example]]) -> list[Row]:
    """Return one row per task with its loss, token accuracy and sequence accuracy (`all_tokens_right`)."""
    with model.fixed_weights():
        return [{"task": task, **_compute_task_metrics(model, examples)} for task, examples in sorted(data.items())]


def score_examples(model: LoadedModel, examples: Sequence[Example]) -> np.ndarray:
    """Return, on every rank, a [3, examples] array of summed loss, supervised tokens and correct tokens."""
    examples = [Example(*example) for example in examples]  # copy, so that repeated examples have distinct id()s
    indices = {id(example): index for index, example in enumerate(examples)}
    sums = np.zeros((3, len(examples)))
    for example, losses, argmax_ids in run_teacher_forcing(model, examples):
        loss = losses.sum(dtype=np.float64)
        sums[:, indices[id(example)]] = loss, len(argmax_ids), (argmax_ids == example.target_ids).sum()
    return model.runtime.all_reduce_sum(torch.from_numpy(sums)).numpy()


def _compute_task_metrics(model: LoadedModel, examples: Sequence[Example]) -> Row:
    losses, tokens, correct_tokens = score_examples(model, examples)
    return {
        "loss": float(losses.sum() / tokens.sum()),
        "token_accuracy": float(correct_tokens.sum() / tokens.sum()),
        "all_tokens_right": float((correct_tokens == tokens).mean()),
    }


def compute_macro_average_loss(rows: Sequence[Row]) -> float:
    """Return the mean over tasks of the loss per supervised token, or infinity if that is not finite."""
    mean = fmean(row["loss"] for row in rows if row["task"] != RETENTION_TASK)
    return mean if isfinite(mean) else inf


def compute_validation_error(rows: Sequence[Row]) -> float:
    """Return the mean over tasks of the sequence and token error rates, plus multiples of the loss and the drift.

    The loss only breaks near ties, because it rises with overconfidence even while accuracy improves. The drift counts
    only if `rows` has a row for the base model's samples.
    """
    task_rows = [row for row in rows if row["task"] != RETENTION_TASK]
    error_rate = 1 - fmean((row["all_tokens_right"] + row["token_accuracy"]) / 2 for row in task_rows)
    drift = sum(row["loss"] for row in rows if row["task"] == RETENTION_TASK)
    return error_rate + _LOSS_WEIGHT * compute_macro_average_loss(rows) + DRIFT_PENALTY * drift
