"""Parsing of record columns and message keys. No field may be dropped silently."""

import pytest

from cpift.data.answer_statistics import ReferenceAnswer, is_exact_match_suitable
from cpift.data.chat.conversation import RecordReader
from cpift.data.demo import generate_demo_records
from cpift.data.io.values import ClassLabelName
from cpift.errors import UserError
from preparing import (
    make_assistant_turn,
    make_prompt_records,
    make_task_data,
    make_user_turn,
    preprocess_task,
    read_conversations,
    write_records,
)

TEMPLATES = {"prompt": "{q}", "completion": "{a}"}
SYSTEM_MESSAGE = {"role": "system", "content": "Be brief."}


def parse_record(record, **task):
    return RecordReader(make_task_data(**task)).parse_record(record)


@pytest.mark.parametrize(
    ("record", "task", "messages"),
    [
        ({"passage": "P", "question": "q", "answer": "a"}, {}, [make_user_turn("P\n\nq"), make_assistant_turn("a")]),
        (
            {"system_prompt": "Be brief.", "prompt": "q", "response": "a"},
            {},
            [SYSTEM_MESSAGE, make_user_turn("q"), make_assistant_turn("a")],
        ),
        (
            {"system": "Be brief.", "q": "q", "a": "a"},
            TEMPLATES,
            [SYSTEM_MESSAGE, make_user_turn("q"), make_assistant_turn("a")],
        ),
        (
            {"system": "S", "a": "a"},
            {"prompt": "{system}", "completion": "{a}"},
            [make_user_turn("S"), make_assistant_turn("a")],
        ),
        (
            {"prompt": "q", "completion": {"é": [1, None]}},
            {},
            [make_user_turn("q"), make_assistant_turn('{"é": [1, null]}')],
        ),
        (
            {"prompt": "q", "completion": [{"from": "Oslo"}]},
            {},
            [make_user_turn("q"), make_assistant_turn('[{"from": "Oslo"}]')],
        ),
        ({"prompt": "q", "completion": []}, {}, [make_user_turn("q"), make_assistant_turn("[]")]),
        (
            {"article": "P", "prompt": "Shorten: P", "completion": "a"},
            {},
            [make_user_turn("Shorten: P"), make_assistant_turn("a")],
        ),
        ({"prompt": "q", "completion": make_assistant_turn("a")}, {}, [make_user_turn("q"), make_assistant_turn("a")]),
        (
            {"q": "q", "a": ["x", "y"], "image": "debian"},
            TEMPLATES,
            [make_user_turn("q"), make_assistant_turn('["x", "y"]')],
        ),
        (
            {"prompt": None, "completion": None, "question": "q", "answer": "a"},
            {},
            [make_user_turn("q"), make_assistant_turn("a")],
        ),
        (
            {"question": "q", "answer": "a", "options": None, "images": []},
            {},
            [make_user_turn("q"), make_assistant_turn("a")],
        ),
    ],
)
def test_known_columns_are_parsed_into_messages(record, task, messages):
    assert parse_record(record, **task).messages == messages


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (make_assistant_turn("on", reasoning="hm"), make_assistant_turn("on", reasoning_content="hm")),
        (make_assistant_turn("on", thinking="hm"), make_assistant_turn("on", reasoning_content="hm")),
        (
            make_assistant_turn([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "on"}]),
            make_assistant_turn("on", reasoning_content="hm"),
        ),
        (
            make_assistant_turn([{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, "on"]),
            make_assistant_turn("on", reasoning_content="hm"),
        ),
        ({"role": "ipython", "content": "lit"}, {"role": "tool", "content": "lit"}),
        ({"role": "tool", "content": {"type": "lamp"}}, {"role": "tool", "content": '{"type": "lamp"}'}),
        ({"role": "tool", "content": [{"lit": 1}]}, {"role": "tool", "content": '[{"lit": 1}]'}),
    ],
)
def test_message_formats_are_normalized(turn, message):
    assert parse_record({"messages": [make_user_turn("q"), turn]}).messages[1] == message


@pytest.mark.parametrize("flag", [{"loss": False}, {"train": False}, {"weight": "0"}, {"masked": True}])
def test_masked_turn_is_not_supervised(flag):
    turns = [
        make_user_turn("q"),
        make_assistant_turn("WRONG", **flag),
        make_user_turn("again"),
        make_assistant_turn("on", loss=True, masked=False),
    ]
    assert parse_record({"messages": turns}).supervised == [3]


@pytest.mark.parametrize(
    ("record", "task", "message"),
    [
        *(({"text": "t", name: "x"}, {}, f"'{name}' would be ignored") for name in ("intent", "completion", "mood")),
        ({"messages": [make_user_turn("q"), make_assistant_turn("a")], "images": ["1"]}, {}, "only text .* 'images'"),
        ({"messages": [make_user_turn("q", images=["1"]), make_assistant_turn("a")]}, {}, "only text .* 'images'"),
        ({"q": "q", "a": "a", "image_path": "1.png"}, TEMPLATES, "only text .* 'image_path'"),
        ({"question": "q", "answer": "a", "scan": {"bytes": b"1", "path": None}}, {}, "only text .* 'scan'"),
        ({"prompt": "q", "completion": "a", "label": "FALSE"}, {}, "preference data"),
    ],
)
def test_record_with_unused_answer_or_image_is_rejected(record, task, message):
    with pytest.raises(UserError, match=message):
        parse_record(record, **task)


def test_text_column_is_plain_text_with_metadata_or_explicit_template():
    assert parse_record({"text": "t", "doc_id": 1, "url": "u", "label": None}).text == "t"
    assert parse_record({"text": "t", "intent": "x"}, completion="{text}").text == "t"


def test_summary_lists_every_unused_column(tmp_path):
    unusual_record = {
        "messages": [SYSTEM_MESSAGE, make_user_turn("q", mood="sad"), make_assistant_turn("a")],
        "system": "other",
        "empty": None,
    }
    task = preprocess_task(
        tmp_path,
        write_records(
            tmp_path / "t.jsonl",
            [*make_prompt_records(range(5)), unusual_record, make_prompt_records("x")[0] | {"Topic\x1b": 1}],
        ),
    )
    assert task.summary["unused_columns"] == ["mood (in messages)", "system", "topic\x1b"]
    assert "unused columns: mood (in messages), system, topic\\x1b" in task.terminal_output


def read_answer_letters(tmp_path, rows, **choices):
    file = write_records(
        tmp_path / "t.jsonl", [{"options": list(options), "answer": answer} for options, answer in rows]
    )
    parsed = read_conversations(file, prompt="{options}", choices={"options": "options", "answer": "answer", **choices})
    return "".join(conversation.messages[1]["content"] for conversation in parsed)


@pytest.mark.parametrize(
    ("rows", "choices", "expected"),
    [
        ([("123", "1"), ("789", "9")], {}, "AC"),  # Option text, because 9 is not a valid index.
        ([("123", 1), ("789", 0)], {}, "BA"),  # Indices, because 0 is not an option's text.
        ([("BAC", "A"), ("xyz", "z")], {}, "BC"),
        ([("BAC", "A"), ("xyz", "c")], {}, "AC"),
        ([("123", 1), ("321", 2)], {"first_index": 0}, "BC"),
        ([("xy", 1), ("xy", "A"), ("xy", "y")], {"first_index": 0}, "BAB"),
        ([("wxyz", "A"), ("wxyz", "2"), ("2143", "4"), ("2143", "1")], {"first_index": 1}, "ABDA"),
        ([("xy", -1), ("xy", None), ("xy", 1.0)], {}, "B"),
    ],
)
def test_answer_notation_is_inferred_from_whole_file(tmp_path, rows, choices, expected):
    assert read_answer_letters(tmp_path, rows, **choices) == expected


@pytest.mark.parametrize("rows", [[("123", 1), ("321", 2)], [("BAC", "A")], [("123", 1), ("xy", 0), ("xy", "y")]])
def test_ambiguous_choice_answers_are_rejected(tmp_path, rows):
    with pytest.raises(UserError, match=r"row 1: the answer '.' is ambiguous"):
        read_answer_letters(tmp_path, rows)


@pytest.mark.parametrize("other_answer", ["A", "x"])
@pytest.mark.parametrize("number", ["2", 2, 2.0, "3"])
def test_numbers_among_other_notations_need_first_index(tmp_path, other_answer, number):
    with pytest.raises(UserError, match=r"row 3: .* from 0 or from 1\. Set `choices\.first_index`"):
        read_answer_letters(tmp_path, [("xyz", other_answer), ("xyz", "y"), ("xyz", number), ("xyz", 1)])


@pytest.mark.parametrize(("label", "letter"), [(ClassLabelName("1", 0), "A"), (ClassLabelName("y", 0), "B")])
def test_class_label_selects_option_by_text_then_by_index(label, letter):
    task = {"prompt": "{o}", "choices": {"options": "o", "answer": "a"}}
    assert parse_record({"o": ["x", "y"], "a": label}, **task).messages[1]["content"] == letter


@pytest.mark.parametrize(
    ("prompt", "answer", "exact"),
    [
        ("ticket {}", "We are sorry, and will send the money back to you.", True),
        ("sum {}", "{} / 5", True),
        ("say {}", "K R IH S P AH N {}", True),
        ("parse {}", "give.agent(x_{}, Ada) AND cake(x_3)", True),
        ("book it for the day after next, at {}", "date: the day after next; time: {}", True),
        ("extract {}", '{{"note": "call her back in the morning", "id": {}}}', True),
        ("describe {}", "Number {} is a cheap pub by the river.", False),
        ("describe {}", "Номер {} это дешёвый паб у реки.", False),
        ("describe {}", "{}号是河边一家便宜的酒馆。", False),
        ("write {}", "def f():\n    return {}", False),
        ("count {}", "{} " + "1 " * 99, False),
    ],
)
def test_exact_match_is_not_selected_for_free_text(prompt, answer, exact):
    references = [ReferenceAnswer(prompt.format(n), answer.format(n), len(answer) // 3) for n in range(20)]
    assert is_exact_match_suitable(references * 3) == exact


@pytest.mark.parametrize("name", ["dates", "times", "contacts", "tickets"])
def test_demo_tasks_use_exact_match(name):
    assert is_exact_match_suitable([ReferenceAnswer(*row.values(), 9) for row in generate_demo_records(name, 240, 0)])


def test_answer_length_is_measured_before_truncation(tmp_path):
    rows = [{"prompt": f"{n}", "completion": f"{n}" + "1" * 199} for n in range(9)]
    summary = preprocess_task(tmp_path, write_records(tmp_path / "t.jsonl", rows), max_length=20).summary
    assert summary["splits"]["train"]["longest"] == 20
    assert 201 <= summary["longest_answer"] <= 202  # Includes the end-of-turn token, and possibly a space.
    assert not summary["short_answers"]
