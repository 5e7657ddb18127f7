"""Formats the rows of `benchmarks.parquet` for the HTML report and the model cards."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from cpift.evaluation.intervals import ConfidenceInterval


@dataclass(frozen=True)
class BenchmarkScores:
    """All models' results for one task, metric and filter."""

    rows: dict[str, dict[str, Any]]  # by model; a missing value is None

    @property
    def description(self) -> dict[str, Any]:
        """A row, for the columns that are the same for all models."""
        return next(iter(self.rows.values()))

    @property
    def metric_label(self) -> str:
        """The metric, followed by its filter, number of shots and direction where they are not the default."""
        row = self.description
        parts = [
            row["metric"],
            row["filter"] != "none" and row["filter"],
            row["num_fewshot"] and f"{row['num_fewshot']:.0f}-shot",
            row["higher_is_better"] is False and "lower is better",
        ]
        return ", ".join(part for part in parts if part)

    def _format_number(self, number: float, sign: str = "") -> str:
        """Format an accuracy from 0 to 100, and any other metric in its own unit."""
        if self.description["higher_is_better"] and all(0 <= row["value"] <= 1 for row in self.rows.values()):
            return f"{100 * number:{sign}.1f}"
        return f"{number:{sign}.4g}"

    def _format_columns(self, model: str, column: str, prefix: str, sign: str) -> tuple[str, str]:
        value, low, high = (self.rows.get(model, {}).get(name) for name in (column, f"{prefix}low", f"{prefix}high"))
        return (
            "–" if value is None else self._format_number(value, sign),
            "" if low is None or high is None else " to ".join(self._format_number(b, sign) for b in (low, high)),
        )

    def format_value(self, model: str) -> tuple[str, str]:
        """Return the value of `model` and its interval, which is empty if the metric has none."""
        return self._format_columns(model, "value", "ci_", "")

    def format_difference(self, model: str) -> tuple[str, str]:
        """Return the difference of `model` from the base model and its interval."""
        return self._format_columns(model, "difference", "difference_ci_", "+")

    def classify_change(self, model: str) -> str:
        """Return "better" or "worse" if `model` differs significantly from the base model, else an empty string."""
        row = self.rows.get(model, {})
        if row.get("difference_ci_low") is None or row["higher_is_better"] is None:
            return ""
        if not ConfidenceInterval(
            row["difference"], row["difference_ci_low"], row["difference_ci_high"]
        ).is_significant:
            return ""
        return "better" if (row["difference"] > 0) == row["higher_is_better"] else "worse"


def iterate_benchmark_scores(table: pd.DataFrame | None, in_groups: bool = False) -> Iterator[BenchmarkScores]:
    """Yield the scores of the benchmarks that are in no group or, with `in_groups`, of the groups' members."""
    if table is None:
        return
    selected = table[table["group"].notna() == in_groups]
    for _, rows in (
        selected.astype(object).where(selected.notna(), None).groupby(["task", "metric", "filter"], sort=False)
    ):
        yield BenchmarkScores({row["model"]: row for row in rows.to_dict("records")})
