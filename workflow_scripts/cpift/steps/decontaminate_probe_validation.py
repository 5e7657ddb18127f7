"""Write a probe's validation table, without the rows that are in the same task's training table.

Other tasks are ignored, so that a change to their data does not retrain this task's probe.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.job_config import JobConfig
from cpift.utils.job_context import JobContext
lazy from cpift.data.decontamination import decontaminate_tables
lazy from cpift.data.preprocessed_source import get_table_paths


@dataclass(frozen=True, kw_only=True)
class DecontaminateProbeValidationConfig(JobConfig):
    version = 2
    resource_class = "weights"
    task: str

    @classmethod
    def from_config(cls, config: Config, task: str) -> Self:
        return cls(task=task)


def run(
    job_config: DecontaminateProbeValidationConfig,
    context: JobContext,
    *,
    train: Path,
    prepared_train: Path,
    prepared_validation: Path,
    table: Path,
) -> None:
    task, training_table = job_config.task, get_table_paths(prepared_train, "train")._replace(tokens=train)
    decontaminate_tables(
        {task: get_table_paths(prepared_validation, "validation")}, [training_table], {task: table}, [task]
    )
