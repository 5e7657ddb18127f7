"""Splits CSV and TSV lines into rows, and rejects stray quotation marks that would merge several rows into one cell."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from cpift.data.io.discovery import DataFile
from cpift.data.io.values import MAX_ROW_CHARACTERS, ROW_TOO_LONG_MESSAGE
from cpift.errors import UserError

_QUOTE_IN_BARE_CELL = re.compile(r'(^|\t)[^"\t ][^\t]*"')
_QUOTING_REMEDY = 'Enclose a cell that contains a quotation mark in quotation marks, and double the inner one ("")'
# A cell with at least this many lines that each parse as a row is always rejected.
_MAX_AMBIGUOUS_LINES = 10
# The fraction of a cell's lines that must parse as rows. Below 1, because edited files have incomplete rows.
_MIN_ROW_LIKE_FRACTION = 0.75


class ParsedRow(NamedTuple):
    cells: list[str]
    lines: list[str]  # More than one line if a quoted cell contains line breaks.


def _parse_rows(lines: Iterable[str], dialect: dict[str, Any]) -> Iterator[ParsedRow]:
    """Yield each row with its lines. Raise csv.Error at invalid quoting, or at a row over MAX_ROW_CHARACTERS."""
    row_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        character_count = 0
        for line in lines:
            character_count = len(line) + (character_count if row_lines else 0)
            if character_count > MAX_ROW_CHARACTERS:
                raise csv.Error(ROW_TOO_LONG_MESSAGE)
            row_lines.append(line)
            yield line

    for cells in csv.reader(record_lines(), strict=True, **dialect):
        yield ParsedRow(cells, row_lines)
        row_lines = []


def read_csv_rows(
    lines: Iterable[str], dialect: dict[str, Any], column_count: int, row_number: int, data_file: DataFile
) -> Iterator[list[str]]:
    """Yield the cells of each row, numbering rows from `row_number`. Raise UserError at a stray quotation mark.

    Two stray marks are valid CSV: they enclose one multi-line cell. Such a cell is ambiguous if its lines also parse as
    rows. It is accepted only if it is short and the file has unambiguous multi-line cells too.
    """
    first_error: UserError | None = None
    ambiguous_line_count = unambiguous_line_count = ambiguous_row_count = row_count = 0
    try:
        for row in _parse_rows(lines, dialect):
            if len(row.lines) > 1 and _has_row_like_lines(row, dialect, column_count):
                error = UserError(
                    f"{data_file}, row {row_number}: a quotation mark in {row.lines[0].strip()[:60]!r} opens a cell of "
                    f"{len(row.lines):,} lines that also parse as separate rows. {_QUOTING_REMEDY}. "
                    "If the cell is correct, quote every cell, or save the file as .xlsx or JSON Lines"
                )
                if column_count > 1 and (len(row.lines) >= _MAX_AMBIGUOUS_LINES or len(row.cells) != column_count):
                    raise error
                first_error = first_error or error
                ambiguous_line_count += len(row.lines) - 1
                ambiguous_row_count += 1
            else:
                unambiguous_line_count += len(row.lines) - 1
            yield row.cells
            row_number += 1
            row_count += 1
    except csv.Error as error:
        raise UserError(
            f"{data_file}, row {row_number}: {error}. Check its quotation marks. {_QUOTING_REMEDY}"
        ) from None
    # With one column every line parses as a row, so accept multi-line cells if they are frequent.
    is_frequent = column_count == 1 and ambiguous_row_count > max(2, row_count // 10)
    if first_error and ambiguous_line_count > unambiguous_line_count and not is_frequent:
        raise first_error


def _has_row_like_lines(row: ParsedRow, dialect: dict[str, Any], column_count: int) -> bool:
    """Return whether the lines of `row` have `column_count` cells each if unpaired quotation marks are literal."""
    if dialect.get("quoting") == csv.QUOTE_ALL or any('"' in cell for cell in row.cells if "\n" in cell):
        return False  # Full quoting or escaped quotation marks show that a CSV writer produced these cells.
    delimiter = dialect["delimiter"]
    boundary = re.escape(delimiter)
    closed_cell = re.compile(rf'(?:^|(?<={boundary})) *"(?:[^"]|"")*+"(?={boundary}|$)')

    def is_row_like(line: str) -> bool:
        cells = closed_cell.sub("x", line).rstrip("\n").split(delimiter)
        # A space after every delimiter indicates prose, unless the header also has such spaces.
        is_prose = not dialect["skipinitialspace"] and all(cell.startswith(" ") for cell in cells[1:] or [""])
        filled_count = sum(bool(cell.strip()) for cell in cells)
        return len(cells) == column_count and filled_count >= min(2, column_count) and not is_prose

    row_like = [is_row_like(line) for line in row.lines if line.strip()]
    return sum(row_like) >= _MIN_ROW_LIKE_FRACTION * len(row_like)


def has_uniform_tabs(lines: Iterable[str], column_count: int) -> bool:
    """Return whether every non-blank line has exactly `column_count - 1` tabs."""
    return column_count > 1 and all(line.count("\t") == column_count - 1 for line in lines if line.strip())


def is_unquoted_tsv(lines: Iterable[str], column_count: int, is_uniform: bool, data_file: DataFile) -> bool:
    """Return whether quotation marks are literal text, as in TSV written by scripts, rather than CSV-style quoting.

    `is_uniform` is the result of `has_uniform_tabs` for all of `lines`.
    """
    has_multi_line_cells = has_bare_quotes = has_doubled_quotes = False
    try:
        for row in _parse_rows(lines, {"delimiter": "\t"}):
            if len(row.lines) == 1:
                if '"' in (line := row.lines[0]):
                    has_bare_quotes = has_bare_quotes or bool(_QUOTE_IN_BARE_CELL.search(line))
                    has_doubled_quotes = has_doubled_quotes or '""' in line
                continue
            has_multi_line_cells = True
            is_indented_text = all(line.startswith("\t") for line in row.lines[1:] if line.strip())
            if has_uniform_tabs(row.lines, column_count) and not is_indented_text:
                if is_uniform:
                    return True
                raise UserError(
                    f"{data_file}: a quotation mark in {row.lines[0][:60]!r} may be text, or may open a cell of "
                    "several lines. Give every line the same number of tabs, or save the file as CSV"
                )
    except csv.Error:
        return is_uniform
    return is_uniform and has_bare_quotes and not (has_multi_line_cells or has_doubled_quotes)
