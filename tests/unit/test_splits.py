"""Assignment of files and rows to splits, and removal of training prompts from held-out splits."""

import json
import subprocess
import sys
import zipfile

import datasets
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cpift.config import SPLITS
from cpift.data.chat.conversation import Conversation
from cpift.data.decontamination import TokenTablePaths, decontaminate_tables
from cpift.data.io.sources import find_task_sources
from cpift.data.splits import RowEntry, compute_split_hash, split_entries
from cpift.data.statistics import apply_held_out_counts
from cpift.errors import UserError
from cpift.migrations import migrate_task_summary
from cpift.report.data_summary import describe_data, describe_data_warnings
from preparing import (
    make_assistant_turn,
    make_prompt_records,
    make_task_data,
    make_user_turn,
    preprocess_task,
    preprocess_tasks,
    write_records,
)
from running import REPOSITORY


def make_chat_record(*texts):
    return {"messages": [(make_user_turn, make_assistant_turn)[turn % 2](text) for turn, text in enumerate(texts)]}


def get_file_labels(task):
    return {
        split: [file.label for file in source.location] for split, source in find_task_sources(task).by_split.items()
    }


def test_directory_files_are_assigned_to_splits_by_name(tmp_path):
    names = ["data/train-0.jsonl", "latest.jsonl", "test/a.jsonl", "unit_test_train.jsonl", "data/DevSet.jsonl"]
    for number, name in enumerate(names):
        write_records(tmp_path / "test" / name, make_prompt_records(range(10 * number, 10 * number + 4)))
    for name in ("more.txt", "README.md", "rows.xml"):
        (tmp_path / "test" / name).write_text("x")
    expected = {"train": [names[0], names[1], names[3]], "validation": [names[4]], "test": [names[2]]}
    for source in (tmp_path / "test", tmp_path / "test/**/*.jsonl"):
        assert get_file_labels(make_task_data(train=source)) == expected
    task = preprocess_task(tmp_path, tmp_path / "test")
    assert task.split_sizes == [12, 4, 4]
    assert all(name in task.terminal_output for name in (*names, "more.txt", "README.md", "rows.xml"))
    assert str(tmp_path) not in json.dumps(task.summary)

    explicit_task = make_task_data(train=tmp_path / "test", test=tmp_path / "test/latest.jsonl")
    assert get_file_labels(explicit_task) == expected | {"train": [names[0], names[3]], "test": ["latest.jsonl"]}
    assert names[2] in find_task_sources(explicit_task).skipped
    assert get_file_labels(make_task_data(test=tmp_path / "test", evaluation_only=True)) == {"test": names[1:3]}


def test_archives_and_saved_datasets_are_split_like_directories(tmp_path):
    rows = {split: make_prompt_records(range(n, 24, 4)) for n, split in enumerate((*SPLITS, "unsupervised"))}
    datasets.DatasetDict({s: datasets.Dataset.from_list(split_rows) for s, split_rows in rows.items()}).save_to_disk(
        tmp_path / "d"
    )
    with zipfile.ZipFile(tmp_path / "d.zip", "w") as archive:
        for split in SPLITS:
            archive.writestr(f"{split}.json", json.dumps(rows[split]))
    for source in (tmp_path / "d", tmp_path / "d.zip"):
        assert preprocess_task(tmp_path, source).split_sizes == [6, 6, 6]
        assert preprocess_task(tmp_path, source, validation=source, test=source).split_sizes == [6, 6, 6]


def test_missing_or_overlapping_sources_are_rejected(tmp_path):
    file = write_records(tmp_path / "set/test.jsonl", make_prompt_records(range(9)))
    for task, message in (
        ({"train": tmp_path / "none"}, "no file at"),
        ({"train": tmp_path / "set"}, "has no train file"),
        ({"train": file, "test": tmp_path / "set/../set/test.jsonl"}, "is in both `train` and `test`"),
        ({"train": {"hub": "a/b"}, "test": {"hub": "a/b", "split": "train"}}, "is in both `train` and `test`"),
    ):
        with pytest.raises(UserError, match=message):
            find_task_sources(make_task_data(**task))
    assert (
        get_file_labels(make_task_data(train=file))
        == get_file_labels(make_task_data(train=tmp_path / "set/test*"))
        == {"train": ["test.jsonl"]}
    )


def test_source_discovery_and_decontamination_import_no_large_library():
    code = (
        "import sys, cpift.data.io.sources\n"
        "assert not {'numpy', 'pyarrow'} & sys.modules.keys()\n"
        "import cpift.data.decontamination, cpift.report.data_summary\n"
        "assert not {'torch', 'transformers', 'datasets'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY / "workflow_scripts").returncode == 0


def test_dropped_rows_are_counted_and_empty_task_fails(tmp_path):
    unusual_records = [
        {"prompt": p, "completion": c} for p, c in [("p" * 99, "a"), ("q", "a" * 99), ("r", " "), ("s", None)]
    ]
    train = write_records(tmp_path / "train.jsonl", make_prompt_records(range(24)) + unusual_records)
    held_out = {split: write_records(tmp_path / f"{split}.jsonl", make_prompt_records([split])) for split in SPLITS[1:]}
    task = preprocess_task(tmp_path, train, max_length=60, **held_out)
    counts = task.summary["splits"]["train"]
    assert [counts[key] for key in ("rows", "kept", "too_long", "truncated", "unanswered")] == [28, 25, 1, 1, 2]
    assert len(task.read_column("train", "input_ids")[-1]) == 60
    assert (
        "leaves out 16 training rows" in preprocess_task(tmp_path, train, max_examples=10, **held_out).terminal_output
    )
    with pytest.raises(UserError, match=r"every train prompt .* is longer than 5 tokens"):
        preprocess_task(tmp_path, train, max_length=5, **held_out)


def test_splits_are_seeded_grouped_by_prompt_and_stable(tmp_path):
    def split(prompts, seed=0, **task):
        rows = [{"prompt": f"{n:04}", "completion": answer} for n in prompts for answer in "ab"]
        tokens = preprocess_task(tmp_path, write_records(tmp_path / "t.jsonl", rows), seed=seed, **task).tokens
        return {name: {tuple(ids[:4]) for ids, _ in rows} for name, rows in tokens.items()}

    small, large, capped = split(range(300)), split(range(600)[::-1]), split(range(300), max_examples=40)
    assert sum(map(len, small.values())) == 300
    assert all(small[name] < large[name] for name in SPLITS)
    assert all(15 <= len(large[name]) <= 45 for name in SPLITS[1:])
    assert split(range(300), seed=1)["test"] != small["test"]
    assert capped["test"] == small["test"]
    assert 20 <= len(capped["train"]) <= 40
    assert all(split(range(3)).values())


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 999), rows=st.integers(60, 600), sharing=st.floats(0, 0.7), chats=st.booleans())
def test_split_sizes_approximate_holdout_despite_shared_prompts(seed, rows, sharing, chats):
    # Single-turn rows with the same prompt stay together, so two held-out splits of 12 need 24 other rows.
    assume(chats or rows * (1 - sharing) >= 25)
    entries = []
    for n in range(rows):
        texts = ["hi" if n < sharing * rows else f"q{n}", "a", *([f"r{n}", "b"] * chats)]
        conversation = Conversation(make_chat_record(*texts)["messages"], list(range(1, len(texts), 2)))
        entries.append(RowEntry(conversation, compute_split_hash(conversation, seed), "f", n))
    splits = split_entries(entries, SPLITS[1:], 0.05, True, seed)
    assert sorted(entry.row_number for split_rows in splits.values() for entry in split_rows) == list(range(rows))
    questions = [{entry.conversation.last_prompt for entry in split_rows} for split_rows in splits.values()]
    assert sum(map(len, questions)) == len(set.union(*questions))
    for split in SPLITS[1:]:
        assert max(10, rows / 40) <= len(splits[split]) <= max(24, rows / 10 + 1)


def test_small_task_gets_minimum_held_out_rows_unless_holdout_is_set(tmp_path):
    file = write_records(tmp_path / "t.jsonl", make_prompt_records(range(80)))
    assert preprocess_task(tmp_path, file).split_sizes == [56, 12, 12]
    assert max(preprocess_task(tmp_path, file, holdout=0.05).split_sizes[1:]) <= 8
    assert preprocess_task(tmp_path, write_records(file, make_prompt_records(range(30)))).split_sizes[0] >= 22


@pytest.mark.parametrize("seed", range(4))
def test_chats_with_common_first_turn_are_split_evenly_and_not_removed(tmp_path, seed):
    rows = [make_chat_record("hi" if n % 2 else f"hey {n}", "hello", f"q{n}", "a") for n in range(400)]
    task = preprocess_task(tmp_path, write_records(tmp_path / "t.jsonl", rows), seed=seed)
    assert sum(task.split_sizes) == 400
    assert all(12 <= size <= 30 for size in task.split_sizes[1:])


def test_decontamination_removes_held_out_rows_and_preserves_training_rows(tmp_path):
    train = write_records(
        tmp_path / "a.jsonl", [*make_prompt_records(range(20)), make_chat_record("first", "x", "second", "y")]
    )
    validation = write_records(tmp_path / "b.jsonl", make_prompt_records([0, "v", "w"]))
    repeated = [
        *make_prompt_records(range(1, 17), "off"),
        *make_prompt_records(["17 ", "v"]),
        make_chat_record("first", "z"),
    ]
    test = write_records(tmp_path / "c.jsonl", [*repeated, *make_prompt_records([100])])
    task = preprocess_task(tmp_path / "leaky", train, validation=validation, test=test)
    assert task.read_column("validation", "prompt") == ["lamp v", "lamp w"]
    assert task.read_column("test", "prompt") == ["lamp 100"]
    counts = task.summary["splits"]["test"]
    assert (counts["leaked"], counts["kept"], counts["tokens"]) == (
        19,
        1,
        len(task.read_column("test", "input_ids")[0]),
    )
    assert "removed 19 test rows" in task.terminal_output

    other = preprocess_task(
        tmp_path / "clean", train, validation=validation, test=write_records(test, make_prompt_records([100]))
    )
    for name in ("train.parquet", "validation.parquet"):
        assert (task.directory / name).read_bytes() == (other.directory / name).read_bytes()


@pytest.mark.parametrize("row", [lambda n: make_prompt_records([n])[0], lambda n: {"text": f"lamp {n}"}])
def test_decontamination_applies_across_tasks(tmp_path, row):
    train, test = (write_records(tmp_path / f"{name}.jsonl", map(row, range(40))) for name in "ab")
    tasks = preprocess_tasks(
        tmp_path, [make_task_data("a", train=train), make_task_data("b", test=test, evaluation_only=True)]
    )
    assert sum(tasks["a"].split_sizes) == 40
    assert tasks["b"].read_column("test", "input_ids") == tasks["a"].read_column("test", "input_ids")
    assert tasks["b"].summary["splits"]["test"]["leaked"] == sum(tasks["a"].split_sizes[:2])


def test_shared_validation_and_test_file_is_halved(tmp_path):
    both = write_records(tmp_path / "held.jsonl", make_prompt_records(range(100, 121)))
    task = preprocess_task(
        tmp_path, write_records(tmp_path / "t.jsonl", make_prompt_records(range(9))), validation=both, test=both
    )
    assert task.split_sizes == [9, 11, 10]
    assert len({*task.read_column("validation", "prompt"), *task.read_column("test", "prompt")}) == 21


def test_fully_contaminated_validation_split_is_rejected(tmp_path):
    train, validation = (write_records(tmp_path / f"{n}.jsonl", make_prompt_records(range(n))) for n in (30, 1))
    with pytest.raises(UserError, match="all 1 of its validation rows also occur in the training data"):
        preprocess_task(tmp_path, train, validation=validation)


def test_extended_run_tables_and_summary_are_decontaminated_again(tmp_path):
    def preprocess_run(name, train, test):
        sources = {"train": train, "validation": [name], "test": test}
        return preprocess_task(
            tmp_path / name,
            **{s: write_records(tmp_path / f"{s}.jsonl", make_prompt_records(n)) for s, n in sources.items()},
        )

    earlier, new = preprocess_run("earlier", range(9), range(20, 30)), preprocess_run("new", range(20, 27), [99])
    seen = [TokenTablePaths(task.directory / "train.parquet") for task in (earlier, new)]
    target = tmp_path / "test.parquet"
    counts = decontaminate_tables({"t": TokenTablePaths(earlier.directory / "test.parquet")}, seen, {"t": target})["t"]
    legacy_summary = {key: earlier.summary[key] for key in ("longest_answer", "short_answers", "sample", "sha256")}
    legacy_summary["splits"] = {split: {"rows": 10, "kept": 10} for split in SPLITS}
    summary = apply_held_out_counts(migrate_task_summary(legacy_summary), {"test": counts})
    assert next(describe_data({"t": summary}, {"t": "f1"})).splitlines()[-1].split()[:4] == "t 10 10 3".split()
    assert [*describe_data_warnings("t", summary)] == [
        "t: removed 7 test rows that a task trains or validates on; 3 are left"
    ]
