"""A finished run's tables, with the lookups that the HTML report and the terminal summary share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from cpift.config.metrics import ScoredTask, resolve_metrics
from cpift.evaluation.excluded_rows import count_excluded_rows
from cpift.evaluation.intervals import ConfidenceInterval
from cpift.evaluation.statistics import MIN_EVALUATION_ROWS
from cpift.resources.constants import CALIBRATION_COST
from cpift.training.consolidation_result import ConsolidationResult
from cpift.utils.formatting import format_scored_count
from cpift.utils.parquet import open_table

HELD_OUT_SPLITS = ("validation", "test")
_INTERVAL_COLUMNS = ["value", "ci_low", "ci_high"]


def read_tables(paths: Mapping[str, Path]) -> dict[str, pd.DataFrame]:
    """Read the Parquet files in `paths`, keyed by name without the `.parquet` suffix."""
    return {name.removesuffix(".parquet"): open_table(path).read().to_pandas() for name, path in paths.items()}


@dataclass(frozen=True)
class RunResults:
    output_directory: Path
    base_model: str  # the config's `model` value
    seeds: Sequence[int]  # with several seeds, the score tables are aggregated over all seeds
    backbone_kind: str
    is_extension: bool
    tasks: Mapping[str, ScoredTask]  # in the config's order
    model_directories: Mapping[str, str]  # by model, except `probe`; relative to output_directory
    baselines: Sequence[str]
    joint_models: Sequence[str]  # models that were trained on all tasks together
    lineage: Mapping[str, Sequence[str]]  # by model: the training log tables of the model and its ancestors
    tables: Mapping[str, pd.DataFrame]  # by path relative to output_directory, without `.parquet`
    summaries: Mapping[str, Mapping[str, Any]]
    outcome: ConsolidationResult
    job_seconds: Mapping[str, float]  # by job name
    external_models: Mapping[str, str] = field(default_factory=dict)  # `compare` entries: name to `model` value
    weighs_drift: bool = False  # whether the recommendation counts drift; false under `retention: false`

    @cached_property
    def drift(self) -> dict[str, ConfidenceInterval]:
        """The drift of each model that shares the base model's tokenizer."""
        rows = self.tables["drift"][["model", *_INTERVAL_COLUMNS]].to_numpy() if "drift" in self.tables else ()
        return {model: ConfidenceInterval(*interval) for model, *interval in rows}

    @cached_property
    def primary_metrics(self) -> dict[str, str]:
        """Each task's first metric, with `auto` resolved."""
        return {name: resolve_metrics(task.metrics, self.summaries[name])[0] for name, task in self.tasks.items()}

    def get_secondary_metrics(self, task: str) -> list[str]:
        return resolve_metrics(self.tasks[task].metrics, self.summaries[task])[1:]

    @cached_property
    def train_task_names(self) -> list[str]:
        return [name for name, task in self.tasks.items() if task.trained]

    @cached_property
    def model_names(self) -> list[str]:
        """The scored models, in the order of the task that has the most, since not every task has a probe."""
        by_task = self.tables["scores"].groupby("task")["model"].unique()
        return list(max(by_task, key=len, default=[]))

    @cached_property
    def _row_counts(self) -> dict[tuple[str, str], int]:
        return self.tables["scores"].groupby(["task", "split"])["n"].max().to_dict()

    def get_row_count(self, task: str, split: str) -> int:
        """Return the number of scored rows of `task` in `split`."""
        return self._row_counts.get((task, split), 0)

    def format_row_count(self, split: str, task: str | None = None) -> str:
        """Format the number of scored rows of `task`, or of the mean: "20", or "20 of 100" if 80 were excluded."""
        tasks = [task] if task else self.get_tasks_in_mean(split)
        scored_counts = {name: self.get_row_count(name, split) for name in tasks}
        excluded_counts = (
            count_excluded_rows(self.summaries[name], split, count) for name, count in scored_counts.items()
        )
        return format_scored_count(sum(scored_counts.values()), sum(sum(counts.values()) for counts in excluded_counts))

    def has_enough_rows(self, task: str, split: str) -> bool:
        return self.get_row_count(task, split) >= MIN_EVALUATION_ROWS

    def get_tasks_in_mean(self, split: str) -> list[str]:
        """Return the trained tasks that have enough rows in `split` to count in the mean score."""
        return [task for task in self.train_task_names if self.has_enough_rows(task, split)]

    def count_rows_in_mean(self, split: str) -> int:
        return sum(self.get_row_count(task, split) for task in self.get_tasks_in_mean(split))

    def count_contaminated_rows(self, task: str) -> int:
        """Count the held-out rows of `task` that decontamination removed."""
        return sum(self.summaries[task]["splits"][split]["leaked"] for split in HELD_OUT_SPLITS)

    @cached_property
    def _intervals(self) -> dict[tuple[Any, ...], ConfidenceInterval]:
        keys = {
            "scores": ["model", "task", "split", "metric"],
            "means": ["model", "split"],
            "comparisons": ["model", "versus", "task", "split"],
        }
        return {
            (name, *row[: len(columns)]): ConfidenceInterval(*row[len(columns) :])
            for name, columns in keys.items()
            for row in self.tables[name].fillna({"task": ""})[columns + _INTERVAL_COLUMNS].itertuples(index=False)
        }

    def get_score(
        self, model: str, task: str, split: str = "test", metric: str | None = None
    ) -> ConfidenceInterval | None:
        """Return the score on `metric` (default: primary), or None if it is missing or `task` has too few rows."""
        key = ("scores", model, task, split, metric or self.primary_metrics[task])
        return self._intervals.get(key) if self.has_enough_rows(task, split) else None

    def get_mean_score(self, model: str, split: str = "test") -> ConfidenceInterval | None:
        return self._intervals.get(("means", model, split)) if self.get_tasks_in_mean(split) else None

    def get_mean_scores(self, split: str) -> dict[str, float]:
        """Return the mean score by model; empty if no trained task has enough rows in `split`."""
        return {model: mean.value for model in self.model_names if (mean := self.get_mean_score(model, split))}

    def get_paired_difference(self, model: str, versus: str, split: str = "test", task: str = "") -> ConfidenceInterval:
        """Return the score of `model` minus that of `versus`, on `task` or, if `task` is empty, in the mean."""
        return self._intervals["comparisons", model, versus, task, split]

    def get_model_path(self, model: str) -> str:
        """Return the directory of `model`; for the base model or an external model, the name in the config."""
        return {"base": self.base_model, **self.external_models}.get(model) or str(
            self.output_directory / self.model_directories[model]
        )

    def count_training_tokens(self, model: str) -> int:
        """Count the tokens used to train `model` and its ancestors, with calibration tokens weighted by their cost."""
        return sum(self._count_table_tokens(name.removesuffix(".parquet")) for name in set(self.lineage[model]))

    def _count_table_tokens(self, name: str) -> int:
        table = self.tables[name]
        if name == "fusion":
            return CALIBRATION_COST * int(table.groupby("task")["calibration_tokens"].first().sum())
        return int(table["tokens"].sum())
