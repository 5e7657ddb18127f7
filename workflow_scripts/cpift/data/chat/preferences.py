"""Separates the chosen answer of a preference pair from the conversation that precedes it."""

import re
from contextlib import suppress
from typing import Any

from cpift.data.chat.messages import Message, is_message_list, parse_message
from cpift.data.io.values import parse_structured_value
from cpift.errors import UserError

_TRANSCRIPT_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # the format of HH-RLHF


def split_chosen_answer(chosen: Any, rejected: Any) -> tuple[list[Message], Any]:
    """Return the messages in `chosen` that precede the answer, and the answer as a text, a message or a message list.

    The answer starts after the last user message. Tool calls and results that `rejected` shares are history too.
    """
    chosen, rejected = _parse_messages(chosen), _parse_messages(rejected)
    if not is_message_list(chosen):
        return [], chosen
    user_indices = (index for index, turn in enumerate(chosen) if parse_message(turn, set())[0]["role"] == "user")
    start = max(user_indices, default=-1) + 1
    while (
        start and start < len(chosen) - 1 and is_message_list(rejected) and chosen[: start + 1] == rejected[: start + 1]
    ):
        start += 1
    return chosen[:start], chosen[start:]


def _parse_messages(value: Any) -> Any:
    """Return the messages that the string `value` holds as a transcript, JSON or a Python literal, else `value`."""
    if not isinstance(value, str):
        return value
    if (first_speaker := _TRANSCRIPT_SPEAKER.match(value)) and first_speaker[1] == "Human":
        parts = _TRANSCRIPT_SPEAKER.split(value)
        return [{"role": role, "content": text} for role, text in zip(parts[1::2], parts[2::2], strict=True)]
    if value.lstrip().startswith(("[", "{")):
        with suppress(UserError):
            parsed = parse_structured_value(value, "chosen")
            if is_message_list(parsed) or is_message_list([parsed]):
                return parsed
    return value
