"""Compute the Jaccard overlap of each pair of cores."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.job_config import JobConfig, zip_by_task
from cpift.utils.job_context import JobContext
lazy from cpift.checkpoint.manifest import Manifest
lazy from cpift.cores.overlap import OVERLAP_SCHEMA, compute_overlaps
lazy from cpift.cores.selection import CoreMask
lazy from cpift.utils.parquet import write_table


@dataclass(frozen=True, kw_only=True)
class OverlapConfig(JobConfig):
    resource_class = "weights"
    tasks: list[str]

    @classmethod
    def from_config(cls, config: Config, branch: str) -> Self:
        return cls(tasks=config.train_task_names)


def run(job_config: OverlapConfig, context: JobContext, *, base: Path, cores: Sequence[Path], table: Path) -> None:
    manifest = Manifest.load(base)
    core_masks = zip_by_task(job_config.tasks, (CoreMask(core, manifest) for core in cores))
    write_table(table, compute_overlaps(manifest, core_masks, context.threads), OVERLAP_SCHEMA)
