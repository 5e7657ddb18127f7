"""Select a task's core: the elements that changed most between the origin model and the task's probe."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.job_config import JobConfig, config_field, unhashed_field
from cpift.config.sweep import Variants
from cpift.resources.workload import Workload, describe_core_selection
from cpift.utils.job_context import JobContext
lazy from cpift.cores.selection import DELTA_SCHEMA, Delta, compute_core_size
lazy from cpift.utils.parquet import write_table

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class CoresConfig(JobConfig):
    resource_class = "weights"
    percent: float = config_field("core.percent")
    task: str = unhashed_field()  # only a label in the table, whose path already names the task

    @classmethod
    def from_config(cls, config: Config, branch: str, task: str) -> Self:
        return cls(percent=Variants(config).get_variant(branch).percent, task=task)

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        return describe_core_selection(workload, config)


def run(
    job_config: CoresConfig, context: JobContext, *, base: Path, origin: Path, probe: Path, core: Path, deltas: Path
) -> None:
    delta = Delta.from_checkpoints(base, origin, probe, context.threads)
    core_size = compute_core_size(job_config.percent, delta.parameter_count)
    delta_rows = delta.write_core(core, delta.select_largest(core_size), job_config.task)
    write_table(deltas, delta_rows, DELTA_SCHEMA)
    if (selected_count := sum(row["core_count"] for row in delta_rows)) < core_size:
        log.info(f"only {selected_count:,} elements changed, so the core is smaller than its target of {core_size:,}")
