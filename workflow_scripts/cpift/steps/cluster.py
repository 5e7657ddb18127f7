"""Cluster the tasks by the overlap of their cores, and order the clusters into stages."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.job_config import JobConfig, config_field
from cpift.config.sweep import Variants
from cpift.utils.job_context import JobContext
lazy from cpift.cores.clustering import cluster_tasks, group_tasks_by_stage
lazy from cpift.utils.parquet import read_rows, write_table

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ClusterConfig(JobConfig):
    resource_class = "local"
    tasks: list[str]
    replayed: list[str]
    threshold: float = config_field("cluster.threshold")
    order: list[str] = config_field("cluster.order")
    seed: int

    @classmethod
    def from_config(cls, config: Config, branch: str) -> Self:
        threshold, order = Variants(config).get_variant(branch).threshold, config.cluster.order
        return cls(
            tasks=config.train_task_names,
            replayed=config.replay_task_names,
            threshold=threshold,
            order=order,
            seed=config.training_seed,
        )


def run(job_config: ClusterConfig, context: JobContext, *, overlap: Path, table: Path) -> None:
    pairwise_overlaps = read_rows(overlap)
    clusters = cluster_tasks(
        job_config.tasks,
        pairwise_overlaps,
        job_config.threshold,
        job_config.order,
        job_config.seed,
        job_config.replayed,
    )
    write_table(table, clusters)
    log.info(" → ".join(" + ".join(tasks) for tasks in group_tasks_by_stage(clusters)))
