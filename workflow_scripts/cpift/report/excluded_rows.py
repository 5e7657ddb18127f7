"""Describes the rows that were excluded from training or scoring."""

from collections.abc import Iterator, Mapping
from typing import Any

from cpift.config import SPLITS
from cpift.evaluation.excluded_rows import count_excluded_rows


def describe_excluded_rows(
    summaries: Mapping[str, Any], used_counts: Mapping[tuple[str, str], int], counts_turns: bool = True
) -> Iterator[str]:
    """Yield one sentence for each task that has excluded or truncated rows.

    `used_counts` maps (task, split) to the number of turns that were scored or, without `counts_turns`, of rows.
    """
    for task, summary in summaries.items():
        clauses = []
        for split in SPLITS:
            counts, used_count = summary["splits"][split], used_counts.get((task, split))
            if (turn_count := counts.get("turns")) and used_count is not None:
                available_count, unit = (turn_count, "turns") if counts_turns else (counts["kept"], "rows")
                if used_count < available_count:
                    clauses.append(
                        f"{used_count:,} of {available_count:,} {split} {unit} sampled (max_{split}_examples)"
                    )
                used_count = None
            if by_reason := count_excluded_rows(summary, split, used_count):
                excluded_count = sum(by_reason.values())
                total = excluded_count + (counts["kept"] if used_count is None else used_count)
                reasons = ", ".join(f"{count:,} {reason}" for reason, count in by_reason.items())
                clauses.append(f"{excluded_count:,} of {total:,} {split} rows excluded ({reasons})")
            if counts["truncated"]:
                clauses.append(f"{counts['truncated']:,} {split} rows truncated at max_length")
        if clauses:
            yield f"{task}: {'; '.join(clauses)}."
