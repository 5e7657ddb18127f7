"""Message builders and chat formats for the tests of chat templates."""

from functools import cache

import numpy as np

from chat_families import FAMILIES, make_bpe_tokenizer
from cpift.data.chat.conversation import Conversation
from cpift.data.chat.tokenization import ChatFormat, install_chat_template

TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {}}}]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(room, id="abcde1234"):
    return {"id": id, "type": "function", "function": {"name": "look", "arguments": {"room": room}}}


def result(content, id="abcde1234"):
    return {"role": "tool", "content": content, "tool_call_id": id}


def conversation(*messages, tools=None):
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    return Conversation(messages=list(messages), supervised=turns, tools=tools)


@cache
def chat_format(family, sentencepiece=False, max_length=None):
    tokenizer = make_bpe_tokenizer(FAMILIES[family].template if family else None, sentencepiece)
    install_chat_template(tokenizer, None)
    return ChatFormat(tokenizer, max_length)


def responses(chat, dialogue):
    """Return (context ids, response ids) for each supervised span of `dialogue`."""
    spans = []
    for example, starts in chat.encode_examples(chat.render_conversation(dialogue)):
        edges = np.flatnonzero(np.diff([False, *example.loss_mask, False])).reshape(-1, 2)
        assert edges[:, 0].tolist() == starts
        spans += [(example.input_ids[:start].tolist(), example.input_ids[start:end].tolist()) for start, end in edges]
    return spans


THINKS = assistant("on", reasoning_content="it glows")
RESPONSE_TEMPLATE = {
    "start_anchor": "<|turn|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"},
        "content": {"close": "<|end|>"},
    },
}
