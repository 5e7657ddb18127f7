"""Run lm-evaluation-harness on one model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.benchmark_job import BENCHMARK_DATA_DIRECTORY, BENCHMARK_SUMMARY_FILE, HarnessJobConfig
from cpift.config.schema import Precision
from cpift.resources.workload import Workload
from cpift.utils.files import read_json
from cpift.utils.job_context import JobContext
lazy from cpift.checkpoint.manifest import Manifest
lazy from cpift.evaluation.benchmarks.model_options import build_model_args
lazy from cpift.evaluation.benchmarks.table import MODEL_RESULT_SCHEMA
lazy from cpift.models.factory import start_runtime
lazy from cpift.utils.parquet import write_table


@dataclass(frozen=True, kw_only=True)
class BenchmarkConfig(HarnessJobConfig):
    resource_class = "inference"
    precision: Precision

    @classmethod
    def from_config(cls, config: Config, model: str) -> Self:
        return cls.from_section(config, precision=config.precision)

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        try:
            summary = read_json(config.output_directory / BENCHMARK_DATA_DIRECTORY / BENCHMARK_SUMMARY_FILE)
        except OSError, ValueError:  # The estimate is repeated once the download has finished.
            summary = {"tokens": 0}
        return replace(workload, benchmark_tokens=summary["tokens"])


def run(job_config: BenchmarkConfig, context: JobContext, *, base: Path, model: Path, data: Path, table: Path) -> None:
    from cpift.evaluation.benchmarks.harness import evaluate_model  # imports the optional dependency

    runtime = start_runtime(Manifest.load(base), job_config.precision, context)
    model_args = build_model_args(base, runtime, job_config.precision) | job_config.benchmarks.model_args
    write_table(table, evaluate_model(model, model_args, job_config.benchmarks, data), MODEL_RESULT_SCHEMA)
