"""Combine the models' benchmark results into one table, with intervals and paired differences from the base model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.benchmark_job import list_benchmarked_models
from cpift.config.job_config import JobConfig
from cpift.utils.job_context import JobContext
lazy from cpift.evaluation.benchmarks.table import BENCHMARK_SCHEMA, build_benchmark_rows
lazy from cpift.utils.parquet import read_rows, write_table


@dataclass(frozen=True, kw_only=True)
class ScoreBenchmarksConfig(JobConfig):
    resource_class = "local"
    models: list[str]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(models=list_benchmarked_models(config))


def run(job_config: ScoreBenchmarksConfig, context: JobContext, *, results: Sequence[Path], table: Path) -> None:
    rows_by_model = dict(zip(job_config.models, map(read_rows, results), strict=True))
    write_table(table, build_benchmark_rows(rows_by_model), BENCHMARK_SCHEMA)
