"""Select a random core of the same size as a task's core, for the `random_cores` ablation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.job_config import JobConfig
from cpift.resources.workload import Workload, describe_core_selection
from cpift.utils.job_context import JobContext
lazy from cpift.cores.selection import Delta
lazy from cpift.utils.parquet import open_table
lazy from cpift.utils.seeding import derive_seed


@dataclass(frozen=True, kw_only=True)
class RandomCoresConfig(JobConfig):
    resource_class = "weights"
    task: str
    seed: int

    @classmethod
    def from_config(cls, config: Config, branch: str, task: str) -> Self:
        return cls(task=task, seed=config.training_seed)

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        return describe_core_selection(workload, config)


def run(
    job_config: RandomCoresConfig,
    context: JobContext,
    *,
    base: Path,
    origin: Path,
    probe: Path,
    true_core: Path,
    core: Path,
) -> None:
    delta, core_size = (
        Delta.from_checkpoints(base, origin, probe, context.threads),
        open_table(true_core).metadata.num_rows,
    )
    parts = delta.select_random(core_size, derive_seed(job_config.seed, "random core", job_config.task))
    delta.write_core(core, parts, job_config.task)
