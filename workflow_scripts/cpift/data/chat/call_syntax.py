"""Infers the syntax of a chat template's tool calls from rendered samples, for tokenizers without a parser.

A call may be a JSON object that contains the name, an item in a list of Python calls, or a name followed by its
arguments: JSON, JSON with custom quotes, or delimited keys and values.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

lazy from transformers.utils.chat_parsing.content_parsers import parse_content

from cpift.data.chat.response_parser import find_common_prefix, get_common_prefix_length

Call = dict[str, Any]  # `name` and `arguments`
ParseCalls = Callable[[str], list[Call]]  # raises ValueError if a call is malformed
_ParseArguments = Callable[[str, int], tuple[Any, int]]  # (text, start offset) to (arguments, end offset)
RenderCalls = Callable[[list[Call]], str]  # returns an empty string if the template rejects the calls

_FIRST_NAME, _SECOND_NAME = "f7304000371", "f7304000372"
_ARGUMENTS = {"k7305000371": "v7306000371", "k7305000372": "v7306000372"}
_NAME_PATTERN = r"""(?P<name>[^\s<>\[\]{}()"']+)"""
_INCOMPLETE_LEADING_TAG = re.compile(r"\A[^<\[]*[>\]]")
_decode_json_at = json.JSONDecoder().raw_decode


def _build_literal_pattern(markup: str) -> str:
    """Return a regular expression that matches `markup` with any amount of whitespace."""
    return r"\s*".join(map(re.escape, re.split(r"\s+", markup)))


def _find_common_suffix(*texts: str) -> str:
    return find_common_prefix([text[::-1] for text in texts])[::-1]


@dataclass(frozen=True)
class _ObjectSyntax:
    """Calls such as `<tool_call>{"name": "f", "arguments": {}}</tool_call>`, or a marker and a list of objects."""

    opening: re.Pattern[str]  # precedes the first call
    closing: str | None  # follows each call if each has its own `opening`, else None
    name_key: str
    arguments_key: str

    def parse_calls(self, text: str) -> list[Call]:
        calls, match = [], self.opening.search(text)
        while match:
            value, end = _decode_json_at(text, match.end())
            for item in value if isinstance(value, list) else [value]:
                if not isinstance(item, dict):
                    raise ValueError("a tool call is not a JSON object")
                calls.append({"name": item.get(self.name_key), "arguments": item.get(self.arguments_key)})
            if self.closing and (rest := text[end:].lstrip()) and not rest.startswith(self.closing):
                raise ValueError(f"a tool call does not end with {self.closing}")
            match = (re.compile(r"(?=\{)") if self.closing is None else self.opening).search(text, end)
        return calls


def _infer_object_syntax(single: str, double: str) -> ParseCalls:
    """Return a parser for the samples `single` and `double`. Raise ValueError if no JSON object contains the name."""
    start = single.rindex("{", 0, single.index(_FIRST_NAME))
    call, end = _decode_json_at(single, start)
    (name_key,) = (key for key, value in call.items() if value == _FIRST_NAME)
    (arguments_key,) = (key for key, value in call.items() if next(iter(_ARGUMENTS)) in str(value))
    if marker := single[:start].strip().removesuffix("[").strip():
        opening = _build_literal_pattern(marker) + r"\s*"
    else:  # As in Llama 3, where an answer is a call if it is an object with both keys.
        keys = "".join(rf'(?=.*"{re.escape(key)}"\s*:)' for key in (name_key, arguments_key))
        opening = rf"\A\s*(?:<\|\w+\|>\s*)?(?=\[?\s*\{{){keys}"
    closing = "".join(single[end:].split()[:1]) if marker and double.count(marker) > 1 else None
    return _ObjectSyntax(re.compile(opening, re.DOTALL), closing, name_key, arguments_key).parse_calls


def _infer_python_syntax(single: str) -> ParseCalls:
    """Return a parser of calls such as `[f(a=1), g()]`. Raise ValueError if the sample `single` has another form."""
    opening, closing = single[: single.index(f"[{_FIRST_NAME}(")].strip(), single[single.rindex(")]") + 2 :].strip()
    start = rf"{re.escape(opening)}\s*" if opening else r"\A\s*(?=\[[\w.-]+\()"
    pattern = re.compile(rf"{start}(.*?)\s*(?:{re.escape(closing) or '(?!)'}|\Z)", re.DOTALL)
    return lambda text: [call for body in pattern.findall(text) for call in parse_content(body, "python-call-list", {})]


@dataclass(frozen=True)
class _NamedSyntax:
    """Calls that consist of a marker, the function's name and its arguments."""

    marker: re.Pattern[str]
    parse_arguments: _ParseArguments

    def parse_calls(self, text: str) -> list[Call]:
        calls, end = [], 0
        while marker := self.marker.search(text, end):
            if not (name := re.compile(_NAME_PATTERN).match(text, marker.end())):
                raise ValueError("a tool call has no function name")
            arguments, end = self.parse_arguments(text, name.end())
            calls.append({"name": name[0], "arguments": arguments})
        return calls


def _parse_json_arguments(text: str, start: int) -> tuple[Any, int]:
    return _decode_json_at(text, text.index("{", start))


def _infer_quoted_arguments(single: str) -> _ParseArguments:
    """Return a parser of JSON arguments with bare keys and custom quotes, such as Gemma 4's `{a:<|"|>b<|"|>}`."""
    (key, value), *_ = _ARGUMENTS.items()
    quote, closing = single[single.index(f"{key}:") + len(key) + 1 : single.index(value)], single.rpartition("}")[2]
    options = {"unquoted_keys": True, "string_delims": [[quote, quote]]}

    def parse_arguments(text: str, start: int) -> tuple[Any, int]:
        end = text.index("}" + closing, start) + 1
        return parse_content(text[start:end], "json", options), end

    return parse_arguments


def _infer_delimited_arguments(single: str, double: str, empty: str) -> _ParseArguments:
    """Return a parser of arguments such as `<parameter=key>value</parameter>`. All values are parsed as strings."""
    sentinels = "|".join([_FIRST_NAME, _SECOND_NAME, *_ARGUMENTS, *_ARGUMENTS.values()])
    _, opening, assignment, separator, _, closing = re.split(sentinels, single)
    empty_closing = empty.partition(_FIRST_NAME)[2]
    if _SECOND_NAME in double:  # Remove the markup that follows only the last call.
        call_closing = closing[: get_common_prefix_length(closing, re.split(sentinels, double)[5])]
        closing, empty_closing = call_closing, empty_closing.removesuffix(closing.removeprefix(call_closing))
    opening, assignment, separator, closing, empty_closing = map(
        _build_literal_pattern, (opening, assignment, separator, closing, empty_closing)
    )
    pattern = re.compile(f"{opening}(.*?){closing}|{empty_closing}", re.DOTALL)

    def parse_arguments(text: str, start: int) -> tuple[Any, int]:
        if not (match := pattern.match(text, start)):
            raise ValueError("the arguments of a tool call are not closed")
        items = re.split(separator, match[1]) if match[1] else []
        return dict(re.split(assignment, item, maxsplit=1) for item in items), match.end()

    return parse_arguments


def infer_call_parsers(render: RenderCalls) -> Iterator[ParseCalls]:
    """Yield a parser for each syntax that may fit the output of `render`. The caller must test them."""
    first, second = ({"name": name, "arguments": _ARGUMENTS} for name in (_FIRST_NAME, _SECOND_NAME))
    single, double = render([first]), render([first, second])
    if _FIRST_NAME not in single:
        return
    with suppress(ValueError):
        yield _infer_object_syntax(single, double)
    with suppress(ValueError):
        yield _infer_python_syntax(single)
    prefixes = [
        text.partition(name)[0] for text, name in ((single, _FIRST_NAME), (double, _SECOND_NAME)) if name in text
    ]
    if marker := _INCOMPLETE_LEADING_TAG.sub("", _find_common_suffix(*prefixes)).lstrip():
        marker_pattern = re.compile(_build_literal_pattern(marker))
        yield _NamedSyntax(marker_pattern, _parse_json_arguments).parse_calls
        with suppress(ValueError):
            yield _NamedSyntax(marker_pattern, _infer_quoted_arguments(single)).parse_calls
        with suppress(ValueError, IndexError):
            empty = render([{"name": _FIRST_NAME, "arguments": {}}])
            yield _NamedSyntax(marker_pattern, _infer_delimited_arguments(single, double, empty)).parse_calls
