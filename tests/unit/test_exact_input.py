"""Text files are read exactly or rejected: encodings, quotation marks, duplicate keys and the row size limit."""

import codecs
import csv
import gzip
import io
import json
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from cpift.data.io import json_documents, text_files
from cpift.data.io.discovery import DataFile
from cpift.data.io.json_documents import read_json_document
from cpift.data.io.text_files import TextFile
from cpift.data.io.values import MAX_ROW_CHARACTERS
from cpift.errors import UserError
from preparing import make_task_data, read_conversations

HEADER = "prompt,completion\n"
ENGLISH_ROWS = [(f"Where is parcel {index}?", "tracking") for index in range(200)]
LEGACY_ROWS = {
    "cp1252": ("Use ¾ of it", "café"),
    "cp932": ("荷物はどこですか", "配送中"),
    "gbk": ("包裹在哪里", "运输中"),
    "iso8859-2": ("Gdzie paczka?", "wysłana"),
    "cp1251": ("Где посылка?", "в пути"),
}


def read_pairs(path, **task):
    return [tuple(message["content"] for message in row.messages) for row in read_conversations(path, **task)]


def join_rows(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in [("prompt", "completion"), *rows])


def serialize_rows(rows, suffix):
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in rows]
    if suffix == "csv":
        return join_rows(rows)
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    return "\n" + "\n".join(lines) if suffix == "jsonl" else "[\n" + ",\n".join(lines) + "]"


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json"])
@pytest.mark.parametrize("encoding", LEGACY_ROWS)
def test_legacy_encoding_requires_encoding_key(tmp_path, encoding, suffix):
    rows = [*ENGLISH_ROWS, LEGACY_ROWS[encoding]]
    (path := tmp_path / f"rows.{suffix}").write_bytes(serialize_rows(rows, suffix).encode(encoding))
    with pytest.raises(UserError, match=rf"rows\.{suffix}, row 202: .* invalid in UTF-8.*`encoding`"):
        read_pairs(path)
    assert read_pairs(path, encoding=encoding) == rows


def test_invalid_byte_is_reported_with_row_and_line(tmp_path):
    content = (HEADER + '"两\n行",好\n5" nail,好\n' + "包裹,好\n" * 5000).encode() + b"caf\xe9,ok\n"
    (path := tmp_path / "rows.csv").write_bytes(content)
    with pytest.raises(UserError, match=r"row 5004: 'caf\ufffd,ok' .*line 5005"):
        read_pairs(path)


def test_ascii_that_resembles_another_encoding_stays_ascii(tmp_path):
    rows = [("x+AOk-1", "~{<:Ky~}"), ("\x1b$B", "y")]
    (path := tmp_path / "rows.csv").write_text(join_rows(rows))
    assert read_pairs(path) == rows


@pytest.mark.parametrize("task", [{}, {"encoding": "cp1252"}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_byte_order_mark_overrides_encoding(tmp_path, encoding, task):
    rows = list(LEGACY_ROWS.values())
    (path := tmp_path / "rows.csv").write_bytes(("\ufeff" + join_rows(rows)).encode(encoding))
    assert read_pairs(path, **task) == rows


def test_utf16_without_a_byte_order_mark_needs_its_byte_order(tmp_path):
    (path := tmp_path / "rows.csv").write_bytes(join_rows(ENGLISH_ROWS).encode("utf-16-le"))
    for task in ({}, {"encoding": "utf-16"}):
        with pytest.raises(UserError, match=r"`encoding`.* utf-16-le"):
            read_pairs(path, **task)
    assert read_pairs(path, encoding="utf-16-le") == ENGLISH_ROWS


def test_the_encoding_key_is_validated_and_normalized():
    assert make_task_data(encoding="Windows-1252").encoding == codecs.lookup("cp1252").name
    for name in ("auto", "base64"):
        with pytest.raises(ValidationError, match="not a text encoding"):
            make_task_data(encoding=name)


def test_compression_is_detected_by_content(tmp_path):
    (tmp_path / "plain.csv.gz").write_text(join_rows(ENGLISH_ROWS))
    (tmp_path / "packed.csv").write_bytes(gzip.compress(join_rows(ENGLISH_ROWS).encode()))
    assert read_pairs(tmp_path / "plain.csv.gz") == read_pairs(tmp_path / "packed.csv") == ENGLISH_ROWS


@pytest.mark.parametrize("delimiter", [",", ";", ", "])
@pytest.mark.parametrize("distance", [1, 3, 130])
@pytest.mark.parametrize(("opening_column", "closing_column"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_stray_quotation_marks_are_reported_with_row(tmp_path, delimiter, distance, opening_column, closing_column):
    rows = [list(row) for row in ENGLISH_ROWS]
    rows[20][opening_column] = '"' + rows[20][opening_column]
    rows[20 + distance][closing_column] += '"'
    (path := tmp_path / "rows.csv").write_text(join_rows(rows, delimiter))
    with pytest.raises(UserError, match="row 22: a quotation mark"):
        read_pairs(path)


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_stray_quotation_marks_are_detected_among_multi_line_cells_and_short_rows(tmp_path, delimiter):
    rows = [*[("poem", '"' + "verse\n" * 9 + '"')] * 30, ('"open', "a"), ("short",), *ENGLISH_ROWS[:20], ('5"', "b")]
    (path := tmp_path / "rows.csv").write_text(join_rows(rows, delimiter))
    with pytest.raises(UserError, match="row 32: a quotation mark"):
        read_pairs(path)


def test_a_single_column_has_multi_line_cells_or_stray_quotation_marks(tmp_path):
    (path := tmp_path / "rows.csv").write_text("text\n" + '"two\nlines"\none line\n' * 20)
    assert [row.text for row in read_conversations(path)] == ["two\nlines", "one line"] * 20
    path.write_text('text\n"open\n' + "line\n" * 130 + '5"\n' + "line\n" * 60)
    with pytest.raises(UserError, match="row 2: a quotation mark"):
        read_conversations(path)


@pytest.mark.parametrize(
    ("rows", "quoting"),
    [
        ([("Hello, Ada\nHow are you?", "fine"), ("Dear Ada,\nthanks", "ok")], csv.QUOTE_MINIMAL),
        ([("list", "Cities:\n" + "Oslo, Norway\n" * 30)], csv.QUOTE_MINIMAL),
        ([("price", "About\n1,000"), ("poem", "one\ntwo\nthree")], csv.QUOTE_MINIMAL),
        ([("table", "Here:\n" + "a,1\n" * 30)], csv.QUOTE_ALL),
    ],
)
def test_real_multi_line_cells_are_read(tmp_path, rows, quoting):
    text = io.StringIO()
    csv.writer(text, quoting=quoting).writerows([("prompt", "completion"), *rows, *ENGLISH_ROWS])
    (path := tmp_path / "rows.csv").write_text(text.getvalue())
    assert read_pairs(path) == [*rows, *ENGLISH_ROWS]


GOOD_RECORD = '{"prompt": "q", "completion": "a"}'
ANSWER = '{"role": "assistant", "content": "a"}'
DUPLICATES = [
    '{"prompt": "q", "completion": "a", "Completion": "b"}',
    '{"prompt": "q", "completion": "a", "completion ": "b"}',
    '{"prompt": "q", "completion": "a", "completion": "b"}',
    '{"prompt": "q", "completion": {"x": 1, "x": 2}}',
    '{"messages": [{"role": "user", "content": "q", "Content": "r"}, ' + ANSWER + "]}",
    '{"messages": [{"role": "user", "content": "q", "value": "r"}, ' + ANSWER + "]}",
    json.dumps({"messages": '[{"role": "user", "content": "q", "content": "r"}, ' + ANSWER + "]"}),
    json.dumps({"messages": "[{'role': 'user', 'content': 'q', 'content': 'r'}, " + ANSWER + "]"}),
]


@pytest.mark.parametrize("layout", ["{}\n{}\n", "[{}, {}]", '{{"data": [{}, {}]}}'])
@pytest.mark.parametrize("record", DUPLICATES)
def test_duplicate_keys_are_reported_with_row(tmp_path, record, layout):
    (path := tmp_path / "rows.json").write_text(layout.format(GOOD_RECORD, record))
    with pytest.raises(UserError, match=r"rows\.json, row 2: .*Remove"):
        read_pairs(path)


def test_nested_keys_may_differ_in_case_unless_a_template_names_them(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"prompt": "q", "completion": {"x": 1, "X": 2, "y": 3}}')
    assert read_pairs(path) == [("q", '{"x": 1, "X": 2, "y": 3}')]
    assert read_pairs(path, prompt="{prompt}", completion="{completion.y}") == [("q", "3")]
    with pytest.raises(UserError, match="'x' and 'X'"):
        read_pairs(path, prompt="{prompt}", completion="{completion.x}")


@pytest.mark.parametrize("name", ["completion", "Completion"])
def test_duplicate_table_columns_are_rejected(tmp_path, name):
    columns = ["prompt", "completion", name]
    pq.write_table(pa.table([["q"], ["a"], ["b"]], names=columns), tmp_path / "rows.parquet")
    (tmp_path / "rows.json").write_text(json.dumps({"columns": columns, "data": [["q", "a", "b"]]}))
    for file_name in ("rows.parquet", "rows.json"):
        with pytest.raises(UserError, match=rf"{file_name}.*[Rr]ename one"):
            read_pairs(tmp_path / file_name)


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("rows.jsonl.gz", f'{GOOD_RECORD}\n{GOOD_RECORD}\n{{"prompt": "', "x"),
        ("rows.json.gz", '[{"prompt": "', "x"),
        ("rows.json.gz", '{"data": [{"prompt": [', '"xxxxxxxxxxxxxxxxxxxxxxxxxxxx",\n'),
        ("rows.json.gz", "[", " "),
        ("rows.jsonl.gz", "", " " * 63 + "\n"),
        ("rows.csv.gz", HEADER + '"', "x" * 63 + "\n"),
        ("rows.tsv.gz", "prompt\tcompletion\n", "x"),
        ("rows.txt.gz", "", "x"),
        ("rows.jsonl.zip", '{"prompt": "', "x"),
    ],
    ids=range(9),
)
def test_the_row_limit_applies_while_a_file_is_decompressed(tmp_path, name, start, repeated):
    path, block = tmp_path / name, (repeated * (2**20 // len(repeated))).encode()
    if name.endswith(".gz"):  # gzip members concatenate, so this expands to 1 GiB
        path.write_bytes(gzip.compress(start.encode()) + gzip.compress(block) * 1024)
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("rows.jsonl", start.encode() + block * 100)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"row \d+: the row is over the limit"):
            read_pairs(path)
        assert tracemalloc.get_traced_memory()[1] < 16 * MAX_ROW_CHARACTERS
    finally:
        tracemalloc.stop()


SCALARS = st.none() | st.booleans() | st.integers(-999, 999) | st.text('a"\\\n é', max_size=4)
RECORDS = st.lists(st.dictionaries(st.sampled_from("abc"), SCALARS), max_size=30)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(document=RECORDS | st.dictionaries(st.sampled_from("xy"), RECORDS), indent=st.sampled_from([None, 1]))
def test_json_document_larger_than_buffer_is_parsed(tmp_path_factory, document, indent):
    path, text = tmp_path_factory.getbasetemp() / "document.json", json.dumps(document, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        for module in (json_documents, text_files):
            patch.setattr(module, "MAX_ROW_CHARACTERS", 130)
        path.write_text(text)
        assert read_json_document(TextFile(DataFile(path, path.name))) == document
        path.write_text(text + "?")
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(text + "?")
        with pytest.raises(UserError, match=rf"row {expected.value.lineno}: .* column {expected.value.colno} "):
            read_json_document(TextFile(DataFile(path, path.name)))
