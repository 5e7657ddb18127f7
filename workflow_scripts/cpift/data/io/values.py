"""Converts record values to text or to lists and dicts, regardless of how the file format stored them."""

import ast
import datetime
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Self

from cpift.errors import UserError

Record = Mapping[str, Any]

MAX_ROW_CHARACTERS = 4_000_000
ROW_TOO_LONG_MESSAGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten it, or remove it"
ROW_TOO_DEEP_MESSAGE = "the value is nested too deeply. Flatten it, or remove the row"

# Matches a string literal or closing bracket, and the whitespace that NumPy prints between items instead of a comma.
_PRINTED_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[}\]])(\s+(?=['"{\[]))?""")


class _FloatWithSourceText(float):
    """A float whose `str` is its original JSON text, so that the answer 1.50 does not become 1.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


class ClassLabelName(str):
    """The name of a `datasets.ClassLabel` value, with its class index. A withheld label has an empty name."""

    class_index: int

    def __new__(cls, name: str, class_index: int) -> Self:
        label = super().__new__(cls, name)
        label.class_index = class_index
        return label


class ArrowStruct(dict[str, Any]):
    """An Arrow struct without its null fields. Their keys are kept in `null_keys`, as templates may reference them."""

    null_keys: frozenset[str] = frozenset()


def build_unique_key_dict(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Return the dict of `pairs`. Raise UserError if a key occurs twice."""
    if len(result := dict(pairs)) < len(pairs):
        duplicate = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise UserError(f"the key {duplicate!r:.60} occurs twice in one object. Remove or rename one")
    return result


JSON_DECODER = json.JSONDecoder(parse_float=_FloatWithSourceText, object_pairs_hook=build_unique_key_dict, strict=False)
decode_json = JSON_DECODER.decode


def normalize_key(name: object) -> str:
    """Return `name` as a stripped, case-folded string."""
    return str(name).strip().casefold()


def check_distinct_keys(names: Iterable[object]) -> None:
    """Raise UserError if two of `names` are equal after `normalize_key`."""
    seen: dict[str, object] = {}
    for name in names:
        if (key := normalize_key(name)) in seen:
            raise UserError(
                f"the keys {seen[key]!r:.60} and {name!r:.60} name the same column, as case and surrounding spaces "
                "are ignored. Remove or rename one"
            )
        seen[key] = name


def normalize_keys(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Return `record` with `normalize_key` applied to its keys. Raise UserError if two keys become equal."""
    normalized = {normalize_key(name): value for name, value in record.items()}
    if len(normalized) < len(record):
        check_distinct_keys(record)
    return normalized


def is_null_or_empty(value: Any) -> bool:
    """Return whether `value` is None, NaN, or an empty string, list or dict."""
    return value is None or value != value or (isinstance(value, str | list | dict) and not value)


def is_false_flag(flag: Any) -> bool:
    return normalize_key(flag) in ("false", "0", "0.0")


def convert_to_text(value: Any, name: str) -> str:
    """Return `value` as a string, with lists, dicts and booleans as JSON. `name` identifies the field in errors."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=lambda inner: convert_to_text(inner, name))
    if isinstance(value, bytes):
        raise UserError(
            f"only text can be trained on, but {name!r} contains binary data. Convert it to text, or remove it"
        )
    # The file stored a date as a timestamp at midnight.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if is_null_or_empty(value) else str(value)


def parse_structured_value(value: Any, name: str) -> Any:
    """Parse a string `value` as JSON or as a Python literal, as pandas writes them. Return other values unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, object_pairs_hook=build_unique_key_dict, strict=False)
    except RecursionError:
        raise UserError(f"{name!r}: {ROW_TOO_DEEP_MESSAGE}") from None
    except ValueError as error:
        json_error = error
    try:
        source = _PRINTED_ITEM.sub(lambda item: item[1] + ("," if item[2] else ""), value.strip())
        tree = ast.parse(source, mode="eval")
        for node in ast.walk(tree):
            if isinstance(node, ast.Dict):
                build_unique_key_dict([(ast.literal_eval(key), None) for key in node.keys if key])
        return ast.literal_eval(tree)
    except ValueError, TypeError, SyntaxError, MemoryError, RecursionError:
        raise UserError(f"{name!r} is not valid JSON ({json_error}): {value[:60]!r}. Correct its syntax") from None


def parse_list_value(value: Any, name: str) -> list[Any]:
    """Return `value` as a list, parsing it if it is a string. Raise UserError if it is not a list."""
    if not isinstance(value := parse_structured_value(value, name), list):
        raise UserError(f"{name!r} must be a list, but is {value!r:.60}. Write it as a JSON array")
    return value


def get_record_field(record: Record, name: str) -> Any:
    """Return the column `name` of `record`, or the nested value at a dotted path such as `answers.text.0`."""
    if name in record:
        return record[name]
    value: Any = record
    for component in name.split("."):
        if isinstance(value, str) and value.startswith(("{", "[")):
            value = parse_structured_value(value, name)
        items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ()
        children = dict.fromkeys(map(normalize_key, value.null_keys)) if isinstance(value, ArrowStruct) else {}
        matches = {key: item for key, item in items if normalize_key(key) == component}
        children |= normalize_keys(matches)
        if component not in children:
            raise UserError(f"the row has no field {name!r}. Add the field, or correct the task's templates")
        value = children[component]
    return value
