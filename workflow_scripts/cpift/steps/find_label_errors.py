"""Find the training rows whose labels the final model considers least likely.

Only tasks with short answers are checked, because a long answer has a low likelihood even if it is correct.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.job_config import ComputeConfig, JobConfig, config_field
from cpift.resources.constants import MAX_LABEL_ERROR_ROWS
from cpift.resources.workload import Workload
from cpift.utils.files import read_json
from cpift.utils.job_context import JobContext
lazy from cpift.checkpoint.safetensors_io import Checkpoint
lazy from cpift.data.preprocessed_source import SOURCE_REPORT_FILE, get_table_paths
lazy from cpift.evaluation.label_errors import LABEL_ERROR_SCHEMA, find_label_errors
lazy from cpift.models.factory import allocate_inference_model
lazy from cpift.utils.parquet import write_table


@dataclass(frozen=True, kw_only=True)
class FindLabelErrorsConfig(JobConfig):
    resource_class = "inference"
    tasks: list[str]
    compute: ComputeConfig = config_field("")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(tasks=config.probe_task_names, compute=ComputeConfig.from_config(config))

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        return replace(workload, row_limits={"train": MAX_LABEL_ERROR_ROWS})


def run(
    job_config: FindLabelErrorsConfig,
    context: JobContext,
    *,
    base: Path,
    model: Path,
    train: Sequence[Path] = (),
    prepared: Sequence[Path] = (),
    table: Path,
) -> None:
    rows, tables_by_task = [], {}
    for task, token_table, directory in zip(job_config.tasks, train, prepared, strict=True):
        if read_json(directory / SOURCE_REPORT_FILE)["short_answers"]:
            tables_by_task[task] = get_table_paths(directory, "train")._replace(tokens=token_table)
    if tables_by_task:
        loaded_model = allocate_inference_model(base, job_config.compute, context)
        loaded_model.load_weights(Checkpoint(model, loaded_model.manifest).read_block, context.threads)
        with loaded_model.fixed_weights():
            rows = find_label_errors(loaded_model, tables_by_task)
    write_table(table, rows, LABEL_ERROR_SCHEMA)
