"""Parses a JSON document one record at a time, to enforce MAX_ROW_CHARACTERS before loading the whole file."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from cpift.data.io.text_files import TextFile
from cpift.data.io.values import (
    JSON_DECODER,
    MAX_ROW_CHARACTERS,
    ROW_TOO_DEEP_MESSAGE,
    ROW_TOO_LONG_MESSAGE,
    build_unique_key_dict,
)
from cpift.errors import UserError

_WHITESPACE = re.compile(r"\s*")


def describe_json_syntax_error(error: json.JSONDecodeError, column: int) -> str:
    """Return the error message for invalid JSON, with `column` and an excerpt of the invalid text."""
    excerpt = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return (
        f"not valid JSON: {error.msg.removesuffix(' at')}, at column {column}{f' ({excerpt!r})' if excerpt else ''}. "
        "Correct the syntax. JSON allows no comments, trailing commas or Markdown fences"
    )


def read_json_document(file: TextFile) -> Any:
    """Return the one JSON value in `file`. Raise UserError, with the row, if it is invalid or a record is too long."""
    return _DocumentParser(file).parse_document()


class _DocumentParser:
    """Parses the outer arrays and objects incrementally, and passes each record to the standard JSON decoder."""

    def __init__(self, file: TextFile) -> None:
        self._data_file, self._chunks = file.data_file, file.read_chunks()
        self._buffer, self._index, self._is_exhausted = "", 0, False
        self._line_offset = self._column_offset = 0  # The position of the buffer's start in the file.
        self._row_number = 1

    def parse_document(self) -> Any:
        try:
            # Records are the items of a top-level array, or of a top-level object's values.
            value = self._parse_value(container_depth=2 if self._peek_character() == "{" else 1)
            if self._peek_character():
                raise json.JSONDecodeError("Extra data", self._buffer, self._index)
        except json.JSONDecodeError as error:
            column = error.colno + (self._column_offset if error.lineno == 1 else 0)
            line_number = self._line_offset + error.lineno
            raise UserError(
                f"{self._data_file}, row {line_number}: {describe_json_syntax_error(error, column)}"
            ) from None
        return value

    def _parse_value(self, container_depth: int) -> Any:
        first_character = self._peek_character()
        if container_depth and first_character == "[":
            return [self._parse_value(container_depth - 1) for _ in self._iterate_items("]")]
        if container_depth and first_character == "{":
            pairs = [(self._parse_key(), self._parse_value(container_depth - 1)) for _ in self._iterate_items("}")]
            try:
                return build_unique_key_dict(pairs)
            except UserError as error:
                raise UserError(f"{self._data_file}: {error}") from None
        return self._decode_record()

    def _iterate_items(self, closing_bracket: str) -> Iterator[None]:
        """Yield at the start of each item of the container that opens at the current index."""
        self._index += 1
        for row_number in count(1):
            if self._peek_character() == closing_bracket:
                break
            self._row_number = row_number
            if row_number > 1:
                self._skip_delimiter(",")
            yield
        self._index += 1

    def _parse_key(self) -> str:
        if self._peek_character() != '"':
            raise json.JSONDecodeError("Expecting property name enclosed in double quotes", self._buffer, self._index)
        key: str = self._decode_record()
        self._skip_delimiter(":")
        return key

    def _skip_delimiter(self, delimiter: str) -> None:
        if self._peek_character() != delimiter:
            raise json.JSONDecodeError(f"Expecting {delimiter!r} delimiter", self._buffer, self._index)
        self._index += 1

    def _decode_record(self) -> Any:
        start = self._index
        try:
            value, self._index = JSON_DECODER.raw_decode(self._buffer, start)
        except json.JSONDecodeError as error:
            # The buffer is longer than MAX_ROW_CHARACTERS, so a record that reaches its end exceeds the limit.
            end = len(self._buffer) if error.msg.startswith("Unterminated string") else error.pos
            raise (self._build_error(ROW_TOO_LONG_MESSAGE) if end - start > MAX_ROW_CHARACTERS else error) from None
        except RecursionError:
            raise self._build_error(ROW_TOO_DEEP_MESSAGE) from None
        except (UserError, ValueError) as error:  # A duplicate key, or an integer over Python's digit limit.
            raise self._build_error(str(error)) from None
        if self._index - start > MAX_ROW_CHARACTERS:
            raise self._build_error(ROW_TOO_LONG_MESSAGE)
        return value

    def _peek_character(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        self._fill_buffer()
        whitespace = _WHITESPACE.match(self._buffer, self._index)
        assert whitespace
        if whitespace.end() - self._index > MAX_ROW_CHARACTERS:
            raise self._build_error(ROW_TOO_LONG_MESSAGE)
        self._index = whitespace.end()
        self._fill_buffer()
        return self._buffer[self._index : self._index + 1]

    def _fill_buffer(self) -> None:
        """Keep more than MAX_ROW_CHARACTERS buffered after the current index, unless the file ends sooner."""
        length = len(self._buffer) - self._index
        if self._is_exhausted or length > MAX_ROW_CHARACTERS:
            return
        line_start = self._buffer.rfind("\n", 0, self._index) + 1
        self._line_offset += self._buffer.count("\n", 0, self._index)
        self._column_offset = self._index - line_start + (0 if line_start else self._column_offset)
        chunks = [self._buffer[self._index :]]
        for chunk in self._chunks:
            chunks.append(chunk)
            if (length := length + len(chunk)) > 2 * MAX_ROW_CHARACTERS:
                break
        else:
            self._is_exhausted = True
        self._buffer, self._index = "".join(chunks), 0

    def _build_error(self, message: str) -> UserError:
        return UserError(f"{self._data_file}, row {self._row_number}: {message}")
