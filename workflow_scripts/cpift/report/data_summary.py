"""Describes each task's preprocessed data, for the preflight check and the report."""

from collections.abc import Iterator, Mapping
from typing import Any

from cpift.config import SPLITS
from cpift.data.io.discovery import METADATA_FILE_REASON
from cpift.utils.formatting import escape_unprintable, format_text_table, truncate_middle

_MAX_EXAMPLE_LENGTH = 300
_DATA_LOSS_DESCRIPTIONS = {
    "unanswered": "dropped for having no answer",
    "too_long": "dropped as too long",
    "truncated": "truncated",
}
_CONTAMINATION_DESCRIPTIONS = {"validation": "trains on", "test": "trains or validates on"}


def describe_data(summaries: Mapping[str, Mapping[str, Any]], metrics: Mapping[str, str]) -> Iterator[str]:
    """Yield a table of row and token counts, then each task's source files and one tokenized example.

    Together with `describe_data_warnings`, the output accounts for every file, row and column.
    """
    table = [["rows kept", *SPLITS, "training tokens", "supervised", "metric"]]
    for task, summary in summaries.items():
        splits = summary["splits"]
        counts = (
            *(splits[split]["kept"] for split in SPLITS),
            splits["train"]["tokens"],
            splits["train"]["supervised_tokens"],
        )
        table.append([task, *(f"{count:,}" for count in counts), escape_unprintable(metrics[task])])
    yield format_text_table(table)
    yield "\nEach task's sources, and an example with its supervised tokens in ⟦ ⟧:"
    for task, summary in summaries.items():
        yield escape_unprintable(f"{task}: {'; '.join(_describe_sources(summary))}")
        yield f"  {escape_unprintable(truncate_middle(summary['sample'], _MAX_EXAMPLE_LENGTH))}"


def _describe_sources(summary: Mapping[str, Any]) -> Iterator[str]:
    for split in (split for split in SPLITS if split in summary["files"]):
        yield f"{split} from " + ", ".join(
            f"{name} ({count:,} rows)" for name, count in summary["files"][split].items()
        )
    if excess_count := summary["splits"]["train"]["over_cap"]:
        yield f"max_examples leaves out {excess_count:,} training rows"
    for split in (split for split in SPLITS if "turns" in summary["splits"][split]):
        yield f"{summary['splits'][split]['turns']:,} {split} turns"
    if metadata_files := [name for name, reason in summary["skipped_files"].items() if reason == METADATA_FILE_REASON]:
        yield f"{METADATA_FILE_REASON}: {', '.join(metadata_files)}"


def describe_data_warnings(task: str, summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield one line for each kind of row, file or column that `task` dropped, skipped or did not use."""
    return (escape_unprintable(f"{task}: {warning}") for warning in _collect_warnings(summary))


def _collect_warnings(summary: Mapping[str, Any]) -> Iterator[str]:
    splits = summary["splits"]
    totals = {
        description: sum(counts[key] for counts in splits.values())
        for key, description in _DATA_LOSS_DESCRIPTIONS.items()
    }
    if descriptions := [f"{count:,} {description}" for description, count in totals.items() if count]:
        yield f"of its rows, {', '.join(descriptions)}"
    for split, usage in _CONTAMINATION_DESCRIPTIONS.items():
        counts = splits[split]
        if counts["leaked"]:
            yield f"removed {counts['leaked']:,} {split} rows that a task {usage}; {counts['kept']:,} are left"
        if counts["rows"] and not counts["kept"]:
            yield f"no {split} row is left, so the task has no {split} score"
    files_by_reason: dict[str, list[str]] = {}
    for name, reason in summary["skipped_files"].items():
        files_by_reason.setdefault(reason, []).append(name)
    yield from (
        f"skipped {', '.join(names)}: {reason}"
        for reason, names in files_by_reason.items()
        if reason != METADATA_FILE_REASON
    )
    if not summary.get("parses_tool_calls", True):
        yield "`tool_call` is not scored, as the template's calls cannot be parsed. Use `chat_template: chatml`"
    yield from summary["notes"]
    if summary["unused_columns"]:
        yield f"unused columns: {', '.join(summary['unused_columns'])}"
