"""Builds a task's summary.json from its sources' reports and the decontamination counts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cpift.config import SPLITS
from cpift.data.dataset import Example
from cpift.data.io.sources import HELD_OUT_SPLITS
from cpift.utils.parquet import FORMAT_VERSION

TaskSummary = dict[str, Any]
BySplit = Mapping[str, Mapping[str, Any]]


@dataclass
class SplitCounts:
    """Statistics of one split.

    `kept`, `too_long`, `truncated` and `leaked` count examples, and one row may yield several.
    """

    rows: int = 0  # Excludes the rows in `over_cap`.
    kept: int = 0
    unanswered: int = 0
    too_long: int = 0
    truncated: int = 0
    over_cap: int = 0  # Rows excluded by `max_examples`.
    leaked: int = 0  # Held-out examples removed because a task trains or validates on them.
    tokens: int = 0
    supervised_tokens: int = 0
    longest: int = 0

    def add_example(self, example: Example) -> None:
        self.kept += 1
        self.tokens += len(example.input_ids)
        self.supervised_tokens += int(np.count_nonzero(example.loss_mask))
        self.longest = max(self.longest, len(example.input_ids))

    def merge_counts(self, other: SplitCounts) -> None:
        """Add the counts of `other` to this object, and keep the larger `longest`."""
        for name, count in vars(other).items():
            setattr(self, name, max(self.longest, count) if name == "longest" else getattr(self, name) + count)


def summarize_task(reports: BySplit, held_out: BySplit, skipped: Mapping[str, str]) -> TaskSummary:
    """Build a task's summary from its `tokenize_source` reports and `decontaminate_tables` counts, both by split."""
    reports = {split: reports[split] for split in SPLITS if split in reports}
    # Use only the first source's answer type, so that changing the test file cannot change the task's metric.
    first_report = next(iter(reports.values()), {"short_answers": False, "sample": ""})
    summary = {
        "splits": {split: counts for report in reports.values() for split, counts in report["splits"].items()},
        "longest_answer": max((report["longest_answer"] for report in reports.values()), default=0),
        "required_length": reports.get("train", {}).get("required_length", 0),
        "short_answers": first_report["short_answers"],
        "sample": first_report["sample"],
        "sha256": {split: report["sha256"] for split, report in reports.items() if report["sha256"]},
        "files": {split: report["files"] for split, report in reports.items()},
        "skipped_files": dict(skipped),
        "notes": list(dict.fromkeys(note for report in reports.values() for note in report["notes"])),
        "unused_columns": sorted({name for report in reports.values() for name in report["unused_columns"]}),
    }
    # These keys exist only for tasks with tool calls, because other jobs' cache keys include the summary's hash.
    if call_report := next((report for report in reports.values() if "tool_call_fraction" in report), None):
        summary |= {key: call_report[key] for key in ("tool_call_fraction", "parses_tool_calls")}
    return apply_held_out_counts(summary, held_out)


def apply_held_out_counts(summary: Mapping[str, Any], held_out: BySplit) -> TaskSummary:
    """Return `summary` updated with the `decontaminate_tables` counts in `held_out`.

    `summary` may come from the run in `extends`, so the `leaked` counts accumulate.
    """
    splits = {split: asdict(SplitCounts()) | summary["splits"].get(split, {}) for split in SPLITS}
    for split, counts in held_out.items():
        splits[split].pop("turns", None)
        splits[split] |= {**counts, "leaked": splits[split]["leaked"] + counts["leaked"]}
    # Always 0 and never read, but other jobs' cache keys include the hash of summary.json.
    shared = dict.fromkeys(HELD_OUT_SPLITS, 0)
    return {**summary, "splits": splits, "shared_prompts": shared, "format_version": FORMAT_VERSION}
