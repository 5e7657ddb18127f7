"""Scoring every supervised turn of a held-out chat."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import tiny
from chat_families import FAMILIES, make_bpe_tokenizer
from cpift.config import SPLITS, Judge
from cpift.config.metrics import ScoredTask
from cpift.data.chat.builtin_templates import BUILTIN_TEMPLATES
from cpift.data.chat.tokenization import ChatFormat
from cpift.data.decontamination import decontaminate_tables
from cpift.data.held_out_turns import read_held_out_turns
from cpift.data.io.sources import find_task_sources
from cpift.data.preprocess import tokenize_source
from cpift.data.preprocessed_source import get_table_paths
from cpift.data.provenance import retokenize_turns
from cpift.data.statistics import summarize_task
from cpift.evaluation.predict import HeldOutTask, predict_held_out_rows
from cpift.evaluation.scoring import OUTPUT_SCHEMA, score_outputs
from cpift.report.call_errors import count_call_outcomes
from cpift.report.excluded_rows import describe_excluded_rows
from cpift.utils.parquet import write_table
from judge_helpers import start_judge_server
from preparing import make_task_data, write_records
from templates_helpers import TOOLS, assistant, call, chat_format, result, user

TEMPLATES = {"chatml": BUILTIN_TEMPLATES["chatml"].read_source(), "rewriting": FAMILIES["qwen3"].template}


def make_chat(room, greeting=None):
    messages = [user(greeting or f"hi {room}"), assistant("hello"), user(f"check {room}")]
    messages += [assistant("", tool_calls=[call(room)]), result("lit"), assistant("skipped", weight=0)]
    return {"messages": [*messages, user("so?"), assistant(f"{room} is lit")], "tools": TOOLS}


@pytest.fixture(scope="module", params=TEMPLATES)
def model_and_chat(request, tmp_path_factory):
    tokenizer = make_bpe_tokenizer(TEMPLATES[request.param])
    base = tiny.import_tiny_model(
        tmp_path_factory.mktemp("model"),
        tokenizer=tokenizer,
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
    )
    return tiny.load_model(base, cpu_kernels=False), ChatFormat(tokenizer)


def prepare_test_split(directory, chat, records):
    """Write `records` as test.parquet and origins.parquet in `directory`, and return the task's summary."""
    files = {"train": [make_chat("attic", "good day")], "validation": [make_chat("porch")], "test": records}
    task = make_task_data(**{split: write_records(directory / f"{split}.jsonl", rows) for split, rows in files.items()})
    (directory / "prepared").mkdir()
    tables = {split: get_table_paths(directory / "prepared", split) for split in SPLITS}
    reports = {
        split: tokenize_source(task, source, chat, 1000, 0, tables)
        for split, source in find_task_sources(task).by_split.items()
    }
    outputs = ({"t": directory / f"{name}.parquet"} for name in ("test", "origins"))
    counts = decontaminate_tables({"t": tables["test"]}, [tables["train"]], next(outputs), (), next(outputs))
    return summarize_task(reports, {"test": counts["t"]}, {})


def predict_turns(model, turns, max_new_tokens):
    return predict_held_out_rows(model, [HeldOutTask("t", {"test": turns}, max_new_tokens)])


def score_rows(directory, outputs, summary, metric="auto", judge=None):
    for name, rows in outputs.items():
        write_table(directory / f"{name}.parquet", rows, OUTPUT_SCHEMA)
    paths, origins = {name: [directory / f"{name}.parquet"] for name in outputs}, directory / "origins.parquet"
    tables = score_outputs(
        paths, {"t": ScoredTask(metric)}, {"t": summary}, judge, directory, 0, {("t", "test"): origins}
    )
    return {name: table.to_pandas() for name, table in tables._asdict().items()}


def reproduce_references(monkeypatch):
    monkeypatch.setattr(
        "cpift.evaluation.predict.run_teacher_forcing",
        lambda _, examples: ((example, np.ones(len(example.target_ids)), example.target_ids) for example in examples),
    )


def test_each_turn_is_predicted_as_if_it_ended_the_chat(tmp_path, model_and_chat):
    model, chat = model_and_chat
    summary = prepare_test_split(tmp_path, chat, [make_chat("hall"), make_chat("den")])
    turns = read_held_out_turns(tmp_path / "test.parquet", 100, 0)
    separate_turns = retokenize_turns(turns, tmp_path / "origins.parquet", chat, 1000)
    assert [turn.example.loss_mask.sum() for turn in separate_turns] == [turn.end - turn.start for turn in turns]
    actual, expected = (predict_turns(model, selection, 4) for selection in (turns, separate_turns))
    assert actual == [row | {"loss_sum": pytest.approx(row["loss_sum"], rel=1e-4)} for row in expected]
    predictions = score_rows(tmp_path, {"base": actual}, summary)["predictions"]
    assert predictions[["row", "chat", "turn", "prompt"]].to_numpy().tolist() == [
        [index + 1, index, turn, prompt]
        for index, room in enumerate(["hall", "den"])
        for turn, prompt in ((1, f"hi {room}"), (2, f"check {room}"), (4, "so?"))
    ]
    assert predictions["reference"][[0, 2]].tolist() == ["hello", "hall is lit"]


def test_turn_sample_is_seeded_and_omits_turns_seen_in_training(tmp_path, model_and_chat):
    records = [make_chat(f"room {number}", "good day") for number in range(10)]
    summary = prepare_test_split(tmp_path, model_and_chat[1], records)
    turns = read_held_out_turns(tmp_path / "test.parquet", 100, 0)
    other_chat = chat_format("llama3")
    texts = [
        other_chat.tokenizer.decode(turn.example.target_ids)
        for turn in retokenize_turns(turns, tmp_path / "origins.parquet", other_chat, 1000)
    ]
    assert all(f"room {index // 2}" in text for index, text in enumerate(texts))
    assert len(texts) == 20
    first, repeated, reseeded = (
        [(turn.example_index, turn.start) for turn in read_held_out_turns(tmp_path / "test.parquet", 7, seed)]
        for seed in (0, 0, 1)
    )
    assert first == repeated != reseeded
    assert len(first) == 7
    (sentence,) = describe_excluded_rows({"t": summary}, {("t", "test"): 7})
    is_row_per_turn = pq.read_metadata(tmp_path / "test.parquet").num_rows == 20
    assert ("13 over max_test_examples" if is_row_per_turn else "7 of 20 test turns sampled") in sentence


def test_call_in_the_middle_of_a_chat_is_scored_and_a_chat_is_one_unit(tmp_path, model_and_chat, monkeypatch):
    model, chat = model_and_chat
    summary = prepare_test_split(tmp_path, chat, [make_chat(f"room {number % 10}") for number in range(11)])
    reproduce_references(monkeypatch)
    correct = predict_turns(model, read_held_out_turns(tmp_path / "test.parquet", 100, 0), 200)
    swapped = [row | {"calls": correct[row["calls"] == "[]"]["calls"]} for row in correct]
    tables = score_rows(tmp_path, {"base": swapped, "final": correct}, summary)
    scores = tables["scores"].query("metric == 'tool_call'").set_index("model")
    assert scores[["value", "n"]].to_numpy().tolist() == [[0, 33], [1, 33]]
    # The Clopper-Pearson bound of 10 distinct chats is 0.69, and that of 33 turns is 0.89.
    assert scores.loc["final", "ci_low"] == pytest.approx(0.025**0.1, abs=0.03)
    assert tables["comparisons"].query("model == 'final' and task == 't'")["ci_low"].item() < 0.5
    assert count_call_outcomes(tables["predictions"])["t"] == [
        ("call expected: correct", 11, {"base": 0, "final": 11}),
        ("call expected: missing call", 11, {"base": 11, "final": 0}),
        ("no call expected: correct", 22, {"base": 0, "final": 22}),
        ("no call expected: unexpected call", 22, {"base": 22, "final": 0}),
    ]


def test_judge_receives_the_conversation_before_the_turn(tmp_path, model_and_chat, monkeypatch):
    model, chat = model_and_chat
    summary = prepare_test_split(tmp_path, chat, [record := make_chat("hall")])
    reproduce_references(monkeypatch)
    rows = predict_turns(model, read_held_out_turns(tmp_path / "test.parquet", 100, 0), 200)
    with start_judge_server() as server:
        server.script = {row["prediction"]: ["Rating: 10"] for row in rows}
        score_rows(tmp_path, {"base": rows}, summary, "judge", Judge(url=server.url, model="j", concurrency=1))
    material = json.loads(server.last_request["messages"][1]["content"])
    assert len(server.seen) == 3
    assert material["conversation"] == [*record["messages"][:5], assistant("skipped"), user("so?")]
    assert (material["tools"], material["question"], material["to_grade"]) == (TOOLS, "so?", "hall is lit")
