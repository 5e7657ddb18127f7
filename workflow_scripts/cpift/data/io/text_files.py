"""Streams a data file as text with bounded memory. Compression is detected, and the encoding is never guessed."""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import cast

from xopen import xopen

from cpift.data.io.discovery import DataFile
from cpift.data.io.values import MAX_ROW_CHARACTERS, ROW_TOO_LONG_MESSAGE
from cpift.errors import UserError, summarize_error

# The UTF-32-LE byte-order mark starts with the UTF-16-LE one, so UTF-32 must come first.
_BOM_ENCODINGS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Substituted for invalid bytes, so that the error can report their line. Valid input never decodes to a lone surrogate.
_INVALID_BYTE_MARKER = "\udcff"
_ERROR_HANDLER = "cpift.mark_invalid"
codecs.register_error(_ERROR_HANDLER, lambda error: (_INVALID_BYTE_MARKER, error.end))
_SIGNATURE_LENGTH = 8  # UTF-16 text and most binary formats have a NUL within this many leading characters.
_OPENING_QUOTE = re.compile(r'(^|[,;\t|] ?)"')


@dataclass(frozen=True)
class TextFile:
    """An iterable over a file's lines.

    Each iteration reopens the file, so callers need not keep the lines in memory.
    """

    data_file: DataFile
    encoding: str | None = None  # The task's `encoding`. A byte-order mark takes precedence, and the default is UTF-8.

    def __iter__(self) -> Iterator[str]:
        """Yield each line. Raise UserError at a line, or a run of blank lines, over MAX_ROW_CHARACTERS."""
        blank_characters = 0
        for line_number, line in enumerate(self.read_chunks(), 1):
            blank_characters = blank_characters + len(line) if line.isspace() else 0
            if len(line) > MAX_ROW_CHARACTERS or blank_characters > MAX_ROW_CHARACTERS:
                raise self._build_error(line_number, ROW_TOO_LONG_MESSAGE)
            yield line

    def read_chunks(self) -> Iterator[str]:
        """Yield each line, in several chunks if it is over MAX_ROW_CHARACTERS. Raise UserError at invalid bytes."""
        line_number = 1
        for chunk in self._decode_chunks():
            if line_number == 1 and "\0" in chunk[:_SIGNATURE_LENGTH]:
                raise UserError(
                    f"{self.data_file}, row 1: the file contains NUL characters. If it is UTF-16 without a byte-order "
                    "mark, set the task's `encoding` to utf-16-le or utf-16-be. Otherwise check that its suffix "
                    "matches its format"
                )
            if (index := chunk.find(_INVALID_BYTE_MARKER)) >= 0:
                excerpt = chunk[max(0, index - 20) : index + 20].replace(_INVALID_BYTE_MARKER, "\ufffd").strip()
                raise self._build_error(
                    line_number,
                    f"{excerpt!r} contains bytes that are invalid in {self.encoding or 'UTF-8'}. Correct them, save "
                    "the file as UTF-8, or set the task's `encoding` to the file's encoding, such as cp1252",
                )
            yield chunk
            line_number += chunk[-1] == "\n"

    def _decode_chunks(self) -> Iterator[str]:
        try:
            with self.data_file.open() as raw:
                # Without a name, xopen detects compression by content. Browsers can decompress a download and keep its
                # .gz suffix.
                raw.name = ""
                with xopen(raw, "rb", threads=0) as decompressed:
                    stream = io.BufferedReader(cast(io.RawIOBase, decompressed))
                    head = stream.peek(4)
                    declared = (encoding for bom, encoding in _BOM_ENCODINGS.items() if head.startswith(bom))
                    text = io.TextIOWrapper(stream, next(declared, self.encoding or "utf-8"), _ERROR_HANDLER)
                    while chunk := text.readline(MAX_ROW_CHARACTERS + 1):
                        yield chunk
        except UnicodeError as error:
            raise UserError(
                f"{self.data_file} cannot be decoded: {summarize_error(error)}. Check the task's `encoding`; without a "
                "byte-order mark it must name the byte order, as utf-16-le does"
            ) from None
        except Exception as error:  # Each decompressor raises different exception types.
            raise UserError(
                f"{self.data_file} cannot be read: {summarize_error(error).rstrip('.')}. Check that the file is "
                "complete and readable"
            ) from None

    def _build_error(self, line_number: int, message: str) -> UserError:
        """Return a UserError with the row number of `line_number`. The two differ after a multi-line CSV cell."""
        row_number, is_quoted = line_number, False
        if self.data_file.format == "delimited":
            for line in islice(self._decode_chunks(), line_number - 1):
                if line.count('"') % 2:
                    is_quoted = not is_quoted and bool(_OPENING_QUOTE.search(line))
                row_number -= is_quoted
        suffix = f" (line {line_number} of the file)" if row_number != line_number else ""
        return UserError(f"{self.data_file}, row {row_number}: {message}{suffix}")
