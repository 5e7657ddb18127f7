"""Training tokens match inference-time prompts under the chat template of every model family."""

import json
from contextlib import suppress
from datetime import datetime
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chat_families import FAMILIES, make_bpe_tokenizer
from cpift.data.chat.tokenization import ChatFormat, install_chat_template
from cpift.errors import UserError
from templates_helpers import (
    RESPONSE_TEMPLATE,
    THINKS,
    TOOLS,
    assistant,
    call,
    chat_format,
    conversation,
    responses,
    result,
    user,
)


def patch_current_date(*day):
    return patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: datetime(*day)))


def decode_responses(chat, dialogue):
    return [tuple(map(chat.tokenizer.decode, pair)) for pair in responses(chat, dialogue)]


def split_reasoning_and_content(message):
    head, _, answer_text = message["content"].rpartition("</think>")
    return (message.get("reasoning_content") or head.removeprefix("<think>")).strip(), answer_text.strip()


def adapt_message(family, message):
    """Convert `message` to the format that a client would send to the template of `family`."""
    if message["role"] != "assistant":
        return message
    reasoning, answer_text = split_reasoning_and_content(message)[0], message["content"].rpartition("</think>")[2]
    answer_text = answer_text.lstrip("\n") if "</think>" in message["content"] else answer_text
    if family == "gpt-oss":
        return {**message, "content": answer_text, "thinking": reasoning}
    if family == "mistral-reasoning" and reasoning:
        return assistant([{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": answer_text}])
    if family == "r1" and (calls := message.get("tool_calls")):
        arguments = (json.dumps(c["function"]["arguments"], ensure_ascii=False) for c in calls)
        return {**message, "tool_calls": [{"function": {"name": "look", "arguments": text}} for text in arguments]}
    return message


def get_conversation_features(dialogue):
    calls = [(m["content"], m["tool_calls"]) for m in dialogue.messages if "tool_calls" in m]
    features = {
        "system": dialogue.messages[0]["role"] == "system",
        "tools": dialogue.tools,
        "reasoning": any(split_reasoning_and_content(dialogue.messages[turn])[0] for turn in dialogue.supervised),
        "parallel-calls": any(len(turn_calls) > 1 for _, turn_calls in calls),
        "text-with-call": any(content for content, _ in calls),
    }
    return {name for name, present in features.items() if present}


@st.composite
def draw_conversation(draw):
    # Only non-assistant messages contain ¿, and only reasoning contains §.
    words = st.lists(st.sampled_from(["on", " ", "\n", "<b>", '"', "é", "日本", "7"]), max_size=3).map("".join)
    sometimes = st.sampled_from([False, False, True])
    has_tools, reasoning_format = draw(sometimes), draw(st.sampled_from(["", "field", "inline"]))

    def draw_answer(content, **fields):
        if not reasoning_format or draw(sometimes):
            return assistant(content, **fields)
        reasoning = f"§{draw(words)}§"
        if reasoning_format == "inline" and not fields:
            return assistant(f"<think>{draw(st.sampled_from(['', chr(10)]))}{reasoning}</think>{content}")
        return assistant(content, reasoning_content=reasoning, **fields)

    messages = [{"role": "system", "content": "¿Be brief."}] if draw(sometimes) else []
    for _ in range(draw(st.integers(1, 3))):
        messages.append(user(f"{draw(words)}¿{draw(words)}"))
        if has_tools and draw(st.booleans()):
            ids = ["abcde1234", "fghij5678"][: 1 + draw(sometimes)]
            messages.append(draw_answer("Looking." * draw(sometimes), tool_calls=[call(f"r-{id}", id) for id in ids]))
            messages += [result(f"¿lit {id}", id) for id in ids]
        messages.append(draw_answer(f"{draw(words)}on{draw(words)}"))
    return conversation(*messages, tools=TOOLS if has_tools else None)


def assert_matches_inference(chat, dialogue, adapt):
    spans = responses(chat, dialogue)
    assert len(spans) == len(dialogue.supervised)
    references = [answer.reference for example in chat.render_conversation(dialogue) for answer in example.answers]
    for turn, (prompt, response), reference in zip(dialogue.supervised, spans, references, strict=True):
        history, answer = [adapt(message) for message in dialogue.messages[:turn]], dialogue.messages[turn]
        with patch_current_date(2024, 7, 26):
            inference_inputs = chat.tokenizer.apply_chat_template(
                history, tools=dialogue.tools, add_generation_prompt=True
            )
        assert prompt == inference_inputs["input_ids"]
        assert [token in chat.stop_token_ids for token in response] == [False] * (len(response) - 1) + [True]
        reasoning, answer_text = split_reasoning_and_content(answer)
        supervised = chat.tokenizer.decode(response)
        parsed = chat.response_format.parse_response_ids(prompt, response[:-1])
        assert "¿" not in supervised
        assert reasoning in supervised
        assert parsed == reference.strip()
        if calls := answer.get("tool_calls"):
            assert all(c["function"]["arguments"]["room"] in parsed for c in calls)
            assert answer_text in supervised
            assert "§" not in parsed
        else:
            assert parsed == answer_text


@pytest.mark.parametrize("family", [None, *FAMILIES])
@settings(max_examples=50)
@given(dialogue=draw_conversation(), sentencepiece=st.booleans())
def test_prompts_match_inference_and_answers_round_trip(family, dialogue, sentencepiece):
    chat = chat_format(family, sentencepiece)
    if family and FAMILIES[family].unsupported_features & get_conversation_features(dialogue):
        with pytest.raises(UserError, match=r"`chat_template[`:]"):
            chat.render_conversation(dialogue)
    else:
        assert_matches_inference(chat, dialogue, lambda message: adapt_message(family, message))


@pytest.mark.parametrize("family", [None, *FAMILIES])
@settings(max_examples=10)
@given(dialogues=st.lists(draw_conversation(), min_size=2, max_size=3), sentencepiece=st.booleans())
def test_batched_encoding_matches_single_encoding(family, dialogues, sentencepiece):
    chat, rendered = chat_format(family, sentencepiece), []
    for dialogue in dialogues:
        with suppress(UserError):
            rendered += chat.render_conversation(dialogue.with_system_prompt("Answer in one word. " * 3))
    for rendered_example, (example, starts) in zip(rendered, chat.encode_examples(rendered), strict=True):
        ((alone, starts_alone),) = chat.encode_examples([rendered_example])
        assert (example.input_ids.tolist(), example.loss_mask.tolist()) == (
            alone.input_ids.tolist(),
            alone.loss_mask.tolist(),
        )
        assert starts == starts_alone


def test_system_prompt_rendered_in_last_user_turn_is_in_every_context():
    dialogue = conversation({"role": "system", "content": "s"}, user("q"), assistant("a"), user("r"), assistant("b"))
    assert decode_responses(chat_format("mistral"), dialogue) == [
        ("<s>[INST]s\n\nq[/INST]", "a</s>"),
        ("<s>[INST]q[/INST]a</s>[INST]s\n\nr[/INST]", "b</s>"),
    ]


@pytest.mark.parametrize(
    ("family", "answer", "expected"),
    [
        ("r1", THINKS, "it glows\n</think>\n\non</s>"),
        ("r1", assistant("<think>it glows</think>on"), "it glows\n</think>\n\non</s>"),
        ("r1", assistant("it glows</think>on"), "it glows\n</think>\n\non</s>"),
        ("r1", assistant("on"), "\n</think>\n\non</s>"),
        ("nemotron", assistant("on"), "\n</think>\non<|end|>"),
        ("qwen3", assistant("on"), "<think>\n\n</think>\n\non<|end|>"),
        ("phi", THINKS, "<think>\nit glows\n</think>\n\non<|end|>"),
        ("phi", assistant("<think>it glows</think>on"), "<think>it glows</think>on<|end|>"),
        ("mistral-reasoning", THINKS, "[THINK]it glows[/THINK]on</s>"),
        (
            "gpt-oss",
            assistant("<think>it glows</think>on"),
            "<|channel|>analysis<|message|>it glows<|end|><|start|>assistant<|channel|>final<|message|>on</s>",
        ),
    ],
)
def test_reasoning_is_supervised_in_template_format(family, answer, expected):
    ((_, response),) = decode_responses(chat_format(family), conversation(user("q"), answer))
    assert response == expected


@pytest.mark.parametrize(
    ("family", "messages", "tools", "cause"),
    [
        ("gemma", [{"role": "system", "content": "s"}, user("q"), assistant("a")], None, "system turn.*in a user turn"),
        ("gemma", [user("q"), user("r"), assistant("a")], None, "take turns"),
        (
            "phi",
            [user("split"), assistant("looking"), result("lit"), assistant("on")],
            None,
            "drop the row's tool result",
        ),
        ("phi", [user("q"), assistant("a")], TOOLS, "drop the row's list of tools"),
        ("phi", [user("q"), assistant("", tool_calls=[call("hall")])], None, "drop the row's tool call"),
        (
            "gpt-oss",
            [user("q"), assistant("", tool_calls=[call("a"), call("b")])],
            None,
            "drop the row's second tool call",
        ),
        (
            "mistral",
            [user("q"), assistant("a", tool_calls=[call("a")])],
            None,
            "drop the row's text beside a tool call",
        ),
        (
            "mistral",
            [user("q"), {"role": "system", "content": "s"}, assistant("a")],
            None,
            "drop the row's system prompt",
        ),
        ("qwen3-thinking-off", [user("q"), THINKS], None, "reasoning, which the model's chat template turns off"),
    ],
)
def test_unrenderable_content_is_rejected_with_cause_and_remedy(family, messages, tools, cause):
    with pytest.raises(UserError, match=rf"{cause}.*`chat_template[`:]"):
        chat_format(family).render_conversation(conversation(*messages, tools=tools))


def test_generation_does_not_stop_at_a_token_that_also_ends_reasoning():
    template = FAMILIES["gpt-oss"].template.replace("eos_token if final", "'<|end|><|done|>' if final")
    chat = ChatFormat(make_bpe_tokenizer(template, special=["<|done|>"]))
    assert chat.tokenizer.convert_ids_to_tokens(chat.stop_token_ids) == ["<|done|>", "<|call|>", "</s>"]
    assert_matches_inference(chat, conversation(user("q"), THINKS), lambda message: message)


def test_tool_call_prefix_is_not_detected_as_reasoning_delimiter():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    chat = ChatFormat(make_bpe_tokenizer(template))
    ((_, response),) = decode_responses(chat, conversation(user("¿"), assistant("7", reasoning_content="§")))
    assert "name" not in response
    assert response.index("§") < response.index("7")


def test_tool_calls_without_valid_ids_get_generated_ids():
    calls = assistant("", tool_calls=[call("a", None), call("b", "call_7")])
    dialogue = conversation(user("q"), calls, result("second", "call_7"), result("first", None), assistant("on"))
    assert "call00002second[/RESULT][RESULT]call00001first" in decode_responses(chat_format("mistral"), dialogue)[-1][0]


@pytest.mark.parametrize(("family", "date"), [("llama3", "26 Jul 2024"), ("gpt-oss", "2024-07-26")])
def test_tokens_do_not_depend_on_current_date(family, date):
    dialogue = conversation(user("q"), assistant("a"))
    with patch_current_date(2030, 1, 2):
        first = decode_responses(chat_format(family), dialogue)
    with patch_current_date(2031, 3, 4):
        assert decode_responses(chat_format(family), dialogue) == first
    assert date in first[0][0]


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_an_answer_under_the_default_template_starts_with_no_space(sentencepiece):
    chat = chat_format(None, sentencepiece)
    ((prompt, response),) = responses(chat, conversation(user("q"), assistant("on")))
    assert chat.tokenizer.decode(prompt + response) == "q\nAnswer:\non</s>"
    assert chat.tokenizer.convert_ids_to_tokens(response) == ["on", "</s>"]


def make_long_chat(exchanges):
    turns = ((user(f"lamp {n}"), assistant(f"on {n}")) for n in range(exchanges))
    return conversation(*(message for pair in turns for message in pair))


@pytest.mark.parametrize("family", [None, *FAMILIES])
@pytest.mark.parametrize("exchanges", [9, 15, 16])
def test_long_chat_prompts_match_inference(family, exchanges):
    assert_matches_inference(chat_format(family), make_long_chat(exchanges), lambda message: message)


def test_windowed_rendering_preserves_turn_numbers():
    template = FAMILIES["phi"].template.replace("{{ m.role }}", "{{ loop.index if m.role == 'user' else m.role }}")
    chat = ChatFormat(make_bpe_tokenizer(template))
    assert len(chat.render_conversation(make_long_chat(20))) == 1
    assert_matches_inference(chat, make_long_chat(20), lambda message: message)


@pytest.mark.parametrize(("family", "max_length"), [(None, None), ("phi", None), ("qwen3", 256), ("glm", 256)])
def test_rendering_cost_is_linear_in_chat_length(family, max_length):
    chat = chat_format(family, max_length=max_length)

    def count_rendered_messages(exchanges):
        with patch.object(chat.tokenizer, "apply_chat_template", wraps=chat.tokenizer.apply_chat_template) as spy:
            chat.render_conversation(make_long_chat(exchanges))
        return sum(len(recorded_call.args[0]) for recorded_call in spy.call_args_list)

    assert count_rendered_messages(400) < 4.4 * count_rendered_messages(100)


def test_ending_a_long_chat_early_loses_no_example_that_fits():
    def encode_fitting_examples(chat):
        encoded = chat.encode_examples(chat.render_conversation(make_long_chat(40)))
        return [example.input_ids.tolist() for example, starts in encoded if starts[0] < 400]

    assert encode_fitting_examples(chat_format("qwen3", max_length=400)) == encode_fitting_examples(
        chat_format("qwen3")
    )
    assert len(encode_fitting_examples(chat_format("qwen3"))) > 8


@pytest.mark.parametrize(
    ("family", "response", "expected"),
    [
        ("qwen3", "<think>\nother thoughts\n</think>\n\non", "on"),
        ("qwen3", "on", "on"),
        ("qwen3", "<think>\non", ""),
        ("qwen3", "write <think> and </think>", "write <think> and </think>"),
        ("r1", "on", ""),
        ("gpt-oss", "<|channel|>analysis<|message|>on", ""),
        ("gpt-oss", "<|channel|>final<|message|>final", "final"),
    ],
)
def test_parsed_response_excludes_reasoning(family, response, expected):
    chat = chat_format(family)
    prompt = chat.tokenizer.apply_chat_template([user("q")], add_generation_prompt=True, tokenize=False)
    assert chat.response_format.parse_response(prompt, response) == expected


def test_response_template_is_used_only_if_it_matches_chat_template():
    tokenizer = make_bpe_tokenizer(FAMILIES["qwen3-opens-thinking"].template)
    tokenizer.response_template = RESPONSE_TEMPLATE
    chat, prompt = ChatFormat(tokenizer), "<|turn|>assistant\n<think>\n"
    dialogue = conversation(user("q"), assistant("", tool_calls=[call("hall")]), result("lit"), THINKS, tools=TOOLS)
    assert_matches_inference(chat, dialogue, lambda message: message)
    reordered = 'hm</think><call>{"arguments":{"room":"hall"},"name":"look"}</call>'
    assert (
        chat.response_format.parse_response(prompt, reordered)
        == chat.render_conversation(dialogue)[0].answers[0].reference
    )
    assert chat.response_format.parse_response(prompt, "</think><call>{broken</call>") == "<call>{broken</call>"

    tokenizer = make_bpe_tokenizer(FAMILIES["gpt-oss"].template)
    tokenizer.response_template = RESPONSE_TEMPLATE
    assert_matches_inference(ChatFormat(tokenizer), conversation(user("q"), THINKS), lambda message: message)


def test_response_template_without_reasoning_uses_tool_call_terminator():
    tokenizer = make_bpe_tokenizer(FAMILIES["llama3"].template)
    calls = {"open_pattern": r"^(?=\{.*<\|eom\|>)", "close": "<|eom|>", "repeats": True, "content": "json"}
    fields = {"tool_calls": calls, "content": {"close": "<|eot|>"}}
    tokenizer.response_template = {"start_anchor": "assistant<|/head|>\n\n", "fields": fields}
    chat, tool_call_answer = ChatFormat(tokenizer), assistant("", tool_calls=[call("hall")], reasoning_content="§")
    dialogue = conversation(user("q"), tool_call_answer, result("lit"), THINKS, tools=TOOLS)
    assert_matches_inference(chat, dialogue, lambda message: message)
    assert (
        chat.render_conversation(dialogue)[0].answers[0].reference == '{"arguments": {"room": "hall"}, "name": "look"}'
    )


def test_saved_template_with_space_before_answers_is_preserved_and_parsed():
    template = (
        "{% for m in messages %}"
        "{{ 'Answer: ' ~ m.content ~ eos_token if m.role == 'assistant' else m.content ~ '\\n' }}"
        "{% endfor %}{{ 'Answer:' if add_generation_prompt }}"
    )
    tokenizer = make_bpe_tokenizer(template)
    install_chat_template(tokenizer, None)
    chat, dialogue = ChatFormat(tokenizer), conversation(user("q"), assistant("on"))
    assert decode_responses(chat, dialogue) == [("q\nAnswer:", " on</s>")]
    assert_matches_inference(chat, dialogue, lambda message: message)
