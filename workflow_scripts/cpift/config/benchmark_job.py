"""The job config that the steps which call lm-evaluation-harness share, and the models that are benchmarked."""

from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Self

from cpift.config import Config
from cpift.config.baselines import TrainedBaseline
from cpift.config.benchmarks import Benchmarks
from cpift.config.job_config import JobConfig, config_field

BENCHMARK_DATA_DIRECTORY = ".cpift/benchmark-data"
BENCHMARK_SUMMARY_FILE = "summary.json"  # in BENCHMARK_DATA_DIRECTORY


def list_benchmarked_models(config: Config) -> list[str]:
    """Return `base`, followed by `final` and the trained baselines if the run trains any task."""
    return ["base", *(["final", *config.get_baselines(TrainedBaseline)] if config.train_task_names else [])]


@dataclass(frozen=True, kw_only=True)
class HarnessJobConfig(JobConfig):
    benchmarks: Benchmarks
    # A release may change a task's prompt, and all models must be scored by the same one.
    harness_version: str | None = config_field("lm_eval version")

    @classmethod
    def from_section(cls, config: Config, **fields: Any) -> Self:
        """Build a job config from the `benchmarks` section of `config`, and the subclass's `fields`."""
        assert config.benchmarks
        version = next((distribution.version for distribution in distributions(name="lm_eval")), None)
        return cls(benchmarks=config.benchmarks, harness_version=version, **fields)

    def get_user_files(self) -> dict[str, list[Path]]:
        return {"benchmarks.include_path": self.benchmarks.find_task_files()}

    def get_cache_key_fields(self) -> dict[str, Any]:
        """Return the cache key fields without `include_path`, whose files are hashed instead."""
        return {key: value for key, value in super().get_cache_key_fields().items() if key != "benchmarks.include_path"}
