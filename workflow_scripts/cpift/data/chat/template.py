"""Applies a tokenizer's chat template with a fixed date, after converting messages to the format that it expects."""

import json
import re
from datetime import datetime
from functools import cache
from itertools import count
from typing import Any

from jinja2 import TemplateError

from cpift.data.chat.conversation import Message
from cpift.errors import UserError, summarize_error

# Sentinels to search for in a template's output. Digits are unaffected by case changes, quoting and escaping.
CONTENT_SENTINEL, REASONING_SENTINEL, TOOL_CALL_SENTINEL = "730100000371", "730200000372", "730300000373"
SAMPLE_USER_MESSAGE: Message = {"role": "user", "content": "?"}
SAMPLE_ANSWER: Message = {"role": "assistant", "content": CONTENT_SENTINEL}
SAMPLE_TOOL_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": TOOL_CALL_SENTINEL, "arguments": {"a": "b"}}}],
}
SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "f",
            "description": "f",
            "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}},
        },
    }
]

_FIXED_DATE = datetime(2024, 7, 26)  # The default date of Llama's templates when `strftime_now` is undefined.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MISTRAL_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")


@cache
def _pin_template_date(source: str) -> str:
    """Return the template `source` with `strftime_now` shadowed by a macro that formats _FIXED_DATE.

    A macro is required because transformers does not allow passing a function to a template.
    """
    if "strftime_now" not in source:
        return source
    directives = sorted(set(re.findall(r"%-?[A-Za-z]", source)))
    filters = "".join(f" | replace('{directive}', '{_FIXED_DATE.strftime(directive)}')" for directive in directives)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}" + source


class ChatTemplate:
    """Wraps a chat template, and detects its formats for reasoning and tool calls by rendering sample messages."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.parses_think_tags = "</think>" in str(tokenizer.chat_template)
        self._requires_call_ids = self._arguments_as_text = self._reasoning_as_part = False
        self._requires_call_ids, self._arguments_as_text = self._detect_tool_call_format()
        self._reasoning_as_part = self._requires_reasoning_parts()
        self.renders_reasoning = any(
            REASONING_SENTINEL in self.render_sample_exchange({**answer, "reasoning_content": REASONING_SENTINEL})
            for answer in (SAMPLE_ANSWER, SAMPLE_TOOL_CALL)
        )

    def _detect_tool_call_format(self) -> tuple[bool, bool]:
        """Return whether tool calls need Mistral-style ids, and whether their arguments must be JSON strings."""
        if TOOL_CALL_SENTINEL in self.render_sample_exchange(SAMPLE_TOOL_CALL):
            return False, False
        if TOOL_CALL_SENTINEL in self.render_sample_exchange(*_assign_call_ids([SAMPLE_TOOL_CALL])):
            return True, False
        return False, TOOL_CALL_SENTINEL in self.render_sample_exchange(_serialize_tool_arguments(SAMPLE_TOOL_CALL))

    def _requires_reasoning_parts(self) -> bool:
        """Return whether the template renders reasoning only from a `thinking` content part."""
        answer = {**SAMPLE_ANSWER, "reasoning_content": REASONING_SENTINEL}
        if REASONING_SENTINEL in self.render_sample_exchange(answer):
            return False
        text = self.render_sample_exchange(_move_reasoning_to_content_part(answer))
        # A template that expects string content prints the list's repr, with the sentinel in quotes.
        return (
            REASONING_SENTINEL in text
            and f"'{REASONING_SENTINEL}'" not in text
            and f'"{REASONING_SENTINEL}"' not in text
        )

    def render_sample_exchange(self, answer: Message) -> str:
        """Render SAMPLE_USER_MESSAGE followed by `answer`. Return an empty string if the template raises an error."""
        try:
            return self.render_messages(
                self.add_required_call_ids([SAMPLE_USER_MESSAGE, answer]),
                SAMPLE_TOOLS if answer.get("tool_calls") else None,
            )
        except UserError:
            return ""

    def add_required_call_ids(self, messages: list[Message]) -> list[Message]:
        """Assign tool call ids if the template requires them.

        Pass the whole conversation, so that ids match across prefixes.
        """
        return _assign_call_ids(messages) if self._requires_call_ids else messages

    def split_reasoning(self, answer: Message) -> tuple[str, str]:
        """Return the reasoning of `answer`, from `reasoning_content` or `<think>` tags, and its remaining content."""
        content = answer["content"]
        if reasoning := answer.get("reasoning_content"):
            return reasoning, content
        if "</think>" in content and (self.parses_think_tags or content.lstrip().startswith("<think>")):
            reasoning, _, content = content.rpartition("</think>")
            return reasoning.strip().removeprefix("<think>").strip(), content.lstrip("\n")
        return "", content

    def render_messages(self, messages: list[Message], tools: Any = None, generation_prompt: bool = False) -> str:
        """Apply the chat template to `messages`. Raise UserError, with the likely cause, if the template fails."""
        try:
            return self._apply_chat_template(messages, tools, generation_prompt)
        except _TemplateRenderError as error:
            reason = str(error)
        non_system_messages = [message for message in messages if message["role"] != "system"]
        if non_system_messages and len(non_system_messages) < len(messages):
            try:
                self._apply_chat_template(non_system_messages, tools, generation_prompt)
            except _TemplateRenderError:
                pass
            else:
                raise UserError(
                    f"the model's chat template rejects the row's system turn ({reason}), so inference would fail too. "
                    "Put that text in a user turn instead, or set `chat_template: chatml`"
                )
        raise UserError(
            f"the model's chat template rejects the row ({reason}). Change the row, or set `chat_template: chatml`"
        )

    def _apply_chat_template(self, messages: list[Message], tools: Any, generation_prompt: bool) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                [self._adapt_message(message) for message in messages],
                tools=tools,
                chat_template=_pin_template_date(self._tokenizer.get_chat_template(None, tools)),
                add_generation_prompt=generation_prompt,
                tokenize=False,
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise _TemplateRenderError(summarize_error(error)) from None
        return text

    def _adapt_message(self, message: Message) -> Message:
        """Convert the reasoning and tool calls of an assistant `message` to the format that this template expects."""
        if message["role"] != "assistant":
            return message
        if self._arguments_as_text and message.get("tool_calls"):
            message = _serialize_tool_arguments(message)
        if "</think>" in message["content"] and self.renders_reasoning and not self.parses_think_tags:
            reasoning, content = self.split_reasoning(message)
            message = {**message, "content": content} | ({"reasoning_content": reasoning} if reasoning else {})
        if not message.get("reasoning_content"):
            return message
        if self._reasoning_as_part:
            return _move_reasoning_to_content_part(message)
        return message | dict.fromkeys(_REASONING_KEYS, message["reasoning_content"])


class _TemplateRenderError(Exception):
    """The chat template failed, through `raise_exception` or a runtime error."""


def remove_reasoning(answer: Message, content: Any) -> Message:
    """Return a copy of `answer` without `reasoning_content`, and with its content replaced by `content`."""
    return {key: value for key, value in answer.items() if key != "reasoning_content"} | {"content": content}


def _move_reasoning_to_content_part(answer: Message) -> Message:
    parts = [{"type": "thinking", "thinking": answer["reasoning_content"]}, {"type": "text", "text": answer["content"]}]
    return remove_reasoning(answer, parts)


def _serialize_tool_arguments(answer: Message) -> Message:
    def serialize_arguments(function: dict[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    return {
        **answer,
        "tool_calls": [{**call, "function": serialize_arguments(call["function"])} for call in answer["tool_calls"]],
    }


def _assign_call_ids(messages: list[Message]) -> list[Message]:
    """Give each tool call a nine-character alphanumeric id if it lacks one, and copy the id to the call's result."""
    numbers, updated_messages = count(1), []
    pending_calls: list[tuple[Any, str]] = []  # (original id, new id) of each call that has no result yet.
    for message in messages:
        if calls := message.get("tool_calls"):
            original_ids = [call.get("id") for call in calls]
            ids = [str(id) if _MISTRAL_CALL_ID.fullmatch(str(id)) else f"call{next(numbers):05}" for id in original_ids]
            pending_calls = list(zip(original_ids, ids, strict=True))
            message = {**message, "tool_calls": [{**call, "id": id} for call, id in zip(calls, ids, strict=True)]}
        elif message["role"] == "tool" and pending_calls:
            matching_call = next(
                (pair for pair in pending_calls if pair[0] == message.get("tool_call_id")), pending_calls[0]
            )
            pending_calls.remove(matching_call)
            message = {**message, "tool_call_id": matching_call[1]}
        updated_messages.append(message)
    return updated_messages
