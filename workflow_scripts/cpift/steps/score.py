"""Compute each model's metrics, confidence intervals and paired comparisons from its predictions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.evaluation_job import MetricsConfig, get_tasks_by_model
from cpift.config.job_config import JobConfig, config_field, unhashed_field, zip_by_task
from cpift.config.metrics import resolve_metrics
from cpift.utils.files import read_json
from cpift.utils.job_context import JobContext
lazy from cpift.evaluation.scoring import score_outputs
lazy from cpift.report.comparison import render_comparison
lazy from cpift.utils.parquet import write_table


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(JobConfig):
    version = 5
    resource_class = "local"
    models: list[str]
    metrics: MetricsConfig = config_field("")
    seed: int
    judge_cache: Path = unhashed_field()

    @classmethod
    def from_config(cls, config: Config) -> Self:
        models, judge_cache = list(get_tasks_by_model(config)), config.output_directory / ".cpift/judge"
        return cls(
            models=models, metrics=MetricsConfig.from_config(config), seed=config.data_seed, judge_cache=judge_cache
        )

    @classmethod
    def for_comparison(cls, config: Config) -> Self:
        return replace(cls.from_config(config), models=["base", *(compared.name for compared in config.compare)])

    def get_user_files(self) -> dict[str, list[Path]]:
        return self.metrics.find_metric_files()


def run(
    job_config: ScoreConfig,
    context: JobContext,
    *,
    answers: Sequence[Path],
    summary: Sequence[Path],
    validation_origins: Sequence[Path],
    test_origins: Sequence[Path],
    scores: Path,
    means: Path,
    comparisons: Path,
    predictions: Path,
    verdict: Path | None = None,
) -> None:
    paths_by_model = defaultdict(list)
    for label, path in zip(job_config.models, answers, strict=True):
        # All probes are scored as one model.
        paths_by_model["probe" if label.startswith("probe-") else label].append(path)
    tasks, judge = job_config.metrics.tasks, job_config.metrics.get_judge_with_secrets()
    summaries = zip_by_task(sorted(tasks), map(read_json, summary))
    splits = {"validation": validation_origins, "test": test_origins}
    provenance_tables = {
        (task, split): path for split in splits for task, path in zip_by_task(sorted(tasks), splits[split]).items()
    }
    tables = score_outputs(
        paths_by_model, tasks, summaries, judge, job_config.judge_cache, job_config.seed, provenance_tables
    )
    if verdict:
        metrics = {name: resolve_metrics(task.metrics, summaries[name])[0] for name, task in tasks.items()}
        verdict.write_text(render_comparison(tables, job_config.models, metrics), encoding="utf-8")
    write_table(scores, tables.scores)
    write_table(means, tables.means)
    write_table(comparisons, tables.comparisons)
    write_table(predictions, tables.predictions)
