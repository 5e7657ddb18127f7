"""Compute one model's losses and generated answers on the held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cpift.config.evaluation_job import PredictionJobConfig
from cpift.utils.files import read_json
from cpift.utils.job_context import JobContext
lazy from cpift.checkpoint.lora_adapter import open_checkpoint
lazy from cpift.evaluation.predict import build_held_out_task, predict_held_out_rows
lazy from cpift.evaluation.scoring import OUTPUT_SCHEMA
lazy from cpift.models.factory import allocate_inference_model
lazy from cpift.utils.parquet import write_table


@dataclass(frozen=True, kw_only=True)
class PredictConfig(PredictionJobConfig):
    resource_class = "inference"


def run(
    job_config: PredictConfig,
    context: JobContext,
    *,
    base: Path,
    model: Path,
    origin: Path | None = None,
    validation: Sequence[Path],
    test: Sequence[Path],
    summary: Sequence[Path],
    table: Path,
) -> None:
    loaded_model = allocate_inference_model(base, job_config.compute, context)
    loaded_model.load_weights(open_checkpoint(model, loaded_model.manifest, origin or base).read_block, context.threads)
    inputs = zip(job_config.tasks, summary, validation, test, strict=True)
    tasks = [
        build_held_out_task(task, read_json(path), tables, **job_config.get_task_options(task))
        for task, path, *tables in inputs
    ]
    write_table(table, predict_held_out_rows(loaded_model, tasks), OUTPUT_SCHEMA)
