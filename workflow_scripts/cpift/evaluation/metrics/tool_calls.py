"""Compares tool calls by the AST matching rules of the Berkeley Function Calling Leaderboard (BFCL).

BFCL lists the acceptable values of each argument. Here they are the reference's value and, if that equals the schema's
`default`, omission.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import StrEnum, auto
from typing import Any

import numpy as np

from cpift.data.chat.call_syntax import Call
from cpift.data.io.values import parse_structured_value
from cpift.errors import UserError
from cpift.evaluation.intervals import WeightedScores
from cpift.utils.parquet import Row

_IGNORED_CHARACTERS = re.compile(r"[ ,./\-_*^]")
_INTEGER_TYPES, _STRING_TYPES = ("integer", "int"), ("string", "str")


class CallError(StrEnum):
    """The kinds of error, in the order in which they are checked."""

    MALFORMED_CALL = auto()
    MISSING_CALL = auto()
    UNEXPECTED_CALL = auto()
    WRONG_CALL_COUNT = auto()
    WRONG_FUNCTION = auto()
    MISSING_ARGUMENT = auto()
    UNEXPECTED_ARGUMENT = auto()
    WRONG_TYPE = auto()
    WRONG_VALUE = auto()


def tool_call(rows: Sequence[Row]) -> WeightedScores:
    """Score 1 for each turn that makes the reference's calls, or that makes no call if the reference makes none."""
    return WeightedScores(np.array([find_turn_error(row) is None for row in rows], float), np.ones(len(rows)))


def get_reference_calls(row: Row) -> list[Call]:
    if "answer" not in row:
        raise UserError(
            f"task {row['task']!r}: tool_call needs the held-out chats, which the run in `extends` did not store. "
            "Rerun that run's config with this version of cpift first"
        )
    return [call["function"] for call in row["answer"].get("tool_calls", [])]


def find_turn_error(row: Row) -> CallError | None:
    """Return the first error in the `calls` of the prediction `row`, or None if they are correct."""
    expected = get_reference_calls(row)
    if row["calls"] is None:  # the model's chat template cannot express calls
        if expected:
            raise UserError(
                f"task {row['task']!r}: tool_call cannot parse the tool calls of a model's chat template. Set that "
                "model's `chat_template`, or add a `response_template` to its tokenizer_config.json"
            )
        return None
    return find_call_error(json.loads(row["calls"]), expected, [tool["function"] for tool in row["tools"] or []])


def find_call_error(
    actual: Sequence[Call] | None, expected: Sequence[Call], functions: Sequence[Mapping[str, Any]]
) -> CallError | None:
    """Return the first error in the calls `actual`, or None if they match `expected` in any order.

    `actual` is None if the calls did not parse. `functions` are the definitions of the available tools.
    """
    if actual is None:
        return CallError.MALFORMED_CALL
    if len(actual) != len(expected):
        return (
            CallError.WRONG_CALL_COUNT
            if actual and expected
            else CallError.UNEXPECTED_CALL
            if actual
            else CallError.MISSING_CALL
        )
    if Counter(call["name"] for call in actual) != Counter(call.get("name") for call in expected):
        return CallError.WRONG_FUNCTION
    schemas = {function.get("name"): _get_member(function, "parameters") for function in functions}

    def compare_with_candidates(reference: Call, candidates: Sequence[Call]) -> dict[int, CallError | None]:
        schema = schemas.get(reference["name"], {})
        return {
            index: _find_argument_error(call, _get_member(reference, "arguments"), schema)
            for index, call in enumerate(candidates)
            if call["name"] == reference["name"]
        }

    remaining, unmatched = list(actual), []
    for reference in expected:
        if matches := [index for index, error in compare_with_candidates(reference, remaining).items() if not error]:
            del remaining[matches[0]]
        else:
            unmatched.append(reference)
    if not unmatched:
        return None
    # The call that passes the most checks is taken as the attempt at this reference.
    return max(filter(None, compare_with_candidates(unmatched[0], remaining).values()), key=list(CallError).index)


def _get_member(value: Any, key: str) -> dict[str, Any]:
    """Return `value[key]` if both are objects, else an empty object. Users' schemas may have any shape."""
    return member if isinstance(value, Mapping) and isinstance(member := value.get(key), dict) else {}


def _find_argument_error(call: Call, expected: Mapping[str, Any], schema: Mapping[str, Any]) -> CallError | None:
    properties = {
        name: _get_member(_get_member(schema, "properties"), name) for name in {*expected, *call["arguments"]}
    }
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    defaults = {name: entry["default"] for name, entry in properties.items() if "default" in entry}
    actual = call["arguments"]
    if call.get("untyped"):
        references = defaults | dict(expected)
        actual = {name: _restore_type(value, references.get(name), properties[name]) for name, value in actual.items()}

    def equals_default(name: str, value: Any) -> bool:
        return name in defaults and not _find_value_error(value, defaults[name], properties[name])

    for name in expected.keys() - actual.keys():
        if name in required or not (expected[name] == "" or equals_default(name, expected[name])):
            return CallError.MISSING_ARGUMENT
    if not all(equals_default(name, actual[name]) for name in actual.keys() - expected.keys()):
        return CallError.UNEXPECTED_ARGUMENT
    errors = {_find_value_error(actual[name], expected[name], properties[name]) for name in actual.keys() & expected}
    return next((error for error in CallError if error in errors), None)


def _restore_type(value: Any, expected: Any, schema: Mapping[str, Any]) -> Any:
    """Convert an argument from a syntax without types, as a server does with the tool's `schema`."""
    if isinstance(expected, str) or (expected is None and schema.get("type") in _STRING_TYPES and value != "null"):
        return value if isinstance(value, str) else json.dumps(value)
    with suppress(UserError):
        return parse_structured_value(value, "argument")
    return value


def _find_value_error(actual: Any, expected: Any, schema: Mapping[str, Any]) -> CallError | None:
    if not _has_valid_type(actual, expected, schema):
        return CallError.WRONG_TYPE
    # BFCL normalizes an argument's own text, its items or values, and the values of its items.
    is_equal = _normalize_value(actual, (list, dict)) == _normalize_value(expected, (list, dict))
    return None if is_equal else CallError.WRONG_VALUE


def _has_valid_type(actual: Any, expected: Any, schema: Mapping[str, Any]) -> bool:
    """Return whether `actual` has the type of `expected`. An integer may replace a float, but not the reverse."""
    if {type(actual), type(expected)} == {int, float}:
        return type(actual) is int or schema.get("type") not in _INTEGER_TYPES
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return all(
            _has_valid_type(*items, _get_member(schema, "items")) for items in zip(actual, expected, strict=True)
        )
    return type(actual) is type(expected)


def _normalize_value(value: Any, containers: tuple[type, ...] | None) -> Any:
    """Return a comparable form of `value`, in which a boolean differs from a number.

    Strings are normalized if they are nested only in `containers`, in that order. None disables normalization.
    """
    if isinstance(value, str) and containers is not None:
        return _IGNORED_CHARACTERS.sub("", value).lower().replace("'", '"')
    if not isinstance(value, list | dict):
        return isinstance(value, bool), value
    inner = containers[containers.index(type(value)) + 1 :] if containers and type(value) in containers else None
    if isinstance(value, list):
        return [_normalize_value(item, inner) for item in value]
    return {key: _normalize_value(item, inner) for key, item in value.items()}
