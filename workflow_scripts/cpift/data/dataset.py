"""Schemas of token tables, and functions that load them as examples for training and evaluation."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from cpift.config.phase_defaults import MaxLength, get_length_bound
from cpift.errors import UserError
from cpift.utils.parquet import open_table, write_table
from cpift.utils.seeding import derive_seed

TOKEN_SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.bool_())})
# Held-out tables also store the last answer's prompt, reference text and first token index.
HELD_OUT_SCHEMA = pa.schema(
    [*TOKEN_SCHEMA, ("prompt", pa.string()), ("reference", pa.string()), ("answer_start", pa.int32())]
)
SOURCE_LOCATION_SCHEMA = pa.schema({"file": pa.string(), "row": pa.int64(), "id": pa.string()})
# For held-out examples, provenance includes the conversation, so that it can be tokenized for an external model.
PROVENANCE_SCHEMA = pa.schema([*SOURCE_LOCATION_SCHEMA, ("conversation", pa.string())])


def get_split_schema(split: str) -> pa.Schema:
    return TOKEN_SCHEMA if split == "train" else HELD_OUT_SCHEMA


def write_empty_split(split: str, path: Path) -> None:
    """Write an empty token table for a split without a source, such as `train` of an evaluation-only task."""
    write_table(path, get_split_schema(split).empty_table())


class SoftTargets(NamedTuple):
    """A sparse estimate of a teacher model's next-token distribution at each supervised token of an example."""

    ids: np.ndarray  # [tokens, entries]
    weights: np.ndarray  # [tokens, entries]; each row sums to 1
    entropy: np.ndarray  # [tokens]; the teacher's own cross-entropy against `weights`


class Example(NamedTuple):
    """One tokenized sequence. `loss_mask` is True at the supervised tokens."""

    input_ids: np.ndarray
    loss_mask: np.ndarray
    task: str = ""
    soft_targets: SoftTargets | None = None  # if set, the loss is the KL divergence from the teacher

    @property
    def target_ids(self) -> np.ndarray:
        """The ids of the supervised tokens."""
        targets: np.ndarray = self.input_ids[1:][self.loss_mask[1:]]
        return targets

    def truncate(self, max_length: int) -> Self:
        """Return at most `max_length` tokens, ending at a supervised token.

        The result is empty if no supervised token fits.
        """
        supervised_indices = np.flatnonzero(self.loss_mask[:max_length])
        end = supervised_indices[-1] + 1 if len(supervised_indices) else 0
        return self._replace(input_ids=self.input_ids[:end], loss_mask=self.loss_mask[:end])


def iterate_examples(rows: pa.RecordBatch, task: str = "") -> Iterator[Example]:
    """Yield an Example for each row of a token table's record batch."""
    input_ids, loss_mask = (rows[column].flatten().to_numpy(zero_copy_only=False) for column in TOKEN_SCHEMA.names)
    ends = np.cumsum(rows["input_ids"].value_lengths().to_numpy()).tolist()
    return (
        Example(input_ids[start:end], loss_mask[start:end], task) for start, end in zip([0, *ends], ends, strict=False)
    )


def read_examples(path: Path, max_length: MaxLength, task: str = "") -> list[Example]:
    """Load the token table at `path`, truncated to `max_length`. Drop examples with no supervised token left."""
    batches = open_table(path).iter_batches(columns=TOKEN_SCHEMA.names)
    full_examples = (example for rows in batches for example in iterate_examples(rows, task))
    length_bound = get_length_bound(max_length)
    examples = (
        example if len(example.input_ids) <= length_bound else example.truncate(length_bound)
        for example in full_examples
    )
    return [example for example in examples if len(example.input_ids)]


def read_training_data(tables: Mapping[str, Path], max_length: MaxLength) -> dict[str, list[Example]]:
    """Load each task's examples from `tables`. Raise UserError if `max_length` leaves a task with none."""
    data = {task: read_examples(path, max_length, task) for task, path in tables.items()}
    if empty_tasks := [task for task, examples in data.items() if not examples]:
        raise UserError(
            f"every prompt of task {empty_tasks[0]!r} is longer than this phase's max_length, {max_length}. Raise or "
            "remove the phase's `max_length`"
        )
    return data


def sample_held_out_indices(count: int, max_count: int, seed: int) -> np.ndarray:
    """Return a sorted, seeded sample of at most `max_count` indices below `count`."""
    return np.sort(np.random.default_rng(derive_seed(seed, "held out")).permutation(count)[:max_count])


def read_held_out_sample(path: Path, max_rows: int, seed: int) -> tuple[list[Example], pa.Table]:
    """Load a seeded sample of at most `max_rows` held-out examples, which is the same for every model.

    Also return the sample's non-token columns, with each row's index in the full table as the column `example`.
    """
    table = open_table(path).read()
    indices = sample_held_out_indices(len(table), max_rows, seed)
    rows = table.take(indices).append_column("example", pa.array(indices))
    examples = [example for batch in rows.to_batches() for example in iterate_examples(batch)]
    return examples, rows.drop_columns(TOKEN_SCHEMA.names)


def count_tokens(examples: Sequence[Example]) -> int:
    return sum(len(example.input_ids) for example in examples)


def split_by_token_budget(examples: Sequence[Example], max_tokens: int, padded: bool) -> list[list[Example]]:
    """Split `examples` into consecutive batches of at most `max_tokens` tokens, counting padding if `padded`.

    An example longer than `max_tokens` forms a batch alone.
    """
    batches: list[list[Example]] = []
    token_count = max_example_length = 0
    for example in examples:
        token_count = token_count + len(example.input_ids)
        max_example_length = max(max_example_length, len(example.input_ids))
        if not batches or (max_example_length * (len(batches[-1]) + 1) if padded else token_count) > max_tokens:
            batches.append([])
            token_count = max_example_length = len(example.input_ids)
        batches[-1].append(example)
    return batches
