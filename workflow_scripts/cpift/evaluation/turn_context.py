"""Looks up the source row, the chat and the reference history of each scored turn in a provenance table."""

import json
from collections.abc import Sequence
from pathlib import Path

from cpift.data.dataset import SOURCE_LOCATION_SCHEMA
from cpift.utils.parquet import Row, read_rows


def describe_turns(rows: Sequence[Row], provenance_path: Path | None) -> list[Row]:
    """Return the fields that scoring adds to each of one model's prediction `rows`.

    `chat` numbers the independent units of the confidence intervals from 0: the turns of a chat share a number, and so
    do duplicate chats. If the provenance has the conversation, the other fields are `turn` (counting the assistant's
    messages from 1), `history`, `answer`, `tools` and `prompt`.
    """
    provenance = read_rows(provenance_path) if provenance_path else []
    # A template that rewrites earlier turns makes several examples of one chat. The last has the whole conversation.
    conversations = {(source["file"], source["row"]): source["conversation"] for source in provenance}
    chat_ids: dict[object, int] = {}
    fallback_keys: dict[int, object] = {}
    turns = []
    for row in rows:
        source = provenance[row["example"]] if provenance else {}
        turn = {name: source.get(name) for name in SOURCE_LOCATION_SCHEMA.names}
        if source.get("conversation"):
            chat_key: object = conversations[source["file"], source["row"]]
            turn |= _describe_answer(json.loads(source["conversation"]), row["later_answers"])
        else:  # The rounded loss distinguishes examples whose stored texts are equal.
            key = row["prompt"], row["reference"], row["tokens"], f"{row['loss_sum']:.2g}"
            chat_key = fallback_keys.setdefault(row["example"], key)
        turns.append(turn | {"chat": chat_ids.setdefault(chat_key, len(chat_ids))})
    return turns


def _describe_answer(conversation: Row, later_answer_count: int) -> Row:
    if not conversation["messages"]:  # plain text
        return {"history": [], "answer": {}, "tools": None}
    *history, answer = conversation["messages"][: conversation["supervised"][-1 - later_answer_count] + 1]
    return {
        "turn": 1 + sum(message["role"] == "assistant" for message in history),
        "history": history,
        "answer": answer,
        "tools": conversation["tools"],
        "prompt": history[-1]["content"],
    }
