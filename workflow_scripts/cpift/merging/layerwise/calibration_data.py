"""Samples the calibration examples, and builds padded batches with a regression weight for each token."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cpift.config.merge_job import CalibrationConfig
from cpift.data.dataset import Example, read_training_data, split_by_token_budget
from cpift.utils.seeding import derive_seed

PROMPT_WEIGHT = 0.1  # the weight of a position whose next token is not supervised
# The first token of a sequence is an attention sink, with very large activations that do not depend on the task.
FIRST_TOKEN_WEIGHT = 0.01


class CalibrationBatch(NamedTuple):
    input_ids: Tensor
    weights: Tensor  # one per flattened position; 0 on padding; they sum to 1 over a task's batches
    answer_indices: Tensor  # the flattened positions whose next token is supervised
    answer_weights: Tensor  # one per entry of `answer_indices`; they sum to 1 over a task's batches


def sample_calibration_rows(tables: Mapping[str, Path], calibration: CalibrationConfig) -> dict[str, list[Example]]:
    """Return a seeded sample of each task's training table, within the row and token limits of `calibration`."""
    samples = {}
    for task, rows in read_training_data(tables, calibration.max_length).items():
        order = np.random.default_rng(derive_seed(calibration.seed, "calibration", task)).permutation(len(rows))
        sample = [rows[index] for index in order[: calibration.rows]]
        samples[task] = (
            split_by_token_budget(sample, calibration.most_tokens, padded=False)[0]
            if calibration.most_tokens
            else sample
        )
    return samples


def make_batches(examples: Sequence[Example], token_budget: int) -> list[CalibrationBatch]:
    """Sort one task's `examples` by length, and split them into padded batches under `token_budget`."""
    groups = split_by_token_budget(
        sorted(examples, key=lambda example: -len(example.input_ids)), token_budget, padded=True
    )
    total_weight = sum(_compute_token_weights(example).sum() for example in examples)
    answer_token_count = sum(len(example.target_ids) for example in examples)
    return [
        CalibrationBatch(
            _pad_rows([example.input_ids[:-1] for example in group], torch.int64),
            _pad_rows([_compute_token_weights(example) / total_weight for example in group], torch.float32).flatten(),
            answer_indices := _pad_rows([example.loss_mask[1:] for example in group], torch.bool)
            .flatten()
            .nonzero()[:, 0],
            torch.full(answer_indices.shape, 1 / answer_token_count),
        )
        for group in groups
    ]


def _compute_token_weights(example: Example) -> np.ndarray:
    weights = np.where(example.loss_mask[1:], 1.0, PROMPT_WEIGHT)
    weights[:1] *= FIRST_TOKEN_WEIGHT
    return weights


def _pad_rows(rows: Sequence[np.ndarray], dtype: torch.dtype) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True)
