"""Train a baseline model on as many tokens as all of CPI-FT's phases together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.baselines import TrainedBaseline
from cpift.config.job_config import ValidationSubset, config_field, zip_by_task
from cpift.config.retention import RETENTION_TASK
from cpift.config.training_job import BaselineOptions, TokenBudget, TrainingJobConfig, estimate_total_epochs
from cpift.resources.workload import Workload, describe_training
from cpift.utils.job_context import JobContext
lazy from cpift.evaluation.validation import load_validation_data
lazy from cpift.models.factory import allocate_training_model
lazy from cpift.report.model_card import write_intermediate_model_card
lazy from cpift.retention.tables import read_samples
lazy from cpift.training.baselines import build_baseline_stages
lazy from cpift.training.fine_tuning import fine_tune
lazy from cpift.training.trainer import ValidationPlan

# Gives a baseline about as many checkpoints to select from as CPI-FT has over all its phases.
_VALIDATION_COUNT = 6


@dataclass(frozen=True, kw_only=True)
class BaselineConfig(TrainingJobConfig):
    version = 2
    resource_class = "training"
    phase = "baseline"
    name: str
    budget: TokenBudget = config_field("")
    options: BaselineOptions = config_field("baseline")
    keep_best: bool = config_field("consolidation.keep_best")
    replayed: list[str]
    replayed_fraction: float
    validation: ValidationSubset = config_field("")

    @classmethod
    def from_config(cls, config: Config, name: str) -> Self:
        options = config.baseline.model_dump(include=set(config.get_baselines(TrainedBaseline)[name].options))
        return cls.from_phase(
            config,
            training=replace(config.get_hyperparameters(cls.phase), epochs=1.0),  # the token budget sets the length
            passes=estimate_total_epochs(config),
            name=name,
            budget=TokenBudget.from_config(config),
            options=BaselineOptions(**options),
            keep_best=config.consolidation.keep_best,
            replayed=config.replay_task_names,
            replayed_fraction=config.get_sample_fraction(cls.phase),
            validation=ValidationSubset.from_config(config),
        )

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        return replace(workload, training=describe_training(self, config, keeps_best=self.keep_best), result_copies=1)


def run(
    job_config: BaselineConfig,
    context: JobContext,
    *,
    base: Path,
    start: Path,
    train: Sequence[Path],
    budget_from: Sequence[Path],
    validation: Sequence[Path],
    samples: Path | None = None,
    rates: Sequence[Path] = (),
    model: Path,
    steps: Path,
    checks: Path,
) -> None:
    """Train from the checkpoint `start` on the `train` tables.

    The token budget is counted on `budget_from`, the tables that CPI-FT's phases train on.
    """
    stages = build_baseline_stages(
        job_config.name,
        zip_by_task(job_config.tasks, train),
        zip_by_task(job_config.tasks, budget_from),
        budget=job_config.budget,
        sampling=job_config.get_sampling_config(),
        options=job_config.options,
        replayed_tasks=job_config.replayed,
        replayed_fraction=job_config.replayed_fraction,
        samples=read_samples(samples, "train") if samples else [],
        batch_size=job_config.training.batch_size,
    )
    keep_best = job_config.keep_best and len(stages) == 1
    validation_data = load_validation_data(zip_by_task(job_config.tasks, validation), job_config.validation)
    if samples and stages[0].replayed:
        validation_data[RETENTION_TASK] = read_samples(samples, "validation")
    validation_plan = ValidationPlan(validation_data, _VALIDATION_COUNT if keep_best else 1, keep_best)
    loaded_model = allocate_training_model(base, job_config, context)
    fine_tune(
        loaded_model,
        start,
        stages,
        job_config,
        context,
        steps=steps,
        checks=checks,
        rates=rates,
        validation=validation_plan,
    )
    loaded_model.save_checkpoint(model, {})  # in the base model's dtype, like the final model
    if loaded_model.runtime.rank == 0:
        write_intermediate_model_card(
            model,
            base,
            job_config.card,
            job_config.get_cache_key_fields(),
            context.output_directory,
            f"Standard fine-tuning: the baseline `{job_config.name}`.",
        )
