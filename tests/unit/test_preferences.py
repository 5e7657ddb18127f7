"""Training on the chosen answers of preference data."""

import json

import pytest

from cpift.errors import UserError
from preparing import read_conversations, write_records
from templates_helpers import assistant, user

HISTORY = [user("hi"), assistant("hello"), user("lamp?")]
TRANSCRIPT = "\n\nHuman: hi\n\nAssistant: hello\n\nHuman: lamp?\n\nAssistant: "


@pytest.mark.parametrize(
    ("record", "history"),
    [
        ({"prompt": "lamp?", "chosen": "on", "rejected": "off"}, HISTORY[2:]),
        ({"instruction": "lamp?", "input": "", "chosen": "on", "rejected": ""}, HISTORY[2:]),
        (
            {"system": "s", "question": "lamp?", "chosen": "on", "rejected": "off"},
            [{"role": "system", "content": "s"}, HISTORY[2]],
        ),
        ({"prompt": HISTORY, "chosen": [assistant("on")], "rejected": [assistant("off")]}, HISTORY),
        ({"conversations": HISTORY, "chosen": {"from": "gpt", "value": "on"}, "rejected": assistant("off")}, HISTORY),
        ({"messages": json.dumps(HISTORY), "chosen": json.dumps(assistant("on")), "rejected": "off"}, HISTORY),
        ({"prompt": "hi", "chosen": [*HISTORY, assistant("on")], "rejected": [*HISTORY, assistant("off")]}, HISTORY),
        ({"chosen": TRANSCRIPT + "on", "rejected": TRANSCRIPT + "off"}, HISTORY),
        ({"prompt": TRANSCRIPT, "chosen": "on", "rejected": "off"}, [user(TRANSCRIPT)]),
    ],
)
def test_only_the_chosen_answer_is_supervised(tmp_path, record, history):
    (conversation,) = read_conversations(write_records(tmp_path / "pairs.jsonl", [record]), preference="chosen")
    assert conversation.messages == [*history, assistant("on")]
    assert conversation.supervised == [len(history)]


def test_undesirable_and_empty_answers_are_dropped(tmp_path):
    records = [{"prompt": "q", "completion": answer, "label": answer == "on"} for answer in ("on", "off")]
    path = write_records(tmp_path / "rows.jsonl", [*records, {"prompt": "q", "chosen": "", "rejected": "off"}])
    assert [row.messages for row in read_conversations(path, preference="chosen")] == [[user("q"), assistant("on")]]


def test_errors_name_the_remedy(tmp_path):
    path = write_records(tmp_path / "pairs.jsonl", [{"chosen": "on", "rejected": "off"}])
    with pytest.raises(UserError, match="add `preference: chosen` to the task"):
        read_conversations(path)
    with pytest.raises(UserError, match="row 1: the preference pair has no prompt"):
        read_conversations(path, preference="chosen")
