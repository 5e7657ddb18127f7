"""Special-token strings in message content are tokenized as plain text in training, prompts and references."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from chat_families import FAMILIES, make_bpe_tokenizer
from cpift.data.chat.conversation import Conversation
from cpift.data.chat.tokenization import ChatFormat, install_chat_template
from preparing import preprocess_task, write_records
from templates_helpers import (
    RESPONSE_TEMPLATE,
    TOOLS,
    assistant,
    call,
    chat_format,
    conversation,
    responses,
    result,
    user,
)
from tiny import make_tokenizer as make_byte_tokenizer

HTML = "Was <s>5 EUR</s> now free"


def get_special_ids(chat, ids):
    special = {token_id for token_id, token in chat.tokenizer.added_tokens_decoder.items() if token.special}
    return [token_id for token_id in ids if token_id in special]


@pytest.mark.parametrize("family", [None, *FAMILIES])
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(data=st.data(), sentencepiece=st.booleans(), has_tools=st.booleans())
def test_content_adds_no_special_token_and_round_trips(family, data, sentencepiece, has_tools):
    chat = chat_format(family, sentencepiece)
    has_tools = has_tools and not (family and "tools" in FAMILIES[family].unsupported_features)
    tokens = [token.content for token in chat.tokenizer.added_tokens_decoder.values() if token.special]
    pieces = st.sampled_from([token for token in tokens if "THINK" not in token] + ["<", "on", "7"])
    text = "".join(data.draw(st.lists(pieces, min_size=1, max_size=4)))

    def encode_chat(content):
        calls = [assistant("", tool_calls=[call(content)]), result(content)] * has_tools
        turns = [user(content), assistant(content), user(content), *calls, assistant(content)]
        return responses(chat, conversation(*turns, tools=TOOLS if has_tools else None))

    for (prompt, response), (plain_prompt, plain_response) in zip(encode_chat(text), encode_chat("§"), strict=True):
        ids, plain_ids = prompt + response, plain_prompt + plain_response
        assert get_special_ids(chat, ids) == get_special_ids(chat, plain_ids)
        assert chat.tokenizer.decode(ids) == chat.tokenizer.decode(plain_ids).replace("§", text)
        expected = chat.response_format.parse_response_ids(plain_prompt, plain_response).replace("§", text)
        assert chat.response_format.parse_response_ids(prompt, response) == expected
    assert expected == text


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("family", ["mistral", "qwen3"])
def test_escaped_tokens_match_tokenizer_without_that_special_token(family, sentencepiece):
    template = FAMILIES[family].template
    chats = [ChatFormat(make_bpe_tokenizer(template, sentencepiece, special)) for special in (["<b>"], [])]
    dialogue = conversation(user("<b> on<b>on"), assistant("on <b> on"))
    actual, expected = (
        [list(map(chat.tokenizer.convert_ids_to_tokens, pair)) for pair in responses(chat, dialogue)] for chat in chats
    )
    assert actual == expected


def test_tables_preserve_special_token_text_and_summary_reports_it(tmp_path):
    rows = [{"prompt": f"{index} <|end|>", "completion": HTML} for index in range(24)]
    prepared, tokenizer = preprocess_task(tmp_path, write_records(tmp_path / "rows.jsonl", rows)), make_byte_tokenizer()
    for ids, _ in (example for examples in prepared.tokens.values() for example in examples):
        assert [token_id for token_id in ids if token_id < 4] == [tokenizer.eos_token_id]
        assert tokenizer.decode(ids).endswith(f" <|end|>\nAnswer:\n{HTML}</s>")
    assert set(prepared.read_column("test", "reference")) == {HTML}
    assert all(prompt.endswith(" <|end|>") for prompt in prepared.read_column("test", "prompt"))
    assert "24 row(s), such as row 1, contain a special token's text" in prepared.terminal_output


@pytest.mark.parametrize("text", [HTML, "<s>old</s> new", "new <s>old</s>"])
def test_plain_text_keeps_its_tags(text):
    tokenizer = make_byte_tokenizer(adds_bos=True)
    install_chat_template(tokenizer, None)
    chat = ChatFormat(tokenizer)
    ((example, _),) = chat.encode_examples(chat.render_conversation(Conversation(text=text, supervised=[0])))
    assert get_special_ids(chat, example.input_ids) == [tokenizer.bos_token_id, tokenizer.eos_token_id]
    assert tokenizer.decode(example.input_ids[1:-1]) == text


@pytest.mark.parametrize(
    ("family", "opening", "closing"),
    [("qwen3", "<think>", "</think>"), ("phi", "<think>", "</think>"), ("mistral-reasoning", "[THINK]", "[/THINK]")],
)
def test_reasoning_markers_stay_tokens_even_if_they_are_special(family, opening, closing):
    tokenizer = make_bpe_tokenizer(FAMILIES[family].template)
    tokenizer.add_tokens([AddedToken(tag, special=True) for tag in (opening, closing)], special_tokens=True)
    chat = ChatFormat(tokenizer)
    ((prompt, response),) = responses(chat, conversation(user("q"), assistant(f"{opening}</s>{closing}{HTML}")))
    assert get_special_ids(chat, response) == [
        *tokenizer.convert_tokens_to_ids([opening, closing]),
        chat.stop_token_ids[0],
    ]
    assert chat.response_format.parse_response_ids(prompt, response) == HTML


def test_a_marker_that_the_template_searches_for_stays_a_token():
    template = FAMILIES["phi"].template.replace("{{ m.role }}", "{{ 'tool' if '<|out|>' in m.content else m.role }}")
    chat = ChatFormat(make_bpe_tokenizer(template))
    ((prompt, _),) = responses(chat, conversation(user("<|out|>7"), assistant("on")))
    assert chat.tokenizer.decode(prompt).startswith("<|turn|>tool\n<|out|>7")
    assert chat.tokenizer.convert_tokens_to_ids("<|out|>") in prompt


def test_turn_tags_that_are_not_flagged_as_special_stay_text():
    tokenizer = make_bpe_tokenizer(FAMILIES["r1"].template.replace("<|user|>", "<User>"))
    tokenizer.add_tokens([AddedToken("<User>", normalized=False, lstrip=True)])
    ((prompt, response),) = responses(ChatFormat(tokenizer), conversation(user("<User>"), assistant("a <User>")))
    assert (prompt + response).count(tokenizer.convert_tokens_to_ids("<User>")) == 1
    assert tokenizer.decode(response).endswith("a <User></s>")


def test_a_unigram_vocabulary_does_not_rebuild_the_special_token():
    vocabulary = [("</s>", 0.0), *((character, -5.0) for character in pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.Unigram(vocabulary))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    install_chat_template(tokenizer, None)
    chat = ChatFormat(tokenizer)
    ((prompt, response),) = responses(chat, conversation(user("q"), assistant(HTML)))
    assert response.count(tokenizer.eos_token_id) == 1
    assert chat.response_format.parse_response_ids(prompt, response) == HTML


def test_response_template_preserves_special_token_text():
    tokenizer = make_bpe_tokenizer(FAMILIES["qwen3-opens-thinking"].template)
    tokenizer.response_template = RESPONSE_TEMPLATE
    chat = ChatFormat(tokenizer)
    ((prompt, response),) = responses(chat, conversation(user("q"), assistant(f"<|end|> {HTML}")))
    assert chat.response_format.parse_response_ids(prompt, response[:-1]) == f"<|end|> {HTML}"
