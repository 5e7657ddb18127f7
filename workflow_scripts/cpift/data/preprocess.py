"""Splits and tokenizes one source's rows, and writes their token tables and statistics."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cpift.config import TaskData
from cpift.data.answer_statistics import ReferenceAnswer, is_exact_match_suitable
from cpift.data.chat.control_tokens import ESCAPE_MARK
from cpift.data.chat.tokenization import ChatFormat, RenderedExample
from cpift.data.dataset import PROVENANCE_SCHEMA, TOKEN_SCHEMA, Example, get_split_schema
from cpift.data.decontamination import TokenTablePaths, write_prompt_hashes
from cpift.data.io.sources import SplitSource
from cpift.data.io.values import ROW_TOO_DEEP_MESSAGE
from cpift.data.lengths import LengthPolicy, RowLength, check_row_lengths, get_required_length
from cpift.data.provenance import build_provenance_row
from cpift.data.source_rows import SourceRows, read_source
from cpift.data.splits import RowEntry, select_eval_half, split_entries, subsample_entries
from cpift.data.statistics import SplitCounts
from cpift.errors import UserError
from cpift.utils.parallel import map_in_processes
from cpift.utils.parquet import Row, add_format_version, write_table
from cpift.utils.seeding import derive_seed

_CHUNK_ROW_COUNT, _BATCH_CHARACTERS = 512, 500_000
_SAMPLE_CHARACTERS = 700
_DEFAULT_LENGTH_POLICY = LengthPolicy()


class _PendingExample(NamedTuple):
    """A rendered example that has not been tokenized yet."""

    rendered: RenderedExample
    prompt_hash: int
    entry: RowEntry
    answer_turns: list[int]  # The message indices of the example's answers.


_PendingBatch = list[_PendingExample]


def tokenize_source(
    task: TaskData,
    source: SplitSource,
    chat: ChatFormat,
    max_length: int,
    seed: int,
    tables: Mapping[str, TokenTablePaths],
    download_directory: Path | None = None,
    processes: int = 1,
    length_policy: LengthPolicy = _DEFAULT_LENGTH_POLICY,
) -> dict[str, Any]:
    """Write a token table for each of `source.output_splits`, and return the source's report for `summarize_task`.

    The held-out tables may still contain training prompts, which `decontaminate_tables` removes later.
    """
    gc.disable()  # Garbage collection passes over millions of live records are slow and free nothing.
    try:
        rows = read_source(task, source, seed, download_directory)
        counts = {split: SplitCounts() for split in source.output_splits}
        writer = _TableWriter(chat, max_length, task.system, processes)
        lengths: dict[str, list[RowLength]] = {}
        for split, entries in _assign_rows_to_splits(task, source, rows, seed, counts[source.split]).items():
            lengths[split] = writer.write_split(split, entries, tables[split], counts[split])
            if entries and not counts[split].kept:
                raise UserError(
                    f"every {split} prompt of {entries[0].file_path} is longer than "
                    f"{length_policy.describe_limit(max_length)}. {length_policy.remedy}"
                )
        all_lengths = [length for split_lengths in lengths.values() for length in split_lengths]
        check_row_lengths(all_lengths, max_length, length_policy, ", ".join(rows.row_counts)[:200])
        if escaped := sorted(writer.escaped_rows):
            rows.add_note(
                escaped[0][0],
                f"{len(escaped):,} row(s), such as row {escaped[0][1]}, contain a special token's text, which is "
                "trained as plain text. Give chats as `messages`, not formatted by a chat template",
            )
    except UserError as error:
        raise UserError(f"task {task.name!r}: {error}") from None
    finally:
        gc.enable()
    return {
        "splits": {split: asdict(split_counts) for split, split_counts in counts.items()},
        "longest_answer": max((reference.token_count for reference in writer.references), default=0),
        # The minimum valid `max_length` for a training phase, capped at the limit that was validated above.
        "required_length": min(max_length, get_required_length([row.minimum for row in lengths.get("train", [])])),
        "short_answers": is_exact_match_suitable(writer.references),
        **_describe_tool_calls(writer.references, chat),
        "sample": writer.sample,
        "files": rows.row_counts,
        "sha256": rows.sha256,
        "notes": rows.notes,
        "unused_columns": rows.unused_columns,
    }


def _describe_tool_calls(references: Sequence[ReferenceAnswer], chat: ChatFormat) -> dict[str, Any]:
    """Return the fraction of `references` that are tool calls and whether calls can be parsed, if there are any."""
    if not (call_count := sum(reference.is_tool_call for reference in references)):
        return {}
    return {"tool_call_fraction": call_count / len(references), "parses_tool_calls": chat.tool_call_parser.is_available}


def _assign_rows_to_splits(
    task: TaskData, source: SplitSource, rows: SourceRows, seed: int, counts: SplitCounts
) -> dict[str, list[RowEntry]]:
    """Return the entries of each output split. Record unanswered rows and rows over `max_examples` in `counts`."""
    # Public test sets often withhold their answers. Such a task has no test score, but can still be trained.
    has_withheld_answers = rows.unanswered_count and source.split == "test" and not task.evaluation_only
    if not rows.entries and not has_withheld_answers:
        notes = "".join(f". {note}" for note in rows.notes)
        raise UserError(
            f"no row of {', '.join(rows.row_counts)[:200]} has both a prompt and an answer{notes}. Check that the "
            "files are not empty and that the prompt and answer columns have values"
        )
    # A shared source's unanswered rows are counted once, under validation.
    if not (source.is_shared_by_eval_splits and source.split == "test"):
        counts.rows = counts.unanswered = rows.unanswered_count
    if source.is_shared_by_eval_splits:
        rows.add_note(source.split, "takes half of the source that validation and test share")
        return {source.split: select_eval_half(source.split, rows.entries, seed)}
    if source.split != "train":
        return {source.split: rows.entries}
    splits = split_entries(
        rows.entries, source.derived_splits, task.holdout, "holdout" not in task.model_fields_set, seed
    )
    capped = subsample_entries(splits["train"], task.max_examples)
    counts.over_cap = len(splits["train"]) - len(capped)
    return splits | {"train": capped}


@dataclass
class _TokenizedChunk:
    """The token tables and statistics of up to _CHUNK_ROW_COUNT consecutive rows."""

    tables: list[pa.Table] = field(default_factory=list)
    counts: SplitCounts = field(default_factory=SplitCounts)
    prompt_hashes: list[int] = field(default_factory=list)
    provenance_rows: list[Row] = field(default_factory=list)
    references: list[ReferenceAnswer] = field(default_factory=list)
    row_lengths: list[RowLength] = field(default_factory=list)
    escaped_rows: set[tuple[str, int]] = field(default_factory=set)  # (file label, row number)
    sample: str = ""


@dataclass
class _TableWriter:
    """Tokenizes entries in parallel chunks and writes them to Parquet."""

    chat: ChatFormat
    max_length: int
    system: str | None
    processes: int
    references: list[ReferenceAnswer] = field(default_factory=list)
    escaped_rows: set[tuple[str, int]] = field(default_factory=set)
    sample: str = ""

    def write_split(
        self, split: str, entries: Sequence[RowEntry], table: TokenTablePaths, counts: SplitCounts
    ) -> list[RowLength]:
        """Write the tables of `entries`, add them to `counts`, and return each entry's length."""

        def tokenize_chunk_at(start: int) -> _TokenizedChunk:
            return self._tokenize_chunk(split, entries[start : start + _CHUNK_ROW_COUNT])

        prompt_hashes, provenance_rows, row_lengths = list[int](), list[Row](), list[RowLength]()
        counts.rows += len(entries)
        with pq.ParquetWriter(table.tokens, add_format_version(get_split_schema(split))) as writer:
            # Jinja rendering holds the GIL, so use processes rather than threads.
            for chunk in map_in_processes(tokenize_chunk_at, range(0, len(entries), _CHUNK_ROW_COUNT), self.processes):
                for tokens in chunk.tables:
                    writer.write_table(tokens)
                counts.merge_counts(chunk.counts)
                prompt_hashes += chunk.prompt_hashes
                provenance_rows += chunk.provenance_rows
                row_lengths += chunk.row_lengths
                self.references += chunk.references
                self.escaped_rows |= chunk.escaped_rows
                self.sample = self.sample or chunk.sample
        if table.prompt_hashes:
            write_prompt_hashes(table.prompt_hashes, prompt_hashes)
        if table.provenance:
            write_table(table.provenance, provenance_rows, PROVENANCE_SCHEMA)
        return row_lengths

    def _tokenize_chunk(self, split: str, entries: Sequence[RowEntry]) -> _TokenizedChunk:
        schema, chunk = add_format_version(get_split_schema(split)), _TokenizedChunk()
        for batch in self._render_batches(entries):
            if kept := list(self._encode_and_truncate(batch, chunk)):
                examples, held_out_rows, pending_examples = zip(*kept, strict=True)
                columns = {name: [row[name] for row in held_out_rows] for name in schema.names[2:]}
                chunk.tables.append(pa.table(_build_token_columns(examples) | columns, schema))
                chunk.prompt_hashes += [pending.prompt_hash for pending in pending_examples]
                chunk.provenance_rows += [
                    build_provenance_row(pending.entry, pending.answer_turns, split != "train")
                    for pending in pending_examples
                ]
                chunk.sample = chunk.sample or self._format_example_preview(
                    min(examples[:20], key=lambda example: len(example.input_ids))
                )
        return chunk

    def _render_batches(self, entries: Sequence[RowEntry]) -> Iterator[_PendingBatch]:
        """Apply the chat template to `entries`, and yield batches of about _BATCH_CHARACTERS characters."""
        batch: _PendingBatch = []
        character_count = 0
        for entry in entries:
            try:
                # Hash before adding the task's system prompt, so that it does not affect leak detection. Splits were
                # assigned without it too.
                prompt_hash = derive_seed(entry.conversation.last_prompt, entry.conversation.tools)
                if self.system:
                    entry = entry._replace(conversation=entry.conversation.with_system_prompt(self.system))
                rendered = self.chat.render_conversation(entry.conversation)
            except UserError as error:
                raise UserError(f"{entry.file_path}, row {entry.row_number}: {error}") from None
            except RecursionError:
                raise UserError(f"{entry.file_path}, row {entry.row_number}: {ROW_TOO_DEEP_MESSAGE}") from None
            turns = iter(entry.conversation.supervised)
            batch += [
                _PendingExample(example, prompt_hash, entry, list(islice(turns, len(example.answers))))
                for example in rendered
            ]
            character_count += len(rendered[-1].text) * len(rendered)
            if character_count > _BATCH_CHARACTERS:
                yield batch
                batch, character_count = [], 0
        yield batch

    def _encode_and_truncate(
        self, batch: _PendingBatch, chunk: _TokenizedChunk
    ) -> Iterator[tuple[Example, Row, _PendingExample]]:
        """Tokenize and truncate `batch`, and update the statistics in `chunk`.

        Yield each kept example with its held-out columns and its pending example.
        """
        counts, encoded = chunk.counts, self.chat.encode_examples([pending.rendered for pending in batch])
        chunk.row_lengths += _measure_row_lengths(batch, encoded)
        for pending, (full_example, answer_starts) in zip(batch, encoded, strict=True):
            if ESCAPE_MARK in pending.rendered.text:
                chunk.escaped_rows.add((pending.entry.file_label, pending.entry.row_number))
            is_complete = len(full_example.input_ids) <= self.max_length and full_example.loss_mask[-1]
            example = full_example if is_complete else full_example.truncate(self.max_length)
            if not len(example.input_ids):
                counts.too_long += 1
                continue
            counts.add_example(example)
            counts.truncated += len(full_example.input_ids) > self.max_length
            kept_turns = pending.answer_turns[: sum(start < len(example.input_ids) for start in answer_starts)]
            spans = pairwise([*answer_starts, len(full_example.input_ids)])
            for turn, answer, (start, end) in zip(kept_turns, pending.rendered.answers, spans, strict=False):
                token_count = int(np.count_nonzero(full_example.loss_mask[start:end]))
                is_call = pending.entry.conversation.has_tool_calls(turn)
                chunk.references.append(ReferenceAnswer(answer.prompt, answer.reference, token_count, is_call))
            held_out_columns = {"prompt": answer.prompt, "reference": answer.reference, "answer_start": start}
            yield example, held_out_columns, pending._replace(answer_turns=kept_turns)

    def _format_example_preview(self, example: Example) -> str:
        """Decode `example` with its supervised tokens in ⟦brackets⟧, shortened to about _SAMPLE_CHARACTERS."""
        spans = groupby(zip(example.loss_mask, example.input_ids.tolist(), strict=True), key=lambda token: token[0])
        texts = (
            (supervised, self.chat.tokenizer.decode([token_id for _, token_id in span])) for supervised, span in spans
        )
        text = "".join(f"⟦{text}⟧" if supervised else text for supervised, text in texts)
        half = _SAMPLE_CHARACTERS // 2
        return text if len(text) <= _SAMPLE_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def _measure_row_lengths(batch: _PendingBatch, encoded: Sequence[tuple[Example, list[int]]]) -> Iterator[RowLength]:
    """Yield the length of each row in `batch`. A chat may have several consecutive examples."""
    for _, pairs in groupby(zip(batch, encoded, strict=True), key=lambda pair: id(pair[0].entry)):
        examples = [example for _, example in pairs]
        yield RowLength(
            min(answer_starts[0] for _, answer_starts in examples) + 1,
            max(len(full_example.input_ids) for full_example, _ in examples),
        )


def _build_token_columns(examples: Sequence[Example]) -> dict[str, Any]:
    offsets = np.cumsum([0, *(len(example.input_ids) for example in examples)], dtype=np.int32)
    columns = zip(
        TOKEN_SCHEMA.names,
        ([example.input_ids for example in examples], [example.loss_mask for example in examples]),
        strict=True,
    )
    return {name: pa.ListArray.from_arrays(offsets, np.concatenate(arrays)) for name, arrays in columns}
