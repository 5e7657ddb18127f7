"""Conversion of records to token ids and loss masks."""

from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import GenerationConfig

from cpift.config import TaskData
from cpift.data.chat.conversation import RecordReader
from cpift.data.chat.response_parser import find_common_prefix
from cpift.data.chat.tokenization import ChatFormat, install_chat_template
from cpift.errors import UserError
from tiny import import_tiny_model, make_tokenizer

TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
THINKING = TURNS.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
OPENS_THINKING = TURNS.replace("assistant\n{% endif", "assistant\n<think>{% endif")
NO_TERMINATOR = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
)
ENDS_WITH_EOS = TURNS.replace("{% endif %}", "{% else %}</s>{% endif %}")


def render_with_loss_mask(record, template=None, task=None, **tokenizer_options):
    """Return each example of `record` as text, with its supervised tokens in brackets."""
    tokenizer = make_tokenizer(template=template, **tokenizer_options)
    install_chat_template(tokenizer, None)
    chat_format = ChatFormat(tokenizer)
    texts = []
    for example, _ in chat_format.encode_examples(
        chat_format.render_conversation(RecordReader(TaskData(name="t", **(task or {}))).parse_record(record))
    ):
        runs = groupby(zip(example.loss_mask, example.input_ids.tolist(), strict=True), key=lambda token: token[0])
        texts.append(
            "".join(
                ("[{}]" if is_supervised else "{}").format(tokenizer.decode([i for _, i in run]))
                for is_supervised, run in runs
            )
        )
    return texts


def make_chat_record(*texts):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]}


USER_HEADER, ASSISTANT_HEADER = "<|turn|>user\n", "<|turn|>assistant\n"


@pytest.mark.parametrize(
    ("template", "texts", "expected"),
    [
        (None, ["q", "a", "r", "b"], ["q\nAnswer:\n[a</s>]r\nAnswer:\n[b</s>]"]),
        (TURNS, ["same", "same"], [f"{USER_HEADER}same<|end|>\n{ASSISTANT_HEADER}[same<|end|>]"]),
        (TURNS, ["é", "\n日本"], [f"{USER_HEADER}é<|end|>\n{ASSISTANT_HEADER}[\n日本<|end|>]"]),
        (
            ENDS_WITH_EOS,
            ["q", "a", "r", "b"],
            [
                f"{USER_HEADER}q<|end|>\n{ASSISTANT_HEADER}[a<|end|>]\n{USER_HEADER}r<|end|>\n{ASSISTANT_HEADER}[b<|end|>]"
            ],
        ),
        (
            THINKING,
            ["q", "<think>x</think>a", "r", "b"],
            [
                f"{USER_HEADER}q<|end|>\n{ASSISTANT_HEADER}[<think>x</think>a<|end|>]",
                f"{USER_HEADER}q<|end|>\n{ASSISTANT_HEADER}a<|end|>\n{USER_HEADER}r<|end|>\n{ASSISTANT_HEADER}[b<|end|>]",
            ],
        ),
        (OPENS_THINKING, ["q", "<b>"], [f"{USER_HEADER}q<|end|>\n{ASSISTANT_HEADER}<think>[</think><b><|end|>]"]),
        (
            OPENS_THINKING,
            ["q", "<think>x</think>a"],
            [f"{USER_HEADER}q<|end|>\n{ASSISTANT_HEADER}<think>[x</think>a<|end|>]"],
        ),
        (NO_TERMINATOR, ["q", "a"], ["user: qassistant: [a</s>]"]),
    ],
)
def test_only_assistant_tokens_and_terminators_are_supervised(template, texts, expected):
    assert (
        render_with_loss_mask(make_chat_record(*texts), template and template.replace("}}\n{% endfor", "}}{% endfor"))
        == expected
    )


def test_the_terminator_is_supervised_when_it_is_also_the_pad_token():
    assert render_with_loss_mask(make_chat_record("q", "a"), pad_token="</s>") == ["q\nAnswer:\n[a</s>]"]


def test_the_saved_model_stops_at_the_end_of_a_turn(tmp_path):
    base = import_tiny_model(tmp_path, tokenizer=make_tokenizer(template=TURNS, pad_token="</s>"))
    assert GenerationConfig.from_pretrained(base).eos_token_id == [3, 1]


@pytest.mark.parametrize("template", [None, "{{ bos_token }}" + TURNS])
@pytest.mark.parametrize("record", [make_chat_record("q", "a"), {"text": "plain"}, {"text": "<s>plain</s>"}])
def test_example_has_exactly_one_bos(template, record):
    (text,) = render_with_loss_mask(record, template, adds_bos=True)
    assert text.startswith("<s>")
    assert text.count("<s>") == 1


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q\n\nx", "completion": "a"},
        {"prompt": [{"role": "user", "content": "q\n\nx"}], "completion": [{"role": "assistant", "content": "a"}]},
        {"question": "q\n\nx", "answer": "a", "unused": [1]},
        {"context": "q", "question": "x", "answer": "a"},
        {"instruction": "q", "input": "x", "output": "a", "text": "formatted elsewhere"},
        {"instruction": "q\n\nx", "input": None, "output": "a", "history": [], "system": ""},
        {"conversations": [{"from": "human", "value": "q\n\nx"}, {"from": "gpt", "value": "a"}], "tools": "[]"},
        make_chat_record(
            [{"type": "text", "text": "q\n\n"}, {"type": "text", "value": "x"}], [{"type": "text", "text": "a"}]
        ),
        make_chat_record("q\n\nx", "a", "a question that nobody answered"),
        {"messages": '[{"Role": "User", "Content": "q\\n\\nx"}, {"role": "assistant", "content": "a"}]'},
    ],
)
def test_known_record_formats_need_no_template(record):
    assert render_with_loss_mask(record) == ["q\n\nx\nAnswer:\n[a</s>]"]


def test_history_and_system_are_kept_and_zero_weight_turns_are_masked():
    alpaca = {"system": "s", "history": [["q", "a"]], "instruction": "r", "output": "b"}
    assert render_with_loss_mask(alpaca) == ["s\n\nq\nAnswer:\n[a</s>]r\nAnswer:\n[b</s>]"]
    record = make_chat_record("q", "a", "r", "b")
    in_prompt = {"prompt": record["messages"][:3], "completion": "b"}
    assert render_with_loss_mask(in_prompt) == ["q\nAnswer:\na</s>r\nAnswer:\n[b</s>]"]
    record["messages"][1]["weight"] = 0
    assert render_with_loss_mask(record) == render_with_loss_mask(in_prompt)


def test_tool_calls_are_the_same_from_openai_and_sharegpt():
    tool, call = {"name": "f"}, {"name": "f", "arguments": '{"x": 1}'}
    openai = make_chat_record("q", None, "", "a") | {"tools": [{"type": "function", "function": tool}]}
    openai["messages"][1]["tool_calls"] = [{"id": "1", "type": "function", "function": call}]
    openai["messages"][2] = {"role": "tool", "content": "2", "tool_call_id": "1"}
    turns = [
        ("human", "q"),
        ("function_call", '{"name": "f", "arguments": {"x": 1}}'),
        ("observation", "2"),
        ("gpt", "a"),
    ]
    sharegpt = {
        "conversations": [{"from": role, "value": content} for role, content in turns],
        "tools": '[{"name": "f"}]',
    }
    assert (
        render_with_loss_mask(openai)
        == render_with_loss_mask(sharegpt)
        == [
            'Tools: [{"type": "function", "function": {"name": "f"}}]\n\nq\n'
            'Answer:\n[Call: {"name": "f", "arguments": {"x": 1}}</s>]Result: 2\nAnswer:\n[a</s>]'
        ]
    )
    with pytest.raises(UserError, match="template would drop"):
        render_with_loss_mask(openai, TURNS)


@pytest.mark.parametrize(("answer", "first_index"), [(1, 0), ("2", 1), ("b", 0), ("two", 0)])
def test_options_are_lettered_and_the_answer_is_a_letter(answer, first_index):
    choices = {"options": "Options", "answer": "label", "first_index": first_index}
    record = {"q": "which?", "options": ["one", "two"], "label": answer}
    assert render_with_loss_mask(record, task={"prompt": "{q}\n{options}", "choices": choices}) == [
        "which?\nA. one\nB. two\nAnswer:\n[B</s>]"
    ]


def test_task_templates_substitute_text_without_evaluating_code():
    task = {"prompt": "{{literal}} {my column}", "completion": "{answers.text.0}"}
    record = {"my column": "{answers} {{ 7*7 }}", "answers": {"text": ["x"]}}
    assert render_with_loss_mask(record, task=task) == ["{literal} {answers} {{ 7*7 }}\nAnswer:\n[x</s>]"]
    with pytest.raises(UserError, match=r"the row has no field 'q\.__class__'"):
        render_with_loss_mask({"q": "x"}, task={"prompt": "{q.__class__}", "completion": "a"})


@given(st.lists(st.text("ab", max_size=4), min_size=1, max_size=4))
def test_find_common_prefix_returns_longest_prefix(texts):
    starts = (texts[0][:length] for length in range(4, -1, -1))
    assert find_common_prefix(texts) == next(start for start in starts if all(text.startswith(start) for text in texts))
