"""Reads records from CSV, TSV and spreadsheet files. Cells stay strings, so `007` and `NA` are preserved."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any

import python_calamine as calamine

from cpift.data.chat.conversation import RecordReader
from cpift.data.chat.messages import is_message_list
from cpift.data.io.csv_parser import has_uniform_tabs, is_unquoted_tsv, read_csv_rows
from cpift.data.io.discovery import DataFile
from cpift.data.io.text_files import TextFile
from cpift.data.io.values import MAX_ROW_CHARACTERS, convert_to_text, normalize_key, parse_structured_value
from cpift.errors import UserError

Cells = list[str]
NumberedRows = Iterator[tuple[int, Any]]
NoteCallback = Callable[[str], None]

_HEADER_SEARCH_ROW_COUNT = 20
_DELIMITERS = ",;\t|"


def _count_filled_cells(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header_index(leading_rows: Sequence[Cells], reader: RecordReader) -> int | None:
    """Return the index of the first row that has the task's columns and is not inside another table, or None."""
    for index, cells in enumerate(leading_rows):
        if not (match_count := reader.count_matching_columns([normalize_key(cell) for cell in cells])):
            continue
        filled_count, rows_below = _count_filled_cells(cells), leading_rows[index + 1 :]
        adjacent_rows_above = takewhile(_count_filled_cells, reversed(leading_rows[:index]))
        # A data cell can equal one column name by chance, but rarely two. So with two or more matching columns, allow
        # one wide title row directly above the header.
        if sum(_count_filled_cells(row) >= filled_count for row in adjacent_rows_above) > (match_count > 1):
            continue
        is_title = filled_count == 1 and any(
            reader.count_matching_columns([normalize_key(cell) for cell in row]) > 1 for row in rows_below
        )
        if not is_title:
            return index
    return None


def _build_records(
    rows: Iterable[Cells], header: Cells, first_row_number: int, data_file: DataFile, add_note: NoteCallback
) -> NumberedRows:
    """Yield (row number, record) for each of `rows`, keyed by `header`. Skip blank rows and repeated headers."""
    columns = [normalize_key(cell) for cell in header]
    if duplicates := [name for name in columns if name and columns.count(name) > 1]:
        raise UserError(f"{data_file}, row {first_row_number - 1}: two columns are named {duplicates[0]!r}. Rename one")
    names = [name or f"(column {position})" for position, name in enumerate(columns, 1)]
    for row_number, cells in enumerate(rows, first_row_number):
        if _count_filled_cells(cells[len(columns) :]):
            raise UserError(
                f"{data_file}, row {row_number}: the row has {len(cells)} cells, but the header has {len(columns)} "
                "columns. Put quotation marks around cells that contain the delimiter"
            )
        cells = [*cells, *[""] * (len(columns) - len(cells))]
        if all(normalize_key(cell.lstrip("\ufeff")) == name for cell, name in zip(cells, columns, strict=False)):
            add_note("skipped rows that repeat the header")
        elif _count_filled_cells(cells):
            yield row_number, {name: _parse_cell(cell) for name, cell in zip(names, cells, strict=False)}


def _parse_cell(cell: str) -> Any:
    """Return `cell` parsed as a list of chat messages if it contains one, else return it unchanged."""
    if cell.startswith(("[{", "[\n", "[ ")) and "role" in cell:
        with suppress(UserError):
            if is_message_list(turns := parse_structured_value(cell, "")):
                return turns
    return cell


def _report_skipped_title_rows(title_rows: Iterable[Cells], add_note: NoteCallback) -> None:
    if row_count := sum(map(bool, map(_count_filled_cells, title_rows))):
        add_note(f"skipped {row_count} row(s) above the header")


def _infer_dialect(line: str, delimiter: str) -> dict[str, Any]:
    return {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}


def split_csv_line(line: str, delimiter: str) -> Cells:
    return next(csv.reader([line], **_infer_dialect(line, delimiter)), [])


def read_delimited(file: TextFile, reader: RecordReader, add_note: NoteCallback) -> NumberedRows:
    """Read numbered records from a CSV or TSV file, detecting its delimiter, header row and quoting."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    data_file, lines = file.data_file, list(islice(file, _HEADER_SEARCH_ROW_COUNT))
    if not lines:
        raise UserError(f"{data_file} is empty. Add rows to it, or remove it from the task's source")
    rows_by_delimiter = {candidate: [split_csv_line(line, candidate) for line in lines] for candidate in _DELIMITERS}
    header_indices = {
        candidate: index
        for candidate, leading_rows in rows_by_delimiter.items()
        if (index := _find_header_index(leading_rows, reader)) is not None
    }
    # The most likely delimiter is the one that splits the first multi-cell line into the most cells.
    likely_delimiter = max(
        rows_by_delimiter,
        key=lambda candidate: len(next((row for row in rows_by_delimiter[candidate] if len(row) > 1), [])),
    )
    if not header_indices or (
        likely_delimiter not in header_indices
        and len(rows_by_delimiter[likely_delimiter][0]) > 1
        and min(header_indices.values()) > 2
    ):
        first_row = next(
            (row for row in rows_by_delimiter[likely_delimiter] if len(row) > 1),
            next(iter(rows_by_delimiter[likely_delimiter]), []),
        )
        raise UserError(f"{data_file}: {reader.describe_column_mismatch([normalize_key(cell) for cell in first_row])}")
    delimiter = max(
        header_indices,
        key=lambda candidate: (
            len(rows_by_delimiter[candidate][header_indices[candidate]]),
            -header_indices[candidate],
        ),
    )
    header_index, leading_rows = header_indices[delimiter], rows_by_delimiter[delimiter]
    _report_skipped_title_rows(leading_rows[:header_index], add_note)
    header, dialect = leading_rows[header_index], _infer_dialect(lines[header_index], delimiter)

    def read_body() -> Iterator[str]:
        return islice(file, header_index + 1, None)

    if lines[header_index].count('"') >= 2 * len(header):
        dialect["quoting"] = csv.QUOTE_ALL
    if delimiter == "\t" and is_unquoted_tsv(
        read_body(), len(header), has_uniform_tabs(read_body(), len(header)), data_file
    ):
        add_note("read a row from each line, with quotation marks as text")
        dialect["quoting"] = csv.QUOTE_NONE
    return _build_records(
        read_csv_rows(read_body(), dialect, len(header), header_index + 2, data_file),
        header,
        header_index + 2,
        data_file,
        add_note,
    )


def read_sheet(data_file: DataFile, reader: RecordReader, add_note: NoteCallback) -> NumberedRows:
    """Read numbered records from one worksheet.

    Skip it if it lacks the task's columns and the workbook has other sheets.
    """
    # calamine cannot report merged cells in .ods files.
    supports_merges = not (data_file.member or data_file.path.name).lower().endswith(".ods")
    workbook = calamine.load_workbook(io.BytesIO(data_file.read_bytes()))
    sheet = workbook.get_sheet_by_name(str(data_file.sheet), load_merged_cells=supports_merges)
    rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    first_index = next((index for index, row in enumerate(rows) if _count_filled_cells(row)), len(rows))
    if (
        header_offset := _find_header_index(rows[first_index : first_index + _HEADER_SEARCH_ROW_COUNT], reader)
    ) is None:
        widest_row = max(
            rows[first_index : first_index + _HEADER_SEARCH_ROW_COUNT], key=_count_filled_cells, default=[]
        )
        mismatch = reader.describe_column_mismatch([normalize_key(cell) for cell in widest_row if cell])
        if not data_file.label.endswith(f"/{data_file.sheet}"):  # The workbook has only this sheet.
            raise UserError(f"{data_file}: {mismatch}")
        add_note(f"skipped: {mismatch}" if widest_row else "skipped: it is empty")
        return iter(())
    header_index = first_index + header_offset
    for (top, left), (bottom, _) in (supports_merges and sheet.merged_cell_ranges) or ():
        # Copy a vertically merged cell into each row that it spans.
        for row in rows[top + 1 : bottom + 1] if top > header_index else ():
            row[left : left + 1] = rows[top][left : left + 1]
    _report_skipped_title_rows(rows[:header_index], add_note)
    return _build_records(rows[header_index + 1 :], rows[header_index], header_index + 2, data_file, add_note)


def _format_cell(value: Any) -> str:
    if isinstance(value, float):  # Spreadsheets store integers as floats, and display 15 significant digits.
        return str(int(value)) if value.is_integer() else f"{value:.15g}"
    return convert_to_text(value, "a cell").replace("\r\n", "\n")
