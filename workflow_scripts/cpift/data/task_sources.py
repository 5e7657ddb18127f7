"""Look up a task's data sources by its name in the config."""

from dataclasses import replace
from functools import cache

from cpift.config import SPLITS, Config
from cpift.data.io.sources import SplitSource, TaskSources, find_task_sources
from cpift.errors import UserError

_find_sources_cached = cache(find_task_sources)


def get_task_sources(config: Config, name: str) -> TaskSources:
    task = config.get_task(name)
    if not (task.train or task.evaluation_only):
        raise UserError(
            f"config: {config.get_task_key(name)}.train: required, unless the target is a merge without a scale "
            f"search, such as {config.output}/fused"
        )
    return _find_sources_cached(task)


def get_retention_source(config: Config) -> SplitSource:
    """Return the source in `retention.data`, with no held-out rows split off."""
    assert config.retention
    return replace(_find_sources_cached(config.retention.describe_source()).by_split["train"], derived_splits=())


def get_source_split(config: Config, task: str, split: str) -> str:
    """Return the split whose source provides the rows of `split`: `split` itself, or the one it is split off."""
    return next(
        name for name, source in get_task_sources(config, task).by_split.items() if split in source.output_splits
    )


def list_sources_up_to(config: Config, split: str) -> list[tuple[str, str]]:
    """Return (task, split) for each source of `split` and of earlier splits, except for inherited tasks."""
    tasks = [task for task in config.all_task_names if task not in config.inherited_tasks]
    splits = SPLITS[: SPLITS.index(split) + 1]
    return [(task, source) for task in tasks for source in get_task_sources(config, task).by_split if source in splits]
