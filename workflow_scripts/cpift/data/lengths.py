"""Rejects a source if the sequence length limit would drop or truncate too many of its rows."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from cpift.errors import UserError

MAX_LOST_FRACTION = 0.05
_REMEDIES = {
    "config": "Raise `max_length`, or remove it so that the length follows the data",
    "model": "Shorten or split those rows, or use a model with a longer context",
    "memory": "Shorten or split those rows, set `lora`, or use devices with more memory",
}
_LIMIT_NAMES = {"config": "`max_length`", "model": "the model's limit", "memory": "the maximum that fits in memory"}


class RowLength(NamedTuple):
    """The sequence lengths, in tokens, that a row requires."""

    minimum: int  # Includes the first supervised token. Under a lower limit the row is dropped.
    complete: int  # The full length. Under a lower limit the row is truncated.


class LengthPolicy(NamedTuple):
    """Where the sequence length limit comes from, and whether rows may be truncated to it."""

    limit_source: Literal["config", "model", "memory"] = "config"
    allows_truncation: bool = True  # True if the user set `max_length` explicitly.

    def describe_limit(self, max_length: int) -> str:
        return f"{max_length:,} tokens, {_LIMIT_NAMES[self.limit_source]}"

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.limit_source]


def get_required_length(lengths: Sequence[int]) -> int:
    """Return the smallest limit that at most MAX_LOST_FRACTION of `lengths` exceed."""
    return sorted(lengths, reverse=True)[int(MAX_LOST_FRACTION * len(lengths))] if lengths else 0


def check_row_lengths(rows: Sequence[RowLength], max_length: int, policy: LengthPolicy, source_name: str) -> None:
    """Raise UserError if `max_length` drops over MAX_LOST_FRACTION of `rows`, or truncates as many against `policy`."""
    drops_too_many = get_required_length([row.minimum for row in rows]) > max_length
    complete_length = get_required_length([row.complete for row in rows])
    if not drops_too_many and (policy.allows_truncation or complete_length <= max_length):
        return
    lost_count = sum((row.minimum if drops_too_many else row.complete) > max_length for row in rows)
    raise UserError(
        f"{lost_count:,} of the {len(rows):,} rows of {source_name} would be "
        f"{'dropped' if drops_too_many else 'truncated'} at {policy.describe_limit(max_length)}. At most "
        f"{MAX_LOST_FRACTION:.0%} may be, and {1 - MAX_LOST_FRACTION:.0%} fit in {complete_length:,} tokens. "
        f"{policy.remedy}" + ("" if drops_too_many else f". To accept truncation, set `train.max_length: {max_length}`")
    )
