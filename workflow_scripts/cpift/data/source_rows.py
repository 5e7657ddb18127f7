"""Reads a source's rows as conversations, and records row counts, checksums and unused columns."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

lazy import datasets  # The import takes about a second.

from cpift.config import DemoSource, HubSource, TaskData
from cpift.data.chat.conversation import Conversation, RecordReader
from cpift.data.demo import generate_demo_records
from cpift.data.io.discovery import DataFile
from cpift.data.io.readers import read_records
from cpift.data.io.sources import SplitSource
from cpift.data.io.values import MAX_ROW_CHARACTERS, ROW_TOO_LONG_MESSAGE, Record, is_null_or_empty
from cpift.data.splits import RowEntry, compute_split_hash
from cpift.errors import UserError, summarize_error

NumberedRecords = Iterable[tuple[int, Record]]


@dataclass
class SourceRows:
    """The answered rows of one source, with statistics about the files that were read."""

    entries: list[RowEntry] = field(default_factory=list)
    unanswered_count: int = 0
    row_counts: dict[str, int] = field(default_factory=dict)  # By file label.
    sha256: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)

    def add_note(self, label: str, message: str) -> None:
        """Record `message` about the file `label` for the data summary, unless it is already recorded."""
        if (line := f"{label}: {message}") not in self.notes:
            self.notes.append(line)

    def add_records(
        self, label: str, file_path: str, records: Iterable[tuple[int, Record]], reader: RecordReader, seed: int
    ) -> None:
        """Parse the numbered `records` of one file. Append those with an answer to `entries`, and count the others."""
        self.row_counts.setdefault(label, 0)
        for row_number, record in reader.infer_file_format(records):
            try:
                conversation = reader.parse_record(record)
                _check_length_and_encoding(conversation)
            except UserError as error:
                raise UserError(f"{file_path}, row {row_number}: {error}") from None
            self.row_counts[label] += 1
            if conversation.supervised:
                self.entries.append(
                    RowEntry(
                        conversation,
                        compute_split_hash(conversation, seed),
                        file_path,
                        row_number,
                        label,
                        _get_record_id(record),
                    )
                )
            else:
                self.unanswered_count += 1


def read_source(task: TaskData, source: SplitSource, seed: int, download_directory: Path | None = None) -> SourceRows:
    """Read and parse every row of `source`.

    For a Hub source, `download_directory` is the output of `download_split`.
    """
    rows, reader, location = SourceRows(), RecordReader(task), source.location
    if isinstance(location, DemoSource):
        name = f"demo {location.demo}"
        rows.add_records(
            name,
            name,
            enumerate(generate_demo_records(location.demo, location.rows, seed, source.split), 1),
            reader,
            seed,
        )
    else:

        def read_file(data_file: DataFile) -> NumberedRecords:
            return read_records(data_file, reader, partial(rows.add_note, data_file.label), task.encoding)

        if isinstance(location, HubSource):
            files = _read_downloaded_files(location, download_directory, read_file)
        else:
            files = ((data_file, read_file(data_file)) for data_file in location)
        for data_file, records in files:
            rows.add_records(data_file.label, str(data_file), records, reader, seed)
            with data_file.open() as file:
                rows.sha256[data_file.label] = hashlib.file_digest(file, "sha256").hexdigest()
    rows.unused_columns = sorted(reader.unused_columns - {"id"})
    return rows


def _get_record_id(record: Record) -> str | None:
    return None if is_null_or_empty(value := record.get("id")) else str(value).encode(errors="replace").decode()


def _read_downloaded_files(
    location: HubSource, directory: Path | None, read_file: Callable[[DataFile], NumberedRecords]
) -> Iterator[tuple[DataFile, NumberedRecords]]:
    """Yield each downloaded file with its records, excluding rows outside a split expression such as `train[:100]`."""
    if directory is None:
        raise ValueError(f"{location.hub} has not been downloaded; call download_split first")

    def list_files(split_directory: Path, split: str | None) -> list[DataFile]:
        files = sorted(file for file in split_directory.iterdir() if not file.name.startswith("."))
        return [DataFile(file, f"{Path(location.hub).name}/{split}/{file.name}") for file in files]

    splits = {
        path.name: [(data_file, record) for data_file in list_files(path, path.name) for record in read_file(data_file)]
        for path in directory.iterdir()
        if path.is_dir()
    }
    if not splits:
        yield from ((data_file, read_file(data_file)) for data_file in list_files(directory, location.split))
        return
    try:
        slices = datasets.ReadInstruction.from_spec(location.split).to_absolute(
            {name: len(split_rows) for name, split_rows in splits.items()}
        )
    except ValueError as error:
        raise UserError(
            f"split {location.split!r} of dataset {location.hub!r} is invalid: {summarize_error(error).rstrip('.')}. "
            "Correct the source's `split`"
        ) from None
    for selection in slices:
        for data_file, pairs in groupby(splits[selection.splitname][selection.from_ : selection.to], itemgetter(0)):
            yield data_file, [record for _, record in pairs]


def _check_length_and_encoding(conversation: Conversation) -> None:
    """Raise UserError if the conversation exceeds MAX_ROW_CHARACTERS or cannot be encoded as UTF-8."""
    turns = (message["content"] + message.get("reasoning_content", "") for message in conversation.messages)
    text = conversation.text or "".join(turns)
    if len(text) > MAX_ROW_CHARACTERS:
        raise UserError(ROW_TOO_LONG_MESSAGE)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"the text contains the unpaired surrogate U+{ord(error.object[error.start]):04X}, which cannot be encoded "
            "as UTF-8. Remove that character"
        ) from None
