"""Reads and writes the `retention/` directory: a table of the base model's samples for each split."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from cpift.config.retention import RETENTION_TASK
from cpift.data.dataset import Example, SoftTargets, iterate_examples
from cpift.utils.parquet import open_table, write_table

# `train` is fitted and replayed, `validation` selects checkpoints, and `test` only measures drift.
SampleSplit = Literal["train", "validation", "test"]


def _build_list_column(rows: Sequence[np.ndarray]) -> pa.Array:
    return pa.array([row.ravel() for row in rows], pa.list_(pa.from_numpy_dtype(rows[0].dtype)))


def write_samples(directory: Path, split: SampleSplit, examples: Sequence[Example], texts: Sequence[str]) -> None:
    """Write `examples`, which must have soft targets, with their decoded `texts`."""
    input_ids, loss_masks, _, soft_targets = zip(*examples, strict=True)
    columns = {"input_ids": input_ids, "loss_mask": loss_masks}
    columns |= {f"target_{name}": [getattr(row, name) for row in soft_targets] for name in SoftTargets._fields}
    table = pa.table({"text": texts} | {name: _build_list_column(rows) for name, rows in columns.items()})
    write_table(directory / f"{split}.parquet", table)


def read_samples(directory: Path, split: SampleSplit) -> list[Example]:
    examples = []
    for rows in open_table(directory / f"{split}.parquet").iter_batches():
        columns = (rows[f"target_{name}"].to_numpy(zero_copy_only=False) for name in SoftTargets._fields)
        for example, ids, weights, entropy in zip(iterate_examples(rows, RETENTION_TASK), *columns, strict=True):
            targets = SoftTargets(ids.reshape(len(entropy), -1), weights.reshape(len(entropy), -1), entropy)
            examples.append(example._replace(soft_targets=targets))
    return examples
