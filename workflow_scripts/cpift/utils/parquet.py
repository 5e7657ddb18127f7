"""Reads and writes Parquet tables that record cpift's format version."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cpift.errors import UserError, summarize_error
from cpift.utils.format_version import FORMAT_VERSION

_VERSION_KEY = b"cpift.format_version"

Row = dict[str, Any]


def add_format_version(schema: pa.Schema, notes: Mapping[str, object] | None = None) -> pa.Schema:
    """Return `schema` with the format version and the entries of `notes` as its metadata."""
    metadata = {f"cpift.{key}".encode(): str(value) for key, value in (notes or {}).items()}
    return schema.with_metadata({**metadata, _VERSION_KEY: str(FORMAT_VERSION)})


def write_table(path: Path, rows: Sequence[Row] | pa.Table, schema: pa.Schema | None = None) -> None:
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows, schema)
    pq.write_table(table.replace_schema_metadata(add_format_version(table.schema).metadata), path)


def open_table(path: Path) -> pq.ParquetFile:
    """Open a Parquet file. Raise UserError if it is unreadable or has a newer format version."""
    try:
        file = pq.ParquetFile(path, pre_buffer=False)  # Pre-buffering slows small reads from a local disk.
    except (OSError, pa.ArrowException) as error:
        raise UserError(
            f"{path} is missing, truncated or not a Parquet table: {summarize_error(error)}. "
            "Restore the file, or rerun the workflow that wrote it."
        ) from None
    version = int((file.schema_arrow.metadata or {}).get(_VERSION_KEY, FORMAT_VERSION))
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, from a newer cpift. Upgrade cpift to read it.")
    return file


def read_rows(path: Path, columns: list[str] | None = None) -> list[Row]:
    rows: list[Row] = open_table(path).read(columns).to_pylist()
    return rows
