"""Parses the tool calls in a response, as an inference server would."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from cpift.data.chat.call_syntax import Call, ParseCalls, infer_call_parsers
from cpift.data.chat.control_tokens import unescape_text
from cpift.data.chat.response_parser import ResponseFormat
from cpift.data.chat.template import SAMPLE_TOOLS, SAMPLE_USER_MESSAGE, ChatTemplate
from cpift.errors import UserError

_ParseResponse = Callable[[str, str], list[Call]]  # takes the prompt and the response


class ToolCallParser:
    """Uses the tokenizer's `response_template` or else a syntax inferred from the chat template.

    A parser is used only if it recovers a sample call that the chat template rendered.
    """

    def __init__(self, template: ChatTemplate, response_format: ResponseFormat) -> None:
        self._template, self._response_format = template, response_format
        self._parse = next(filter(self._recovers_sample_call, self._iterate_candidates()), None)
        # In XML-like syntaxes, 7 and "7" have the same text, and servers take the type from the tool's schema.
        number, text = (self._render_calls([{"name": "f", "arguments": {"a": value}}]) for value in (7, "7"))
        self._is_untyped = number == text

    @property
    def is_available(self) -> bool:
        return self._parse is not None

    def serialize_calls(self, prompt: str, response: str) -> str | None:
        """Return the calls in `response` as a JSON list, or as JSON's `null` if one is malformed.

        Each call has `name`, `arguments` and, if its syntax has no types, `untyped`. Return None without a parser.
        """
        if not self._parse:
            return None
        try:
            calls = list(map(_validate_call, self._parse(prompt, response)))
            return unescape_text(json.dumps([call | {"untyped": True} if self._is_untyped else call for call in calls]))
        except ValueError, RecursionError:
            return json.dumps(None)

    def _iterate_candidates(self) -> Iterator[_ParseResponse]:
        def render_answer(calls: list[Call]) -> str:
            return self._response_format.remove_reasoning_and_terminator(*self._render_calls(calls))

        if self._response_format.has_response_template:
            yield self._parse_with_response_template
        yield from (partial(self._parse_answer, parse) for parse in infer_call_parsers(render_answer))

    def _parse_with_response_template(self, prompt: str, response: str) -> list[Call]:
        if (message := self._response_format.apply_response_template(prompt, response)) is None:
            raise ValueError("the response does not match the tokenizer's response_template")
        calls: list[Call] = message["tool_calls"]
        return calls

    def _parse_answer(self, parse: ParseCalls, prompt: str, response: str) -> list[Call]:
        return parse(unescape_text(self._response_format.remove_reasoning_and_terminator(prompt, response)))

    def _render_calls(self, calls: list[Call]) -> tuple[str, str]:
        """Return a prompt and the response that makes `calls`, or empty strings if the template rejects them."""
        tool_calls = [{"type": "function", "function": call} for call in calls]
        *history, answer = self._template.add_required_call_ids(
            [SAMPLE_USER_MESSAGE, {"role": "assistant", "content": "", "tool_calls": tool_calls}]
        )
        try:
            prompt = self._template.render_messages(history, SAMPLE_TOOLS, generation_prompt=True)
            return prompt, self._response_format.render_response(prompt, history, answer, SAMPLE_TOOLS)
        except UserError:
            return "", ""

    def _recovers_sample_call(self, parse: _ParseResponse) -> bool:
        sample = {"name": "get_time", "arguments": {"city": "New York", "offset": 7}}
        untyped_sample = {"name": "get_time", "arguments": {"city": "New York", "offset": "7"}}
        with suppress(ValueError):
            return list(map(_validate_call, parse(*self._render_calls([sample])))) in ([sample], [untyped_sample])
        return False


def _validate_call(call: object) -> Call:
    """Return the `name` and `arguments` of `call`. Raise ValueError unless they are a string and a JSON object."""
    name, arguments = (call.get("name"), call.get("arguments")) if isinstance(call, dict) else (None, None)
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a tool call needs a string `name` and an object of `arguments`")
    return {"name": name, "arguments": arguments}
