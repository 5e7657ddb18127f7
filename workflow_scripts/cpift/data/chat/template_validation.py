"""Rejects a conversation if the chat template would silently drop part of it."""

from itertools import count
from typing import Any

from cpift.data.chat.conversation import Message
from cpift.data.chat.response_parser import ResponseFormat
from cpift.data.chat.template import ChatTemplate, remove_reasoning
from cpift.errors import UserError

_CONTENT_NAMES = {"system": "system prompt", "user": "user turn", "assistant": "answer", "tool": "tool result"}


class TemplateValidator:
    """Checks that rendering preserves all content, once for each conversation structure.

    Templates trim, quote and escape text, so the check inserts numeric sentinels and searches for those.
    """

    def __init__(self, template: ChatTemplate, response_format: ResponseFormat) -> None:
        self._template, self._response_format = template, response_format
        self._validated_shapes: set[int] = set()

    def check_content_is_rendered(self, messages: list[Message], first_new_index: int, tools: Any) -> None:
        """Raise UserError if the template drops any content of `tools` or of `messages`, whose last item is an answer.

        Messages before `first_new_index` are skipped, because they were checked with an earlier answer.
        """
        shape = hash((first_new_index, len(tools or ()), *map(_get_message_shape, messages)))
        if shape in self._validated_shapes:
            return
        sentinels = _Sentinels()
        if tools and not first_new_index:
            tools = [sentinels.mark_tool(tool, "list of tools") for tool in tools]
        history = messages[:first_new_index] + [
            self._insert_sentinels(message, sentinels, False) for message in messages[first_new_index:-1]
        ]
        answer = self._insert_sentinels(messages[-1], sentinels, True)
        prompt = self._template.render_messages(history, tools, generation_prompt=True)
        if missing := sentinels.find_missing_content(
            prompt + self._response_format.render_response(prompt, history, answer, tools)
        ):
            raise UserError(
                f"the model's chat template would drop the row's {', '.join(missing)}. Set `chat_template: chatml` or "
                "another template that renders this content, or remove the content from the data"
            )
        self._validated_shapes.add(shape)

    def _insert_sentinels(self, message: Message, sentinels: _Sentinels, is_supervised: bool) -> Message:
        """Return a copy of `message` with sentinels in each part that the template must render."""
        content, calls = message["content"], message.get("tool_calls")
        if message["role"] == "assistant":
            reasoning, content = self._template.split_reasoning(message)
            message = remove_reasoning(message, content)
            # Reasoning in context turns is not required, because it is dropped at inference too.
            if is_supervised and reasoning:
                message["reasoning_content"] = sentinels.create_sentinel("reasoning")
        if calls:
            name = "second tool call of one turn"
            calls = [sentinels.mark_tool_call(call, name if index else "tool call") for index, call in enumerate(calls)]
            message = {**message, "tool_calls": calls}
        if content.strip() and (is_supervised or not calls):
            name = "text beside a tool call" if calls else _CONTENT_NAMES[message["role"]]
            message = {
                **message,
                "content": sentinels.create_sentinel(name) + content + sentinels.create_sentinel(name),
            }
        return message


def _get_message_shape(message: Message) -> tuple[object, ...]:
    """Return the features of `message` that can affect which template branches run."""
    content = message["content"]
    has_reasoning, calls = bool(message.get("reasoning_content")), len(message.get("tool_calls") or ())
    return message["role"], bool(content.strip()), "</think>" in content, has_reasoning, calls


class _Sentinels:
    """Creates unique numeric strings, and records which kind of content each one represents."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._numbers = count()

    def create_sentinel(self, name: str) -> str:
        sentinel = f"7309{next(self._numbers):06}379"
        self._names[sentinel] = name
        return sentinel

    def mark_tool(self, tool: dict[str, Any], name: str) -> dict[str, Any]:
        return {**tool, "function": {**tool["function"], "name": self.create_sentinel(name)}}

    def mark_tool_call(self, call: dict[str, Any], name: str) -> dict[str, Any]:
        return {
            **call,
            "function": {
                **call["function"],
                "name": self.create_sentinel(name),
                "arguments": {"a": self.create_sentinel(name)},
            },
        }

    def find_missing_content(self, text: str) -> list[str]:
        """Return the names of the content whose sentinels do not occur in `text`."""
        return list(dict.fromkeys(name for sentinel, name in self._names.items() if sentinel not in text))
