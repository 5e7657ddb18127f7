"""Train at one learning rate of a search: briefly for `learning_rate: auto`, and in full for a list of rates."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import Literal, Self

from cpift.config import Config
from cpift.config.job_config import ValidationSubset, config_field, optional_config_field, zip_by_task
from cpift.config.phase_defaults import Phase
from cpift.config.rate_search import (
    MIXTURE_SEARCH,
    TRIAL_FRACTION,
    TRIAL_RATE_FACTORS,
    estimate_learning_rate,
    get_swept_rates,
    list_searched_tasks,
)
from cpift.config.training_job import SamplingConfig, TrainingJobConfig, estimate_total_epochs
from cpift.resources.workload import Workload, describe_training
from cpift.utils.job_context import JobContext
lazy from cpift.checkpoint.manifest import Manifest
lazy from cpift.evaluation.validation import load_validation_data
lazy from cpift.models.factory import allocate_training_model
lazy from cpift.training import recipes
lazy from cpift.training.fine_tuning import create_trainer
lazy from cpift.training.rate_trial import BATCH_DIVISOR, MIN_TRIAL_STEPS, run_trial
lazy from cpift.training.sampling import Stage
lazy from cpift.training.trainer import ValidationPlan
lazy from cpift.utils.parquet import write_table


@dataclass(frozen=True, kw_only=True)
class RateTrialConfig(TrainingJobConfig):
    resource_class = "training"
    phase = "backbone"
    is_mixture: bool = config_field("all tasks")
    sampling: SamplingConfig = config_field("sampling")  # of the training that the search is for
    rate_factor: float | None = optional_config_field("relative learning rate")  # None in a sweep
    validation: ValidationSubset | None = config_field("")

    @classmethod
    def from_config(cls, config: Config, task: str, index: str) -> Self:
        is_mixture, swept_rates = task == MIXTURE_SEARCH, get_swept_rates(config)
        probe_task = None if is_mixture else task
        has_backbone = config.backbone_kind in ("mixed", "staged")
        phase: Phase = "probe" if probe_task else "backbone" if has_backbone else "baseline"
        sampling = SamplingConfig.from_config(config, phase, probe_task)
        if phase == "baseline":
            sampling = replace(sampling, epochs=estimate_total_epochs(config))
        rate: float | Literal["auto"] = swept_rates[int(index)] if swept_rates else "auto"
        return cls.from_phase(
            config,
            probe_task,
            tasks=list_searched_tasks(config, task),
            training=replace(config.get_hyperparameters(phase, probe_task), learning_rate=rate, rate_factor=1.0),
            passes=sampling.epochs * (1 if swept_rates else TRIAL_FRACTION),
            is_mixture=is_mixture,
            sampling=sampling,
            rate_factor=None if swept_rates else TRIAL_RATE_FACTORS[int(index)],
            validation=ValidationSubset.from_config(config) if swept_rates else None,
        )

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        return replace(workload, training=describe_training(self, config))


def run(
    job_config: RateTrialConfig,
    context: JobContext,
    *,
    base: Path,
    origin: Path,
    train: Sequence[Path],
    validation: Sequence[Path] = (),
    result: Path,
) -> None:
    """Write the trial's rate, error and token count to `result`. The error is null if there are too few rows."""
    tables, training = zip_by_task(job_config.tasks, train), job_config.training
    if job_config.is_mixture:
        (stage,) = recipes.plan_mixed_backbone(tables, job_config.sampling)
    else:
        stage = recipes.plan_probe(job_config.tasks[0], tables, job_config.sampling)
    validation_plan, has_enough_rows = None, True
    if job_config.rate_factor:
        estimate = estimate_learning_rate(Manifest.load(base).parameter_count, bool(job_config.lora))
        batch_size = ceil(training.batch_size / BATCH_DIVISOR)
        training = replace(training, learning_rate=job_config.rate_factor * estimate, batch_size=batch_size)
        stage = Stage(stage.examples[: int(TRIAL_FRACTION * len(stage.examples))])
        has_enough_rows = len(stage.examples) >= MIN_TRIAL_STEPS * batch_size
    elif job_config.validation:
        validation_plan = ValidationPlan(
            load_validation_data(zip_by_task(job_config.tasks, validation), job_config.validation)
        )
    error, token_count = None, 0
    if has_enough_rows:
        model = allocate_training_model(base, job_config, context)
        trainer = create_trainer(model, origin, training, job_config, context, validation=validation_plan)
        error, token_count = run_trial(trainer, stage)
    if int(os.environ.get("RANK", 0)) == 0:
        write_table(result, [{"learning_rate": training.learning_rate, "error": error, "tokens": token_count}])
