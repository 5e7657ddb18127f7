"""Runs one job's training: loads the initial checkpoint, retries on divergence, and writes the metric tables."""

import gc
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from cpift.checkpoint.safetensors_io import Checkpoint
from cpift.config.phase_defaults import Hyperparameters
from cpift.config.rate_search import estimate_learning_rate
from cpift.config.training_job import TrainingJobConfig
from cpift.cores.selection import CoreMask
from cpift.errors import UserError
from cpift.evaluation.validation import VALIDATION_SCHEMA, load_validation_data
from cpift.models.model import LoadedModel
from cpift.training.checkpointing import CheckpointManager
from cpift.training.divergence import DivergenceError
from cpift.training.lora_trainer import LoraTrainer
from cpift.training.metrics_logging import open_metrics_logger
from cpift.training.sampling import Stage
from cpift.training.trackers import forget_tracker_runs
from cpift.training.trainer import STEP_SCHEMA, Trainer, TrainerState, ValidationPlan
from cpift.utils.files import read_json
from cpift.utils.job_context import JobContext
from cpift.utils.parquet import write_table
from cpift.utils.seeding import derive_seed

log = logging.getLogger(__name__)

_MONITORING_VALIDATION_COUNTS = {"backbone": 4}  # validations per stage, by phase; the default is 1
_MAX_RETRIES, _RETRY_LR_DIVISOR = 3, 4


def _build_monitoring_validation(job_config: TrainingJobConfig, job_context: JobContext) -> ValidationPlan:
    """Return a ValidationPlan whose metrics are only logged.

    Its tables do not affect the weights, so they are not declared as job inputs and editing them causes no retraining.
    """
    tables = {task: job_context.output_directory / "data" / task / "validation.parquet" for task in job_config.tasks}
    return ValidationPlan(
        load_validation_data(tables, job_config.watched), _MONITORING_VALIDATION_COUNTS.get(job_config.phase, 1)
    )


def create_trainer(
    model: LoadedModel,
    initial_checkpoint: Path,
    hyperparameters: Hyperparameters,
    job_config: TrainingJobConfig,
    job_context: JobContext,
    **options: Any,
) -> Trainer:
    """Load `initial_checkpoint` into `model`, and return the job's trainer, with `options` as its other fields."""
    model.load_weights(Checkpoint(initial_checkpoint, model.manifest).read_block, job_context.threads)
    job_context.install_stop_handlers()
    trainer_class: type[Trainer] = LoraTrainer if job_config.lora else Trainer
    return trainer_class(
        model,
        hyperparameters,
        _open_checkpoint_manager(model, job_context),
        derive_seed(job_config.seed, *job_config.tasks),
        job_config.save_every_steps,
        stop_requested=lambda: job_context.stop_requested,
        deadline=job_context.deadline,
        task_weights=job_config.weights or {},
        **options,
    )


def _open_checkpoint_manager(model: LoadedModel, job_context: JobContext) -> CheckpointManager:
    return CheckpointManager(job_context.scratch_directory / "resume", model.runtime)


def _resolve_learning_rate(model: LoadedModel, job_config: TrainingJobConfig, rates: Sequence[Path]) -> float:
    """Return the configured rate, or else the geometric mean of the searched `rates`, or else an estimate."""
    if job_config.training.learning_rate != "auto":
        return job_config.training.learning_rate
    if rates:
        return math.prod(read_json(rate) ** (1 / len(rates)) for rate in rates)
    return estimate_learning_rate(model.manifest.parameter_count, bool(job_config.lora))


def fine_tune(
    model: LoadedModel,
    initial_checkpoint: Path,
    stages: Sequence[Stage],
    job_config: TrainingJobConfig,
    job_context: JobContext,
    *,
    steps: Path,
    checks: Path | None = None,
    rates: Sequence[Path] = (),
    cores: Mapping[str, Path] | None = None,
    validation: ValidationPlan | None = None,
    after_stage: Callable[[int], Path | None] = lambda stage: None,
) -> TrainerState:
    """Train `model` from `initial_checkpoint`, and write the step and validation tables to `steps` and `checks`.

    If training diverges at a searched learning rate, restart with a lower one, up to _MAX_RETRIES times. Otherwise
    raise UserError.
    """
    checkpoint_manager = _open_checkpoint_manager(model, job_context)
    learning_rate = _resolve_learning_rate(model, job_config, rates)
    while True:
        retry_count = checkpoint_manager.get_retry_count()
        rate_factor = job_config.training.rate_factor / _RETRY_LR_DIVISOR**retry_count
        hyperparameters = replace(job_config.training, learning_rate=learning_rate, rate_factor=rate_factor)
        metrics_logger = (
            open_metrics_logger(job_context, job_config.tracking)
            if model.runtime.rank == 0
            else nullcontext(lambda *_: None)
        )
        try:
            with metrics_logger as log_metrics:
                state = create_trainer(
                    model,
                    initial_checkpoint,
                    hyperparameters,
                    job_config,
                    job_context,
                    cores={task: CoreMask(table, model.manifest) for task, table in (cores or {}).items()},
                    validation=validation or _build_monitoring_validation(job_config, job_context),
                    after_stage=after_stage,
                    log_metrics=log_metrics,
                    checks_divergence=True,
                    retry_count=retry_count,
                ).run(stages)
            break
        except DivergenceError as error:
            peak_learning_rate = hyperparameters.peak_learning_rate
            cause = f"training diverged at a peak learning rate of {peak_learning_rate:.3g}: {error}"
            if job_config.training.learning_rate != "auto" or retry_count >= _MAX_RETRIES:
                raise UserError(f"{cause}. No output was written. {_get_remedy(job_config, retry_count)}") from None
        next_learning_rate = peak_learning_rate / _RETRY_LR_DIVISOR
        log.warning(f"{cause}. Retry {retry_count + 1} of {_MAX_RETRIES}, with learning rate {next_learning_rate:.3g}")
        checkpoint_manager.record_retry()
        if model.runtime.rank == 0:
            forget_tracker_runs(job_context)
        gc.collect()  # the optimizer's moments must be freed before the next ones are allocated
    if model.runtime.rank == 0:
        write_table(steps, state.steps, STEP_SCHEMA)
        if checks:
            write_table(checks, state.checks, VALIDATION_SCHEMA)
    return state


def _get_remedy(job_config: TrainingJobConfig, retry_count: int) -> str:
    sections = f"`train` or `{job_config.phase}`" + " (global or per task)" * (job_config.phase == "probe")
    if retry_count:
        return (
            f"{retry_count} higher learning rates also diverged. "
            f"Check the data, or set a lower `learning_rate` in {sections}"
        )
    return f"Lower `learning_rate`, which is {job_config.training.learning_rate:g} in {sections}, or set it to `auto`"
