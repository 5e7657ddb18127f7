"""Parses the rating in a judge's reply."""

import json
import re

_FIELD = r"rating[*_]*[ ]?:[\s*_\[]*(\d+(?:\.\d+)?)[*_\]]*(?:[ ]?(?:/|out of)[ ]?10)?[ \t\r*_`\].]*"
_FINAL_FIELD = re.compile(rf"(?<![^\W_]){_FIELD}\Z", re.IGNORECASE)
_FIELD_LINE = re.compile(rf"^[ *_#`]*(?:final |overall )?{_FIELD}$", re.IGNORECASE | re.MULTILINE)
_FINAL_JSON_OBJECT = re.compile(r"^(\{.*\})[\s`]*\Z", re.DOTALL | re.MULTILINE)


def parse_rating(reply: str) -> float | None:
    """Return the rating from 1 to 10 in `reply`, or None if it has none or is ambiguous.

    The rating is a `Rating: N` that ends the reply, or the `rating` of a JSON object that does, or else a `Rating: N`
    on a line of its own.
    """
    reply = reply.rpartition("</think>")[2].strip()
    candidates = _FINAL_FIELD.findall(reply) or _find_json_ratings(reply) or _FIELD_LINE.findall(reply)
    ratings = set(map(float, candidates))
    return rating if len(ratings) == 1 and 1 <= (rating := ratings.pop()) <= 10 else None


def _find_json_ratings(reply: str) -> list[str]:
    """Return the numeric values of the key `rating`, in any case, in the JSON object that ends `reply`."""
    try:
        fields = json.loads(match[1]) if (match := _FINAL_JSON_OBJECT.search(reply)) else {}
    except ValueError, RecursionError:
        return []
    values = (str(value) for key, value in fields.items() if key.lower() == "rating")
    return [value for value in values if re.fullmatch(r"\d+(\.\d+)?", value)]
