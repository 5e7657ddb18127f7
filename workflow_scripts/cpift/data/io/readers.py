"""Reads numbered records from a data file in any supported format."""

import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError

from cpift.data.chat.conversation import RecordReader
from cpift.data.io.arrow import read_arrow, read_parquet
from cpift.data.io.discovery import DataFile
from cpift.data.io.json_documents import describe_json_syntax_error, read_json_document
from cpift.data.io.tabular import NoteCallback, NumberedRows, read_delimited, read_sheet, split_csv_line
from cpift.data.io.text_files import TextFile
from cpift.data.io.values import (
    MAX_ROW_CHARACTERS,
    ROW_TOO_DEEP_MESSAGE,
    Record,
    decode_json,
    normalize_key,
    normalize_keys,
)
from cpift.errors import UserError, summarize_error

_READ_ERRORS = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def _parse_json_line(text: str, data_file: DataFile, line_number: int) -> Any:
    try:
        return decode_json(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{data_file}, row {line_number}: {describe_json_syntax_error(error, error.colno)}") from None
    except RecursionError:
        raise UserError(f"{data_file}, row {line_number}: {ROW_TOO_DEEP_MESSAGE}") from None
    except (UserError, ValueError) as error:  # A duplicate key, or an integer over Python's digit limit.
        raise UserError(f"{data_file}, row {line_number}: {error}") from None


def _iterate_nonblank_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield the line number and stripped text of each non-blank line."""
    # Concatenated files can have a byte-order mark at the start of any line.
    return ((line_number, text) for line_number, line in enumerate(lines, 1) if (text := line.lstrip("\ufeff").strip()))


def _is_json_lines(file: TextFile) -> bool:
    """Return whether `file` is JSON Lines: it is empty, or its first two lines each start an object.

    The file is read in chunks, because a JSON document may be a single very long line.
    """
    lines: list[str] = []
    character_count = 0
    for chunk in file.read_chunks():
        if (character_count := character_count + len(chunk)) > 2 * MAX_ROW_CHARACTERS:
            return False
        lines += [text for _, text in _iterate_nonblank_lines([chunk])]
        if len(lines) == 2 or (len(chunk) > MAX_ROW_CHARACTERS and lines):
            return len(lines) == 2 and all(line.startswith("{") for line in lines) and not lines[0].endswith("[")
    return not lines


def _read_json(file: TextFile, reader: RecordReader, add_note: NoteCallback) -> NumberedRows:
    """Read JSON Lines or a JSON document.

    The layout is detected by content, as `datasets` writes JSON Lines to .json files.
    """
    if _is_json_lines(file):
        return (
            (row_number, _parse_json_line(text, file.data_file, row_number))
            for row_number, text in _iterate_nonblank_lines(file)
        )
    document = read_json_document(file)
    records = _extract_records(document, file.data_file, reader, add_note) if isinstance(document, dict) else document
    return enumerate(records if isinstance(records, list) else [records], 1)


def _read_pandas_split_layout(
    columns: list[str], rows: list[list[Any]], data_file: DataFile
) -> Iterator[dict[str, Any]]:
    """Yield the records of a table that pandas wrote with `orient="split"`."""
    if len(set(map(str, columns))) < len(columns):
        raise UserError(f"{data_file}: 'columns' contains a duplicate name. Rename one")
    for row_number, row in enumerate(rows, 1):
        if len(row) > len(columns):
            raise UserError(
                f"{data_file}, row {row_number}: {len(row)} values for {len(columns)} columns. "
                "Add the missing column names"
            )
        yield dict(zip(map(str, columns), row, strict=False))


def _extract_records(
    document: dict[str, Any], data_file: DataFile, reader: RecordReader, add_note: NoteCallback
) -> list[Any]:
    """Return the records in a top-level JSON object: a pandas table, a list under one key, or the object itself."""
    values = list(document.values())
    are_all_objects = bool(values) and all(isinstance(value, dict) for value in values)
    if reader.count_matching_columns([normalize_key(name) for name in document]):
        # The layout is {column: {row: value}}.
        if are_all_objects and all(value.keys() == values[0].keys() for value in values):
            return [{name: column[row] for name, column in document.items()} for row in values[0]]
        if all(isinstance(value, list) and len(value) == len(values[0]) for value in values) and not any(
            isinstance(item, dict) for item in values[0]
        ):
            return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
        return [document]
    # The layout is {row: {column: value}}.
    if are_all_objects and reader.count_matching_columns([normalize_key(name) for name in values[0]]):
        return values
    if document.keys() - {"index"} == {"columns", "data"} and all(isinstance(row, list) for row in document["data"]):
        return list(_read_pandas_split_layout(document["columns"], document["data"], data_file))
    list_keys = [
        key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(list_keys) != 1:
        return [document]
    if ignored_keys := [key for key in document if key not in list_keys]:
        add_note(f"read the records under {list_keys[0]!r}, and not {', '.join(ignored_keys)[:200]}")
    return list(document[list_keys[0]])


def _read_txt_file(file: TextFile, reader: RecordReader, add_note: NoteCallback) -> NumberedRows:
    """Read a .txt file as JSON Lines or a delimited table if it looks like one, else as one `text` record per line."""
    _, first_text = next(_iterate_nonblank_lines(file), (0, ""))
    if first_text.startswith('{"') and first_text.endswith("}"):
        return _read_json(file, reader, add_note)
    candidate_headers = (
        [normalize_key(cell) for cell in split_csv_line(first_text[:1000], delimiter)] for delimiter in "\t,;"
    )
    if any(len(columns) > 1 and reader.count_matching_columns(columns) for columns in candidate_headers):
        return read_delimited(file, reader, add_note)
    return ((row_number, {"text": line.removesuffix("\n")}) for row_number, line in enumerate(file, 1) if line.strip())


_TEXT_READERS: dict[str | None, Callable[[TextFile, RecordReader, NoteCallback], NumberedRows]] = {
    "json": _read_json,
    "delimited": read_delimited,
    "text": _read_txt_file,
}
_BINARY_READERS: dict[str | None, Callable[[DataFile, RecordReader, NoteCallback], NumberedRows]] = {
    "sheet": read_sheet,
    "parquet": lambda data_file, *_: enumerate(read_parquet(data_file), 1),
    "arrow": lambda data_file, *_: enumerate(read_arrow(data_file), 1),
}


def read_records(
    data_file: DataFile, reader: RecordReader, add_note: NoteCallback, encoding: str | None = None
) -> Iterator[tuple[int, Record]]:
    """Yield each record of `data_file` with its row number.

    Skipped content and format decisions are passed to `add_note`.
    """
    try:
        if data_file.format in _TEXT_READERS:
            records = _TEXT_READERS[data_file.format](TextFile(data_file, encoding), reader, add_note)
        else:
            records = _BINARY_READERS[data_file.format](data_file, reader, add_note)
        for row_number, record in records:
            if not isinstance(record, dict):
                raise UserError(
                    f"{data_file}, row {row_number}: a record must be a JSON object with named fields, such as "
                    "`prompt` and `completion`. Correct or remove the row"
                )
            if not record:
                add_note("skipped empty records")
                continue
            try:
                normalized = normalize_keys(record)
            except UserError as error:
                raise UserError(f"{data_file}, row {row_number}: {error}") from None
            yield row_number, normalized
    except (*_READ_ERRORS, json.JSONDecodeError, pa.ArrowException, CalamineError) as error:
        raise UserError(
            f"{data_file} cannot be read: {summarize_error(error).rstrip('.')}. Check that the file is complete and "
            "that its suffix matches its format"
        ) from None
