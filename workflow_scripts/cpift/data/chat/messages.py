"""Normalizes chat messages in OpenAI, ShareGPT and similar formats to the format that chat templates expect."""

import re
from typing import Any

from cpift.data.io.values import (
    convert_to_text,
    is_false_flag,
    is_null_or_empty,
    normalize_key,
    normalize_keys,
    parse_structured_value,
)
from cpift.errors import UserError

Message = dict[str, Any]

MEDIA_KEY_PATTERN = re.compile(
    r"(input_)?(image|img|photo|picture|video|audio)s?(_?(url|path|file|filename|name|data)s?)?"
)

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
_TOOL_CALL_ROLES = ("function_call", "tool_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_LOSS_FLAGS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable")
_MASK_FLAGS = ("mask", "masked")
_FLAGS = frozenset((*_LOSS_FLAGS, *_MASK_FLAGS))
_PLAIN_KEYS = frozenset(("role", "from", "content", "value"))
_KNOWN_KEYS = _PLAIN_KEYS | _FLAGS | {"name", "tool_call_id", "tool_calls", "function_call", *_REASONING_KEYS}


def is_message_list(value: Any) -> bool:
    """Return whether `value` is a list of chat messages rather than a list of other data."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, dict) for turn in value)
        and any(normalize_key(turn.get("role", turn.get("from"))) in _ROLES for turn in value)
    )


def parse_message(turn: Any, unused_keys: set[str]) -> tuple[Message, bool]:
    """Return the normalized message, and False if a flag such as `weight: 0` excludes it from the loss.

    Unrecognized keys are added to `unused_keys`.
    """
    if not isinstance(turn, dict):
        raise UserError(
            f"a message must be an object with `role` and `content`, but is {turn!r:.60}. Correct the message"
        )
    turn = normalize_keys({key: value for key, value in turn.items() if value is not None})
    role, content = normalize_key(turn.get("role", turn.get("from"))), turn.get("content", turn.get("value"))
    if "content" in turn and "value" in turn and turn["value"] not in ("", content):
        raise UserError("a message has different text in 'content' and in 'value'. Remove one")
    if role not in _ROLES:
        raise UserError(f"unknown role {role!r}. Use one of {', '.join(_ROLES)}")
    if isinstance(content, str) and turn.keys() <= _PLAIN_KEYS and role not in _TOOL_CALL_ROLES:
        return {"role": _ROLES[role], "content": content}, True
    unknown_keys = [key for key in turn if key not in _KNOWN_KEYS and not is_null_or_empty(turn[key])]
    if media_key := next(filter(MEDIA_KEY_PATTERN.fullmatch, unknown_keys), None):
        raise UserError(
            f"only text can be trained on, but a message has the media field {media_key!r}. Remove the field or the row"
        )
    unused_keys.update(f"{key} (in messages)" for key in unknown_keys)
    calls = turn.get("tool_calls") or turn.get("function_call")
    if role in _TOOL_CALL_ROLES:
        calls, content = content, ""
    if content is None and not calls and unknown_keys:
        raise UserError(f"a message has no 'content' key, only {', '.join(turn)}. Put its text under 'content'")
    text, content_reasoning = _parse_text_and_reasoning(content, from_user=_ROLES[role] in ("user", "system"))
    message: Message = {"role": _ROLES[role], "content": text}
    message |= {key: turn[key] for key in ("name", "tool_call_id") if key in turn}
    if reasoning := next(
        (convert_to_text(turn[key], key) for key in _REASONING_KEYS if not is_null_or_empty(turn.get(key))),
        content_reasoning,
    ):
        message["reasoning_content"] = reasoning
    if calls := parse_structured_value(calls or None, "tool call"):
        message["tool_calls"] = [_parse_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    is_masked = any(not is_null_or_empty(turn.get(key)) and not is_false_flag(turn[key]) for key in _MASK_FLAGS)
    return message, not is_masked and not any(is_false_flag(turn[key]) for key in _LOSS_FLAGS if key in turn)


def parse_tool(entry: Any) -> dict[str, Any]:
    """Return a tool definition or tool call in OpenAI's `{"type": "function", "function": ...}` format."""
    entry = parse_structured_value(entry, "tool")
    if not isinstance(entry, dict) or not isinstance(entry.get("function", entry), dict):
        raise UserError(
            f"a tool or tool call must be a JSON object, but is {entry!r:.60}. Write it as an object with a `name`"
        )
    return entry if "function" in entry else {"type": "function", "function": entry}


def _parse_tool_call(entry: Any) -> dict[str, Any]:
    """Return a tool call in OpenAI's format, with its arguments parsed into an object."""
    call = parse_tool(entry)
    arguments = parse_structured_value(call["function"].get("arguments") or {}, "arguments")
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _is_content_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    part_type = str(item.get("type", "text"))
    if part_type in _TEXT_PART_TYPES:
        return bool(item.keys() & {"text", "value"}) and ("type" in item or len(item) == 1)
    return part_type in (*_REASONING_KEYS, "tool_use", "tool_result") or bool(MEDIA_KEY_PATTERN.fullmatch(part_type))


def _parse_text_and_reasoning(content: Any, from_user: bool) -> tuple[str, str]:
    """Return the text and the reasoning in `content`.

    Lists and objects that are not content parts are serialized as JSON.
    """
    parts = (
        content if isinstance(content, list) else [content] if _is_content_part(content) and "type" in content else None
    )
    if parts is None or (parts and not from_user and not any(map(_is_content_part, parts))):
        return convert_to_text(content, "content"), ""
    texts, reasoning_texts = [], []
    for part in parts:
        part_type = part.get("type", "text") if isinstance(part, dict) else None
        if isinstance(part, str):
            texts.append(part)
        elif part_type in _TEXT_PART_TYPES and (part.keys() <= {"type"} or part.keys() & {"text", "value"}):
            texts.append(convert_to_text(part.get("text", part.get("value")), "content"))
        elif part_type in _REASONING_KEYS:  # Mistral nests a list of content parts inside its reasoning part.
            reasoning_texts.append(
                _parse_text_and_reasoning(part.get(part_type, part.get("text", part.get("value"))), from_user=True)[0]
            )
        else:
            raise UserError(
                f"only text can be trained on, but a message contains the non-text part {part!r:.60}. Remove the part "
                "or the row"
            )
    return "".join(texts), "".join(reasoning_texts)
