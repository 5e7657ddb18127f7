"""Parsing tool calls in each template's syntax, and matching them by BFCL's rules."""

import json

import pytest

from chat_families import FAMILIES, make_bpe_tokenizer
from cpift.config.metrics import resolve_metrics
from cpift.data.chat.builtin_templates import BUILTIN_TEMPLATES
from cpift.data.chat.tokenization import PLAIN_TEMPLATE, ChatFormat
from cpift.errors import UserError
from cpift.evaluation.metrics.tool_calls import find_call_error
from templates_helpers import TOOLS, assistant, conversation, responses, user

CHATML = BUILTIN_TEMPLATES["chatml"]


def make_template(call, opening="", closing=""):
    """Return a template that renders each tool call `c` as the Jinja source `call`."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role + ':' + m.content }}"
        f"{{% if m.tool_calls %}}{opening}{{% for c in m.tool_calls | map(attribute='function') %}}{call}{{% endfor %}}"
        f"{closing}{{% endif %}}<|end|>{{% endfor %}}{{% if add_generation_prompt %}}<|turn|>assistant:{{% endif %}}"
    )


def render_arguments(item):
    return (
        "{% for k, v in c.arguments.items() %}"
        + item.replace("V", "{{ v if v is string else v | tojson }}")
        + "{% endfor %}"
    )


TEMPLATES = {name: family.template for name, family in FAMILIES.items() if "tools" not in family.unsupported_features}
TEMPLATES |= {
    "plain": PLAIN_TEMPLATE,
    "chatml": CHATML.read_source(),
    "chatml-response-template": CHATML.read_source(),
    "list": make_template("{{ c | tojson }}{{ ', ' if not loop.last }}", "[TOOL_CALLS][", "]"),
    "name-first": make_template("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"),
    "python": make_template(
        "{{ c.name }}({% for k, v in c.arguments.items() %}{{ k + '=' + v | tojson }}{{ ', ' if not loop.last }}"
        "{% endfor %}){{ ', ' if not loop.last }}",
        "[",
        "]",
    ),
    "custom-quotes": make_template(
        "<call>call:{{ c.name + '{' }}{% for k, v in c.arguments.items() %}{{ k }}:"
        "{{ '<q>' + v + '<q>' if v is string else v | tojson }}{{ ',' if not loop.last }}{% endfor %}}</call>"
    ),
    "xml": make_template(
        "<call>\n<function={{ c.name }}>\n"
        + render_arguments("<parameter={{ k }}>\nV\n</parameter>\n")
        + "</function>\n</call>"
    ),
    "key-value": make_template(
        "<call>{{ c.name }}" + render_arguments("<key>{{ k }}</key><value>V</value>") + "</call>", "<calls>", "</calls>"
    ),
}


def make_chat(name):
    tokenizer = make_bpe_tokenizer(TEMPLATES[name])
    tokenizer.response_template = CHATML.response_template if name.endswith("response-template") else None
    return ChatFormat(tokenizer)


def make_call(name="book", **arguments):
    return {"name": name, "arguments": arguments}


def parse_answer(chat, answer):
    ((prompt, response),) = responses(chat, conversation(user("q"), answer, tools=TOOLS))
    return json.loads(chat.tool_call_parser.serialize_calls(*chat.response_format.decode_exchange(prompt, response)))


@pytest.mark.parametrize("name", TEMPLATES)
def test_rendered_calls_are_recovered(name):
    chat = make_chat(name)
    calls = [
        make_call("hotel.book", city='"é" {x} </s>', nights=2, code="7", rooms=[{"bath": True}]),
        make_call("ping"),
    ]
    has_parallel_calls = name not in FAMILIES or "parallel-calls" not in FAMILIES[name].unsupported_features
    for expected in [calls[:1], calls[1:], *[calls] * has_parallel_calls]:
        answer = assistant("", tool_calls=[{"type": "function", "function": call} for call in expected])
        actual = parse_answer(chat, answer)
        assert find_call_error(actual, expected, []) is None
        assert (actual == expected) == (name not in ("xml", "key-value"))
    assert parse_answer(chat, assistant('{"name": "Ada"} is JSON')) == []


@pytest.mark.parametrize("name", ["chatml", "chatml-response-template"])
@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ('Sure.<tool_call>{"arguments":{},"name":"f"}</tool_call>', [make_call("f")]),
        ('<think><tool_call>{"name": "f", "arguments": {}}</tool_call></think>No.', []),
        ('{"name": "f", "arguments": {}}', []),
        ('<tool_call>{"name": "f", "arguments": {}}}</tool_call>', None),
        ('<tool_call>{"name": "f", "arguments": {"a": ', None),
        ('<tool_call>{"name": "f", "arguments": [1]}</tool_call>', None),
        ("<tool_call>7</tool_call>", None),
        pytest.param("<tool_call>" + "[" * 100_000, None, id="deep nesting"),
    ],
)
def test_generated_text_is_parsed_strictly(name, response, expected):
    assert json.loads(make_chat(name).tool_call_parser.serialize_calls("<|im_start|>assistant\n", response)) == expected


PROPERTIES = {
    "city": {"type": "string"},
    "nights": {"type": "integer"},
    "budget": {"type": "number"},
    "pets": {"type": "boolean", "default": False},
    "unit": {"type": "string", "default": "EUR"},
}
FUNCTIONS = [{"name": "book", "parameters": {"properties": PROPERTIES, "required": ["city"]}}]
ARGUMENTS = {
    "city": "New York",
    "nights": 1,
    "budget": 90.0,
    "pets": False,
    "guests": [{"name": "Ada L."}, {"name": "Bo"}],
}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"city": "new-york"}, None),
        ({"budget": 90}, None),
        ({"pets": None}, None),
        ({"unit": "eur"}, None),
        ({"guests": [{"name": "ada l"}, {"name": "BO"}]}, None),
        ({"guests": [{"name": "Bo"}, {"name": "Ada L."}]}, "wrong_value"),
        ({"city": "York"}, "wrong_value"),
        ({"nights": 1.0}, "wrong_type"),
        ({"nights": "1"}, "wrong_type"),
        ({"nights": True}, "wrong_type"),
        ({"city": None}, "missing_argument"),
        ({"nights": None}, "missing_argument"),
        ({"unit": "USD"}, "unexpected_argument"),
        ({"floor": 3}, "unexpected_argument"),
    ],
)
def test_arguments_follow_bfcl_rules(changes, expected):
    arguments = {name: value for name, value in (ARGUMENTS | changes).items() if value is not None}
    assert find_call_error([make_call(**arguments)], [make_call(**ARGUMENTS)], FUNCTIONS) == expected


def test_calls_match_in_any_order_and_each_only_once():
    oslo, rome, ping = make_call(city="Oslo"), make_call(city="Rome"), make_call("ping")
    cases = [([ping, rome, oslo], None), ([oslo, oslo, ping], "wrong_value"), ([oslo, ping, ping], "wrong_function")]
    cases += [([oslo], "wrong_call_count"), ([], "missing_call"), (None, "malformed_call")]
    assert [find_call_error(calls, [oslo, rome, ping], FUNCTIONS) for calls, _ in cases] == [kind for _, kind in cases]
    assert [find_call_error(calls, [], FUNCTIONS) for calls in ([], [ping])] == [None, "unexpected_call"]


def test_auto_adds_tool_call_only_if_calls_exist_and_can_be_parsed():
    summary = {"short_answers": False}
    assert resolve_metrics(["auto"], summary) == ["token_accuracy"]
    assert resolve_metrics(["auto"], summary | {"tool_call_fraction": 0.3}) == ["tool_call", "token_accuracy"]
    assert resolve_metrics(["auto"], summary | {"tool_call_fraction": 0.01}) == ["token_accuracy", "tool_call"]
    assert not ChatFormat(
        make_bpe_tokenizer(make_template("{{ c.arguments }}{{ c.name }}"))
    ).tool_call_parser.is_available
    summary |= {"tool_call_fraction": 0.3, "parses_tool_calls": False}
    assert resolve_metrics(["auto"], summary) == ["token_accuracy"]
    with pytest.raises(UserError, match="chat_template: chatml"):
        resolve_metrics(["tool_call"], summary)
