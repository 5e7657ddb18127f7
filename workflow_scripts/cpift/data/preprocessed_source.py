"""Loads the outputs of the `prepare` rule, and builds the decontaminated held-out tables and summaries from them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cpift.config import SPLITS
from cpift.data.decontamination import TokenTablePaths, decontaminate_tables
from cpift.data.statistics import BySplit, TaskSummary, apply_held_out_counts, summarize_task
from cpift.migrations import find_provenance_table, migrate_task_summary
from cpift.utils.files import read_json

SOURCE_REPORT_FILE = "report.json"


def get_table_paths(directory: Path, split: str) -> TokenTablePaths:
    """Return the paths of the token, prompt hash and provenance tables of `split` in `directory`."""
    return TokenTablePaths(*(directory / f"{split}{suffix}.parquet" for suffix in ("", "-prompts", "-origins")))


@dataclass(frozen=True)
class PreprocessedTask:
    """A task's token tables and summary before decontamination."""

    tables: Mapping[str, TokenTablePaths]  # By split.
    summary: TaskSummary

    @classmethod
    def from_sources(cls, train: Path, sources: Mapping[str, Path], skipped: Mapping[str, str]) -> PreprocessedTask:
        """Load a task from `sources`, which maps each source's split to the output directory of its `prepare` job."""
        reports = {split: read_json(directory / SOURCE_REPORT_FILE) for split, directory in sources.items()}
        tables = {
            split: get_table_paths(sources[source_split], split)
            for source_split, report in reports.items()
            for split in report["splits"]
        }
        if "train" in tables:
            tables["train"] = tables["train"]._replace(tokens=train)
        return cls(tables, summarize_task(reports, {}, skipped))

    @classmethod
    def from_extended_run(cls, train: Path, directory: Path) -> PreprocessedTask:
        """Load a task from the tables and summary that were imported into `directory` from the run in `extends`."""
        tables = {}
        for split in SPLITS[1:]:
            table = get_table_paths(directory, split)
            tables[split] = TokenTablePaths(table.tokens, provenance=find_provenance_table(table.provenance))
        return cls(
            tables | {"train": TokenTablePaths(train)}, migrate_task_summary(read_json(directory / "summary.json"))
        )


def decontaminate_split(
    split: str,
    tasks: Mapping[str, PreprocessedTask],
    output_paths: Mapping[str, Path],
    required_tasks: Collection[str] = (),
    superseded: Sequence[Path] = (),
    provenance_paths: Mapping[str, Path] | None = None,
) -> BySplit:
    """Write each task's `split` table without prompts from any task's earlier splits. Return each task's counts.

    Validation is checked against train, and test against train and validation. `superseded` lists additional tables to
    check against: those that the run in `extends` trained on and this run does not.
    """
    earlier_splits: Sequence[str] = SPLITS[: SPLITS.index(split)]
    seen = [table for task in tasks.values() for name, table in task.tables.items() if name in earlier_splits]
    candidates = {name: task.tables[split] for name, task in tasks.items() if split in task.tables}
    return decontaminate_tables(
        candidates, [*seen, *map(TokenTablePaths, superseded)], output_paths, required_tasks, provenance_paths
    )


def build_task_summaries(
    tasks: Mapping[str, PreprocessedTask], held_out: Mapping[str, BySplit]
) -> dict[str, TaskSummary]:
    """Return each task's final summary. `held_out` maps each split to the result of `decontaminate_split`."""
    return {
        name: apply_held_out_counts(task.summary, {split: counts[name] for split, counts in held_out.items()})
        for name, task in tasks.items()
    }
