"""Predictions on held-out tables."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from chat_families import FAMILIES, make_bpe_tokenizer
from cpift.data.chat.tokenization import ChatFormat
from cpift.data.dataset import HELD_OUT_SCHEMA
from cpift.data.held_out_turns import read_held_out_turns
from cpift.evaluation.predict import HeldOutTask, predict_held_out_rows
from cpift.evaluation.scoring import OUTPUT_SCHEMA
from cpift.utils.parquet import write_table
from templates_helpers import THINKS, TOOLS, assistant, call, conversation, result, user


def write_held_out(path, chat, conversations, max_length=1000):
    rendered = [example for dialog in conversations for example in chat.render_conversation(dialog)]
    rows = [
        {
            "input_ids": example.input_ids[:max_length],
            "loss_mask": example.loss_mask[:max_length],
            "prompt": text.answers[-1].prompt,
            "reference": text.answers[-1].reference,
            "answer_start": starts[-1],
        }
        for text, (example, starts) in zip(rendered, chat.encode_examples(rendered), strict=True)
    ]
    write_table(path, rows, HELD_OUT_SCHEMA)
    return path


def make_task(table, max_new_tokens=200, max_examples=100):
    return HeldOutTask("lamps", {"test": read_held_out_turns(table, max_examples, 0)}, max_new_tokens)


def import_base_model(directory, family):
    tokenizer = make_bpe_tokenizer(FAMILIES[family].template)
    base = tiny.import_tiny_model(
        directory, tokenizer=tokenizer, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id
    )
    return base, ChatFormat(tokenizer)


@pytest.mark.parametrize("family", ["qwen3", "nemotron", "glm", "gpt-oss", "r1"])
def test_prediction_equals_reference_when_model_reproduces_supervised_tokens(tmp_path, monkeypatch, family):
    base, chat = import_base_model(tmp_path, family)
    conversations = [
        conversation(user("q"), assistant("on")),
        conversation(user("q"), THINKS),
        conversation(user("q"), assistant("<think>it glows</think>on")),
        conversation(user("q"), assistant("allume\u0301")),  # the tokenizer composes the accent
        conversation(user("q"), assistant("", tool_calls=[call("hall")], reasoning_content="hm"), tools=TOOLS),
        conversation(user("q"), assistant("", tool_calls=[call("hall")]), result("lit"), THINKS, tools=TOOLS),
    ]
    monkeypatch.setattr(
        "cpift.evaluation.predict.run_teacher_forcing",
        lambda _, examples: ((example, np.zeros(len(example.target_ids)), example.target_ids) for example in examples),
    )
    rows = predict_held_out_rows(
        tiny.load_model(base), [make_task(write_held_out(tmp_path / "test.parquet", chat, conversations))]
    )
    predictions = [row["prediction"] for row in rows]
    assert predictions == [row["reference"] for row in rows]
    assert predictions[:4] == ["on", "on", "on", "allum\u00e9"]
    assert "hall" in predictions[4]
    assert "hm" not in predictions[4]
    assert predictions[-1] == "on"


@pytest.fixture(scope="module")
def untrained_model(tmp_path_factory):
    base, chat = import_base_model(tmp_path_factory.mktemp("phi"), "phi")
    return tiny.load_model(base), base, chat


def test_prediction_matches_transformers_generate(tmp_path, untrained_model):
    model, base, chat = untrained_model
    table = write_held_out(tmp_path / "test.parquet", chat, [conversation(user("lamp"), assistant("on"))])
    (row,) = predict_held_out_rows(model, [make_task(table, max_new_tokens=6)])
    prompt = chat.tokenizer.apply_chat_template([user("lamp")], add_generation_prompt=True)["input_ids"]
    generated_ids = AutoModelForCausalLM.from_pretrained(base).generate(torch.tensor([prompt]), max_new_tokens=6)
    assert row["prediction"] == chat.tokenizer.decode(generated_ids[0, len(prompt) :], skip_special_tokens=True).strip()
    assert (row["reference"], row["tokens"]) == ("on", 2)


def test_truncated_answer_keeps_full_reference(tmp_path, untrained_model):
    model, _, chat = untrained_model
    table = write_held_out(tmp_path / "test.parquet", chat, [conversation(user("q"), assistant("a" * 50))], 30)
    assert predict_held_out_rows(model, [make_task(table, max_new_tokens=2)])[0]["reference"] == "a" * 50


def test_empty_table_yields_no_rows_and_generation_can_be_skipped(tmp_path, untrained_model):
    model, _, chat = untrained_model
    empty = write_held_out(tmp_path / "empty.parquet", chat, [])
    assert predict_held_out_rows(model, [make_task(empty)]) == []
    conversations = [conversation(user(f"lamp {n}"), assistant("on")) for n in range(5)]
    table = write_held_out(tmp_path / "test.parquet", chat, conversations)
    rows = predict_held_out_rows(model, [make_task(empty), make_task(table, max_new_tokens=None, max_examples=3)])
    assert pa.Table.from_pylist(rows, OUTPUT_SCHEMA).to_pylist() == rows
    assert [row["prediction"] for row in rows] == [None] * 3
    assert all(row["loss_sum"] > 0 for row in rows)
