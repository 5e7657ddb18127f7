"""Removes held-out rows whose prompts occur in any task's earlier splits. Training tables are never modified."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cpift.data.dataset import HELD_OUT_SCHEMA, PROVENANCE_SCHEMA, iterate_examples
from cpift.data.held_out_turns import find_answer_spans
from cpift.data.statistics import SplitCounts
from cpift.errors import UserError
from cpift.utils.parquet import open_table, write_table

_PREFILTER_BITS = 24


class TokenTablePaths(NamedTuple):
    """The paths of a token table and of its row-aligned side tables."""

    tokens: Path
    # A hash of each row's prompt text, which detects prompts that differ only in surrounding whitespace. The tables of
    # an extended run have no prompt hashes, and are compared only by tokens.
    prompt_hashes: Path | None = None
    provenance: Path | None = None


def write_prompt_hashes(path: Path, hashes: Sequence[int]) -> None:
    write_table(path, pa.table({"prompt": pa.array(hashes, pa.int64())}))


def decontaminate_tables(
    candidates: Mapping[str, TokenTablePaths],
    seen: Iterable[TokenTablePaths],
    output_paths: Mapping[str, Path],
    required_tasks: Collection[str] = (),
    provenance_paths: Mapping[str, Path] | None = None,
) -> dict[str, dict[str, int]]:
    """Write each task's `candidates` to `output_paths` without the rows that occur in `seen`, and return the counts.

    A row occurs in `seen` if a row there starts with all the tokens before its last answer, or has the same prompt
    hash. If only its earlier answers occur there, the row is kept, and they are removed from its loss mask. A task
    without candidates gets an empty table. Raise UserError if a task in `required_tasks` loses every row. The
    provenance of the kept rows is written to `provenance_paths`.
    """
    seen = list(seen)
    tables = {task: HELD_OUT_SCHEMA.empty_table() for task in output_paths}
    tables |= {task: open_table(table.tokens).read() for task, table in candidates.items()}
    context_hashes = {task: _compute_context_hashes(table) for task, table in tables.items()}
    all_hashes = [hashes for contexts in context_hashes.values() for hashes in (contexts.last, contexts.earlier)]
    seen_hashes = _find_seen_hashes(seen, np.concatenate([np.empty(0, np.uint64), *all_hashes]))
    seen_prompt_hashes = np.concatenate(
        [np.empty(0, np.int64), *(_read_prompt_hashes(table.prompt_hashes) for table in seen if table.prompt_hashes)]
    )
    counts = {}
    for task, output_path in output_paths.items():
        is_leaked = np.isin(context_hashes[task].last, seen_hashes)
        if task in candidates and (path := candidates[task].prompt_hashes):
            is_leaked |= np.isin(_read_prompt_hashes(path), seen_prompt_hashes)
        if task in required_tasks and len(is_leaked) and is_leaked.all():
            raise UserError(
                f"task {task!r}: all {len(is_leaked):,} of its validation rows also occur in the training data of this "
                "or another task. Set `validation` to a source with different prompts, or remove those rows from the "
                "training data"
            )
        leaked_spans = context_hashes[task].earlier_spans[np.isin(context_hashes[task].earlier, seen_hashes)]
        kept_rows = _unmask_spans(tables[task], leaked_spans).filter(pa.array(~is_leaked, pa.bool_()))
        write_table(output_path, kept_rows)
        if provenance_paths:
            provenance_source = candidates[task].provenance if task in candidates else None
            rows = (
                open_table(provenance_source).read()
                if provenance_source
                else pa.Table.from_pylist([{}] * len(is_leaked), PROVENANCE_SCHEMA)
            )
            write_table(provenance_paths[task], rows.filter(pa.array(~is_leaked, pa.bool_())))
        counts[task] = _count_table_tokens(kept_rows) | {"leaked": int(is_leaked.sum())}
    return counts


def _unmask_spans(table: pa.Table, spans: np.ndarray) -> pa.Table:
    """Return `table` with `loss_mask` set to False in `spans`, whose columns are the row, the start and the end."""
    if not len(spans):
        return table
    masks = [np.array(mask) for mask in table["loss_mask"].to_numpy()]
    for row, start, end in spans:
        masks[row][start:end] = False
    field = table.schema.field("loss_mask")
    return table.set_column(table.schema.get_field_index(field.name), field, pa.array(masks, field.type))


def _count_table_tokens(table: pa.Table) -> dict[str, int]:
    """Return the counts of a held-out `table`. `turns` is included only if a row has several answers."""
    counts, turn_count = SplitCounts(), 0
    for example in (example for batch in table.to_batches() for example in iterate_examples(batch)):
        counts.add_example(example)
        turn_count += len(find_answer_spans(example.loss_mask))
    totals = {key: getattr(counts, key) for key in ("kept", "tokens", "supervised_tokens", "longest")}
    return totals | ({"turns": turn_count} if turn_count > counts.kept else {})


def _read_prompt_hashes(path: Path) -> np.ndarray:
    return np.asarray(open_table(path).read()["prompt"].to_numpy())


def _compute_prefix_hashes(input_ids: pa.ListArray) -> tuple[np.ndarray, np.ndarray]:
    """Return a hash of every prefix of every row as one flat array, and each row's start offset in that array."""
    lengths = input_ids.value_lengths().to_numpy().astype(np.int64)
    starts = np.cumsum(lengths) - lengths
    positions = np.arange(lengths.sum()) - np.repeat(starts, lengths)
    # Mix each (position, token id) pair into 64 bits. A prefix hash is their cumulative sum, modulo 2**64.
    mixed = ((positions << 32) + input_ids.flatten().to_numpy() + 1).astype(np.uint64)
    for _ in range(3):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    sums = np.cumsum(mixed)
    return sums - np.repeat(sums[starts] - mixed[starts], lengths), starts


class _ContextHashes(NamedTuple):
    """The hashes of the tokens before each answer of a held-out table."""

    last: np.ndarray  # of each row's last answer
    earlier: np.ndarray  # of all other answers
    earlier_spans: np.ndarray  # the row, start and end of each entry of `earlier`


def _compute_context_hashes(table: pa.Table) -> _ContextHashes:
    last_hashes, earlier_hashes, earlier_spans = list[np.uint64](), [], []
    for batch in table.to_batches(1024):
        prefix_hashes, starts = _compute_prefix_hashes(batch["input_ids"])
        answer_starts = batch["answer_start"].to_numpy()
        # Plain text has no prompt, so hash the whole row.
        lengths = np.where(answer_starts > 1, answer_starts, batch["input_ids"].value_lengths().to_numpy())
        for index, example in enumerate(iterate_examples(batch)):
            for start, end in find_answer_spans(example.loss_mask)[:-1]:
                earlier_hashes.append(prefix_hashes[starts[index] + start - 1])
                earlier_spans.append((len(last_hashes) + index, start, end))
        last_hashes.extend(prefix_hashes[starts + lengths - 1])
    return _ContextHashes(
        np.array(last_hashes, np.uint64), np.array(earlier_hashes, np.uint64), np.array(earlier_spans)
    )


def _find_seen_hashes(seen: Iterable[TokenTablePaths], hashes: np.ndarray) -> np.ndarray:
    """Return the subset of `hashes` that equal the hash of a prefix of any row in the tables `seen`."""
    shift, seen_hashes = np.uint64(64 - _PREFILTER_BITS), np.empty(0, np.uint64)
    # A bitmap over the top hash bits rejects most prefixes with one lookup.
    prefilter = np.zeros(1 << _PREFILTER_BITS, bool)
    prefilter[hashes >> shift] = True
    for table in seen if len(hashes) else ():
        matches = [seen_hashes]
        for batch in open_table(table.tokens).iter_batches(512, columns=["input_ids"]):
            prefix_hashes, _ = _compute_prefix_hashes(batch["input_ids"])
            matches.append(prefix_hashes[prefilter[prefix_hashes >> shift]])
        seen_hashes = np.intersect1d(np.concatenate(matches), hashes)
    return seen_hashes
