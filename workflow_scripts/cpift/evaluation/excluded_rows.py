"""Counts the rows of a split that were excluded from training or scoring."""

from collections.abc import Mapping
from typing import Any

_DROP_REASONS = {"too_long": "too long", "unanswered": "with no answer", "leaked": "seen in training"}


def count_excluded_rows(summary: Mapping[str, Any], split: str, used_count: int | None = None) -> dict[str, int]:
    """Return the nonzero counts of excluded rows in `split` by reason, from a task's data `summary`.

    Pass the number of scored turns as `used_count` if they may be a sample of the kept rows' turns.
    """
    counts = summary.get("splits", {}).get(split, {})
    by_reason = {reason: counts.get(key, 0) for key, reason in _DROP_REASONS.items()}
    by_reason["over max_examples"] = counts.get("over_cap", 0)
    if used_count is not None:
        by_reason[f"over max_{split}_examples"] = counts.get("turns", counts.get("kept", 0)) - used_count
    return {reason: count for reason, count in by_reason.items() if count > 0}
