"""Validate the benchmarks and download their datasets, so that the jobs that run them need no network."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from cpift.config.benchmark_job import BENCHMARK_SUMMARY_FILE, HarnessJobConfig
from cpift.errors import UserError
from cpift.utils.files import write_json
from cpift.utils.job_context import JobContext


@dataclass(frozen=True, kw_only=True)
class DownloadBenchmarksConfig(HarnessJobConfig):
    resource_class = "local"


def run(job_config: DownloadBenchmarksConfig, context: JobContext, *, data: Path) -> None:
    if not find_spec("lm_eval"):
        raise UserError(
            "benchmarks: lm-evaluation-harness is not installed. Run `pip install lm-eval`, or remove `benchmarks`."
        )
    from cpift.evaluation.benchmarks.harness import download_tasks

    data.mkdir()
    write_json(data / BENCHMARK_SUMMARY_FILE, {"tokens": download_tasks(job_config.benchmarks, data)})
