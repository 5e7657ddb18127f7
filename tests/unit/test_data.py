"""Every supported file format yields the same tokens, and invalid files raise clear errors."""

import csv
import datetime
import gzip
import io
import json
import time
import zipfile

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from xopen import xopen

from cpift.config import SPLITS, TaskData
from cpift.errors import UserError
from preparing import (
    ALL_FIELDS_TEMPLATE,
    make_assistant_turn,
    make_task_data,
    make_user_turn,
    preprocess_task,
    preprocess_tasks,
    read_conversations,
    write_records,
)
from running import REPOSITORY

ROWS = [
    {"prompt": f'Row {n}, "é"; two\nlines', "completion": answer}
    for n, answer in enumerate(["007", "NA", "1.50", "null", "true", "a,b;c", "1e3", "12"] * 3)
]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture(scope="module", autouse=True)
def isolate_datasets_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
        yield


@pytest.fixture(scope="module")
def expected_tokens(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clean")
    return preprocess_task(directory, write_records(directory / "clean.jsonl", ROWS)).tokens


def read_message_texts(source, **task):
    return [tuple(m["content"] for m in c.messages) or c.text for c in read_conversations(source, **task)]


def format_delimited(delimiter=",", header=("prompt", "completion"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(
        [header, *(r.values() for r in ROWS)]
    )
    return text.getvalue()


FILES = {
    "bom.jsonl": "\ufeff" + JSONL,
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "blank.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "case.JSONL": JSONL.replace('"prompt"', '"Prompt"'),
    "numbers.jsonl": JSONL.replace('"12"', "12")
    .replace('"1.50"', "1.50")
    .replace('"true"', "true")
    .replace('"1e3"', "1e3"),
    "unused.jsonl": "".join(json.dumps(row | {"x": [n, "a", {}, None][n % 4]}) + "\n" for n, row in enumerate(ROWS)),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "plain.csv": format_delimited(),
    "excel.csv": "\ufeff" + format_delimited(";").replace("\n", "\r\n"),
    "quoted.csv": format_delimited(quoting=csv.QUOTE_ALL),
    "header.csv": format_delimited(header=("PROMPT ", "Completion")),
    "title.csv": "My prompts, exported\n,\n" + format_delimited() + ",\n\n",
    "tabs.tsv": format_delimited("\t"),
    "packed.jsonl.gz": JSONL,
    "packed.csv.bz2": format_delimited(),
    "packed.jsonl.xz": JSONL,
    "packed.jsonl.zst": JSONL,
    "word-title.csv": "Text\n" + format_delimited(),
    "tabs.txt": format_delimited("\t"),
    "lines.txt": JSONL,
    "unicode.tsv": format_delimited("\t").encode("utf-16"),
    "lists.json": json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    **{
        f"{orient}.json": pd.DataFrame(ROWS).to_json(orient=orient) for orient in ("columns", "index", "split", "table")
    },
}


@pytest.mark.parametrize("name", FILES)
def test_file_variants_yield_identical_tokens(expected_tokens, tmp_path, name):
    with xopen(tmp_path / name, "wb", threads=0) as file:
        file.write(FILES[name] if isinstance(FILES[name], bytes) else FILES[name].encode())
    assert preprocess_task(tmp_path, tmp_path / name).tokens == expected_tokens


def test_archives_saved_datasets_directories_and_globs_yield_identical_tokens(expected_tokens, tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "splits")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"n": 1})  # Writes a cache file next to the shards.
    write_records(tmp_path / "parts [1]/a.jsonl", ROWS[:9])
    write_records(tmp_path / "parts [1]/b.jsonl", ROWS[9:])
    (tmp_path / "parts [1]/README.md").write_text("not data")
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        archive.writestr("set/a.parquet", pd.DataFrame(ROWS[:9]).to_parquet())
        archive.write(tmp_path / "parts [1]/b.jsonl", "set/b.jsonl")
        archive.writestr("__MACOSX/set/._b.jsonl", b"\0")
    for source in ("saved", "splits", "parts [1]", "parts*/*.jsonl", "rows.zip"):
        assert preprocess_task(tmp_path, tmp_path / source).tokens == expected_tokens, source


WORDS = st.text("ab ,;\"'\t\né日\\{", min_size=1, max_size=8).map(lambda text: f"<{text}>")
ANSWERS = WORDS | st.sampled_from(["007", "NA", "1.50", "null", "true", "2020-01-02", "12"])
VALUES = {"city": WORDS, "count": st.integers(0, 9), "items": st.lists(WORDS, min_size=1, max_size=2)}


@st.composite
def draw_chat_record(draw):
    key = draw(st.sampled_from(sorted(VALUES)))
    call = {"type": "function", "function": {"name": "f", "arguments": {key: draw(VALUES[key])}}}
    calling = [make_assistant_turn("", tool_calls=[call]), {"role": "tool", "content": draw(ANSWERS)}]
    extra = draw(st.sampled_from([{}, {"weight": 1}, {"reasoning": "hm"}]))
    middle = draw(st.sampled_from([[], calling, [make_assistant_turn("no", weight=0), make_user_turn("again")]]))
    return {"messages": [make_user_turn(draw(WORDS)), *middle, make_assistant_turn(draw(ANSWERS), **extra)]}


PAIR_ROWS = st.fixed_dictionaries({"prompt": WORDS, "completion": ANSWERS}, optional={"system": WORDS})


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(rows=st.lists(draw_chat_record() | PAIR_ROWS, min_size=4, max_size=8))
def test_all_source_types_yield_identical_tokens(tmp_path_factory, rows):
    directory, rows = tmp_path_factory.mktemp("rows"), [*rows, *ROWS[:3]]
    frame = pd.DataFrame(rows)
    table = pa.Table.from_pylist([dict.fromkeys(frame.columns) | row for row in rows])
    write_records(directory / "json/train.jsonl", rows)
    (directory / "parquet").mkdir()
    pq.write_table(table, directory / "parquet/train.parquet")
    datasets.Dataset(table).save_to_disk(directory / "saved")
    (directory / "csv").mkdir()
    frame.to_csv(directory / "csv/train.csv", index=False)
    frame.to_excel(directory / "rows.xlsx", index=False)
    sources = [directory / name for name in ("json", "parquet", "saved", "csv", "rows.xlsx")]
    sources += [{"hub": str(directory / name)} for name in ("json", "parquet", "csv")]
    tokens = [
        preprocess_task(directory / str(n), source, ALL_FIELDS_TEMPLATE).tokens for n, source in enumerate(sources)
    ]
    for source, actual in zip(sources, tokens, strict=True):
        assert actual == tokens[0], source


def test_datasets_json_features_are_decoded(tmp_path):
    def make_tool_call_record(n):
        call = {"type": "function", "function": {"name": "f", "arguments": {["item", "city"][n % 2]: "x"}}}
        return {
            "messages": [
                make_user_turn([{"type": "text", "text": f"lamp {n}"}]),
                make_assistant_turn("on", tool_calls=[call]),
            ]
        }

    mixed = [{"prompt": f"lamp {n}", "completion": ["on", 3, {"a": [1]}][n % 3]} for n in range(9)]
    for name, rows in (("calls", map(make_tool_call_record, range(9))), ("mixed", mixed)):
        file = write_records(tmp_path / name / "train.jsonl", rows)
        loaded = datasets.load_dataset("json", data_files=str(file))["train"]
        assert "Json" in str(loaded.features)
        loaded.save_to_disk(tmp_path / f"{name}-saved")
        sources = (file, tmp_path / f"{name}-saved", {"hub": str(file.parent), "split": "train[:9]"})
        first, *others = (
            preprocess_task(tmp_path / f"{name}{n}", s, ALL_FIELDS_TEMPLATE).tokens for n, s in enumerate(sources)
        )
        assert others == [first, first]


@pytest.mark.parametrize("from_hub", [False, True])
def test_class_labels_use_names_and_withheld_labels_are_unanswered(tmp_path, from_hub):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["billing", "outage"]))
    labels = {"train": [0, 1] * 6, "test": [-1] * 5}
    columns = {
        split: {"text": [f"{split} {n}" for n in range(len(values))], "label": values}
        for split, values in labels.items()
    }
    parts = datasets.DatasetDict({s: datasets.Dataset.from_dict(values, features) for s, values in columns.items()})
    parts.save_to_disk(tmp_path / "saved")
    for split, part in parts.items():
        part.to_parquet(tmp_path / f"hub/{split}.parquet")
    source = {"hub": str(tmp_path / "hub")} if from_hub else tmp_path / "saved"
    task = preprocess_task(tmp_path, source, test=source, prompt="{text}", completion="It is {label}")
    assert set(task.read_column("validation", "reference")) <= {"It is billing", "It is outage"}
    assert (sum(task.split_sizes), task.split_sizes[2]) == (12, 0)
    assert task.summary["splits"]["test"]["unanswered"] == 5
    assert "no test row is left" in task.terminal_output


def test_workbook_uses_displayed_values_and_assigns_sheets_to_splits(tmp_path):
    book = openpyxl.Workbook()
    book.active.title = "Train"
    answers = [12, 0.1 + 0.2, datetime.date(2020, 1, 2), True, "007", "shared", None]
    for row in (["Our questions"], [], ["Question", "Answer"], *([f"q{n}", a] for n, a in enumerate(answers))):
        book.active.append(row)
    book.active.merge_cells("B9:B10")
    for title, rows in (("Notes", [["Ask Ada"]]), ("Test", [["question", "answer"], ["held", "out"]])):
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := tmp_path / "book.xlsx")
    assert [answer for _, answer in read_message_texts(file)] == [
        "12",
        "0.3",
        "2020-01-02",
        "true",
        "007",
        "shared",
        "shared",
    ]
    task = preprocess_task(tmp_path, file)
    assert task.read_column("test", "reference") == ["out"]
    assert "book.xlsx/Notes: skipped" in task.terminal_output


def test_txt_file_yields_one_record_per_line(tmp_path):
    (file := tmp_path / "lines.txt").write_bytes(b'one, "two\r\n\r\ntext\r\n')
    assert read_message_texts(file) == ['one, "two', "text"]


@pytest.mark.parametrize("ends", [('"{}', '{}"'), ('"{}', "{}"), ('"{}" she said', "{}"), ('"{}"', '5" {}')])
def test_unquoted_tsv_with_literal_quotes_keeps_every_row(tmp_path, ends):
    rows = [([ends[0], "{}", "{}", "{}", ends[1]][n % 5].format(n), "a") for n in range(100)]
    (file := tmp_path / "rows.tsv").write_text("".join(f"{p}\t{c}\n" for p, c in [("prompt", "completion"), *rows]))
    assert read_message_texts(file) == rows


def test_quoted_tsv_cell_preserves_indented_code(tmp_path):
    rows = [(f"q{n}", "def f():\n\treturn 1") for n in range(3)]
    pd.DataFrame(rows, columns=["prompt", "completion"]).to_csv(file := tmp_path / "code.tsv", sep="\t", index=False)
    assert read_message_texts(file) == rows


def test_numpy_formatted_lists_in_cells_are_parsed(tmp_path):
    rows = [
        {
            "q": "?",
            "options": ["it's", "b c"],
            "answer": 1,
            "messages": [make_user_turn("a' 'b"), make_assistant_turn("}\n {")],
        }
    ]
    datasets.Dataset.from_list(rows).to_csv(file := tmp_path / "rows.csv")
    assert read_message_texts(file) == [("a' 'b", "}\n {")]
    assert read_message_texts(file, prompt="{options}", choices={"options": "options", "answer": "answer"}) == [
        ("A. it's\nB. b c", "B")
    ]


def make_chat_json(role):
    return json.dumps({"messages": [{"role": role, "content": "x"}, {"role": "assistant", "content": "y"}]})


BAD_FILES = {
    "broken.jsonl": (JSONL + '{"prompt": "x"\n', "broken.jsonl, row 25: not valid JSON"),
    "first.jsonl": ('{"prompt": \n' + JSONL, "first.jsonl, row 1: not valid JSON"),
    "missing.jsonl": (JSONL + '{"prompt": "x"}', r"row 25: the columns \(prompt\) match no known record format"),
    "long.jsonl": (
        json.dumps({"prompt": "x" * 4_000_001, "completion": "y"}) + "\n" + JSONL,
        "row 1: .* over the limit",
    ),
    "deep.jsonl": (JSONL + "[" * 99_999, "row 25: the value is nested too deeply"),
    "deep.csv": ("messages\n" + "[" * 99_999, "row 2: 'messages': the value is nested too deeply"),
    "list.jsonl": (JSONL + "[1]", "row 25: a record must be a JSON object"),
    "role.jsonl": (
        make_chat_json("user") + "\n" + make_chat_json("narrator"),
        "role.jsonl, row 2: unknown role 'narrator'",
    ),
    "pairs.jsonl": (
        '{"prompt": "q", "chosen": "a", "rejected": "b"}',
        "pairs.jsonl, row 1: the row is a preference pair",
    ),
    "labels.csv": ("text,label\nnice,1\n", "row 2: .* match no known record format"),
    "options.jsonl": ('{"question": "q", "options": ["a"], "answer": 0}', "row 1: the row has a list of options"),
    "image.jsonl": (make_chat_json("user").replace('"x"', '[{"type": "image_url"}]'), "row 1: only text"),
    "half.jsonl": ('{"prompt": "\\ud83d", "completion": "a"}', r"row 1: .* unpaired surrogate U\+D83D"),
    "commas.csv": (
        "prompt,completion\nwell, hello,hi\n",
        "commas.csv, row 2: the row has 3 cells, but the header has 2 columns",
    ),
    "quote.csv": ('prompt,completion\na,b\n"open,b\nc,d\n', "quote.csv, row 3: .*quotation marks"),
    "twice.csv": ("prompt,completion,Prompt\na,b,c\n", "two columns are named 'prompt'"),
    "columns.csv": ("a;b\n1;2\n", r"columns \(a, b\)"),
    "header.csv": ("en,fr\nhouse,maison\ntext,texte\ndog,chien\n", r"columns \(en, fr\)"),
    "late.csv": ("en,fr\na,b\nquestion,answer\ndog,chien\n", r"columns \(en, fr\)"),
    "unclear.tsv": ('prompt	completion\n"a	b\nc"	d\nshort\n', "may be text, or may open a cell"),
    "broken.zip": ("PK", "an archive cannot be read"),
    "broken.parquet": ("PAR1", "broken.parquet cannot be read"),
    "slides.pdf": ("%PDF", "no data file"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "cut.jsonl.gz cannot be read"),
    "empty.csv": ("", "empty.csv is empty"),
    "fence.json": ("```json\n[]\n```", r"row 1: not valid JSON: .*'```json'.* Markdown fences"),
    "empty.jsonl": ("", "no row of .*empty.jsonl has both"),
    "few.jsonl": (make_chat_json("user"), "1 distinct prompts are too few"),
    "sheet.xlsx": ("PK", "cannot be read as a workbook"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_invalid_file_raises_single_line_error_with_cause(tmp_path, name):
    content, message = BAD_FILES[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message) as raised:
        preprocess_task(tmp_path, tmp_path / name)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("name", ["huge.jsonl", "huge.json", "huge.csv"])
def test_oversized_row_is_rejected_quickly(tmp_path, name):
    row = {"prompt": "x " * 10_000_000, "completion": "y"}
    contents = {"jsonl": JSONL + json.dumps(row), "json": json.dumps([row]), "csv": format_delimited() + row["prompt"]}
    (tmp_path / name).write_text(contents[name.split(".")[1]])
    started = time.process_time()
    with pytest.raises(UserError, match=r"row \d+: the row is over the limit of 4,000,000 characters"):
        preprocess_task(tmp_path, tmp_path / name)
    assert time.process_time() - started < 3


def test_paper_config_reads_hub_dataset_layouts(tmp_path):
    """Local directories replace the Hub repositories, and are loaded by the same `load_dataset` call."""
    make_messages = lambda n: [{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": "a"}]  # noqa: E731
    record_builders = {
        "gsm8k": lambda n: {"question": f"q{n}", "answer": "a"},
        "codealpaca": lambda n: {"instruction": f"q{n}", "input": "", "output": "a"},
        "logiqa": lambda n: {"context": "c", "query": f"q{n}", "options": ["x", "y"], "correct_option": 1},
        "alpaca": lambda n: {"instruction": f"q{n}", "input": "", "output": "a", "text": "Below is…"},
        "ultrachat": lambda n: {"prompt": f"q{n}", "prompt_id": str(n), "messages": make_messages(n)},
    }
    config = yaml.safe_load((REPOSITORY / "config/paper.yaml").read_text())
    for task in config["tasks"]:
        (directory := tmp_path / task["name"]).mkdir()
        files = []
        for first, source in enumerate(task[split] for split in SPLITS if split in task):
            split = source.get("split", "train")
            pd.DataFrame([record_builders[task["name"]](n) for n in range(first, 30, 3)]).to_parquet(
                directory / f"{split}.parquet"
            )
            files.append({"split": split, "path": f"{split}.parquet"})
            source["hub"] = str(directory)
        card = {"configs": [{"config_name": task["train"].get("config", "default"), "data_files": files}]}
        (directory / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")
    tasks = [
        make_task_data(**{key: task[key] for key in task.keys() & TaskData.model_fields}) for task in config["tasks"]
    ]
    prepared = {task.name: preprocess_tasks(tmp_path / "out", [task])[task.name] for task in tasks}
    references = {name: set(task.read_column("test", "reference")) for name, task in prepared.items()}
    assert references == {name: {"B" if name == "logiqa" else "a"} for name in record_builders}
