"""Reads Parquet and Arrow files into Python records, and decodes JSON and ClassLabel columns."""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
lazy import datasets  # The import takes about a second.

from cpift.data.io.discovery import DataFile
from cpift.data.io.values import ArrowStruct, ClassLabelName, check_distinct_keys, decode_json
from cpift.errors import UserError, summarize_error

Decoder = Callable[[Any], Any]


def read_parquet(data_file: DataFile) -> Iterator[dict[str, Any]]:
    file = pq.ParquetFile(io.BytesIO(data_file.read_bytes()) if data_file.member else data_file.path)
    return _decode_rows(data_file, file.schema_arrow, file.iter_batches(4096))


def read_arrow(data_file: DataFile) -> Iterator[dict[str, Any]]:
    stream = pa.ipc.open_stream(data_file.read_bytes())
    return _decode_rows(data_file, stream.schema, stream)


def _decode_rows(data_file: DataFile, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    features = _read_dataset_features(schema)
    decoders = {column.name: _build_decoder(column.type, features.get(column.name)) for column in schema}
    try:
        check_distinct_keys(schema.names)
        for batch in batches:
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                yield {name: value if value is None else decoders[name](value) for name, value in row.items()}
    except (UserError, KeyError, ValueError) as error:  # pyarrow raises KeyError or ValueError for duplicate keys.
        raise UserError(
            f"{data_file} cannot be read: {summarize_error(error)}. Correct the data and export the file again"
        ) from None


def _read_dataset_features(schema: pa.Schema) -> dict[str, Any]:
    """Return the Hugging Face `datasets` feature of each column, or {} if another library wrote the file."""
    if b"huggingface" not in (schema.metadata or {}):
        return {}
    return dict(datasets.Features.from_arrow_schema(schema))


def _build_decoder(data_type: pa.DataType, feature: Any) -> Decoder:
    """Return a function that converts a non-null Arrow value of `data_type` and `feature` to a Python value."""
    if isinstance(data_type, pa.JsonType) or type(feature).__name__ == "Json":
        return decode_json
    if type(feature).__name__ == "ClassLabel":  # The index -1 means that the label is withheld.
        names = dict(enumerate(feature.names))
        return lambda class_index: ClassLabelName(names.get(class_index, ""), class_index)
    if pa.types.is_struct(data_type):
        field_features = feature if isinstance(feature, dict) else {}
        field_decoders = {field.name: _build_decoder(field.type, field_features.get(field.name)) for field in data_type}
        return lambda value: _decode_struct(value, field_decoders)
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type):
        decode_item = _build_decoder(data_type.value_type, getattr(feature, "feature", None))
        return lambda items: [item if item is None else decode_item(item) for item in items]
    return lambda value: value


def _decode_struct(value: dict[str, Any], field_decoders: dict[str, Decoder]) -> ArrowStruct:
    """Decode each field of `value`, omitting the null fields that Arrow added to match the column's type."""
    struct = ArrowStruct({key: field_decoders[key](item) for key, item in value.items() if item is not None})
    if len(struct) < len(value):
        struct.null_keys = frozenset(value.keys() - struct.keys())
    return struct
