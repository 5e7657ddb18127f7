"""Write one held-out split of every task, without the rows that any task has in an earlier split."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cpift.config import SPLITS, Config
from cpift.config.extension import SUPERSEDED_DIRECTORY
from cpift.config.job_config import JobConfig, config_field, zip_by_task
from cpift.data.task_sources import get_task_sources, list_sources_up_to
from cpift.utils.files import read_json, write_json
from cpift.utils.job_context import JobContext
lazy from cpift.data.preprocessed_source import PreprocessedTask, build_task_summaries, decontaminate_split


@dataclass(frozen=True, kw_only=True)
class DecontaminateConfig(JobConfig):
    version = 2
    resource_class = "weights"
    split: str
    tasks: list[str]
    must_remain: list[str]  # tasks for which an empty split is an error
    extended: list[str]
    sources: list[str]  # formatted as `task/split`
    skipped: dict[str, dict[str, str]] = config_field("skipped files")

    @classmethod
    def from_config(cls, config: Config, split: str) -> Self:
        """Build the job config for `split`.

        The validation job ignores test sources. Training reads the validation tables, so an edit to test data would
        otherwise retrain models.
        """
        sources, is_last_split = list_sources_up_to(config, split), split == SPLITS[-1]
        return cls(
            split=split,
            tasks=config.all_task_names,
            must_remain=[] if is_last_split else config.train_task_names,
            extended=sorted(config.inherited_tasks),
            sources=[f"{task}/{source}" for task, source in sources],
            skipped={task: get_task_sources(config, task).skipped for task, _ in sources if is_last_split},
        )


def run(
    job_config: DecontaminateConfig,
    context: JobContext,
    *,
    train: Sequence[Path],
    prepared: Sequence[Path] = (),
    extended: Path | None = None,
    earlier_counts: Path | None = None,
    tables: Sequence[Path],
    origins: Sequence[Path],
    counts: Path,
    summary: Sequence[Path],
) -> None:
    source_directories, tasks = dict(zip(job_config.sources, prepared, strict=True)), {}
    for task, table in zip_by_task(job_config.tasks, train).items():
        if extended and task in job_config.extended:
            tasks[task] = PreprocessedTask.from_extended_run(table, extended / task)
        else:
            sources = {
                Path(name).name: directory
                for name, directory in source_directories.items()
                if Path(name).parent.name == task
            }
            tasks[task] = PreprocessedTask.from_sources(table, sources, job_config.skipped.get(task, {}))
    counts_by_split = read_json(earlier_counts) if earlier_counts else {}
    superseded = sorted((extended / SUPERSEDED_DIRECTORY).iterdir()) if extended else []
    output_tables, provenance_tables = zip_by_task(tasks, tables), zip_by_task(tasks, origins)
    counts_by_split[job_config.split] = decontaminate_split(
        job_config.split, tasks, output_tables, job_config.must_remain, superseded, provenance_tables
    )
    write_json(counts, counts_by_split)
    for path, content in zip(summary, build_task_summaries(tasks, counts_by_split).values(), strict=True):
        write_json(path, content)
