"""Fine-tune the origin model on one task. The resulting probe shows which parameters the task changes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.job_config import ValidationSubset, config_field, zip_by_task
from cpift.config.training_job import (
    SamplingConfig,
    TrainingJobConfig,
    get_balanced_tasks,
    is_adjusted_for_probe,
    resolve_probe_flag,
)
from cpift.resources.workload import FP32_BYTES, Workload, describe_training
from cpift.utils.job_context import JobContext
lazy from cpift.evaluation.validation import load_validation_data
lazy from cpift.models.factory import allocate_training_model
lazy from cpift.training import recipes
lazy from cpift.training.fine_tuning import fine_tune
lazy from cpift.training.sampling import get_small_task_batch_size, has_short_answers, limit_probe_batch
lazy from cpift.training.trainer import ValidationPlan

_VALIDATION_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(TrainingJobConfig):
    version = 2
    resource_class = "training"
    phase = "probe"
    balance: float | None = config_field("backbone.balance")
    repeats_small_task: bool = config_field("probe.repeats_small_task")
    shrinks_batch: bool = config_field("probe.shrinks_batch")
    skip_learnt: bool = config_field("probe.skip_learnt")
    keep_best: bool = config_field("probe.keep_best")
    validation: ValidationSubset | None = config_field("")
    balanced_among: list[str]
    frozen: list[str]  # tasks of the extended run, whose cores are frozen

    @classmethod
    def from_config(cls, config: Config, task: str) -> Self:
        sampling = SamplingConfig.from_config(config, cls.phase, task)
        keep_best = resolve_probe_flag(config, task, "keep_best")
        return cls.from_phase(
            config,
            task,
            tasks=[task],
            balance=sampling.balance,
            repeats_small_task=sampling.repeats_small_task,
            shrinks_batch=is_adjusted_for_probe(config, task, "batch_size"),
            skip_learnt=resolve_probe_flag(config, task, "skip_learnt"),
            keep_best=keep_best,
            validation=ValidationSubset.from_config(config) if keep_best else None,
            balanced_among=get_balanced_tasks(config),
            frozen=config.replay_task_names,
        )

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        training = describe_training(self, config, len(self.frozen), self.keep_best, self.repeats_small_task)
        if self.lora and not self.frozen:
            return replace(workload, training=training, result_rank=self.lora.rank)
        return replace(workload, training=training, result_bytes=FP32_BYTES)


def run(
    job_config: ProbeConfig,
    context: JobContext,
    *,
    base: Path,
    origin: Path,
    train: Path,
    validation: Path | None = None,
    balanced_among: Sequence[Path] = (),
    frozen: Sequence[Path] = (),
    rates: Sequence[Path] = (),
    model: Path,
    steps: Path,
    checks: Path,
) -> None:
    (task,) = job_config.tasks
    tables = zip_by_task(job_config.balanced_among, balanced_among) | {task: train}
    sampling = job_config.get_sampling_config(job_config.balance, job_config.repeats_small_task)
    stage = recipes.plan_probe(task, tables, sampling, job_config.frozen, job_config.skip_learnt)
    batch_size = job_config.training.batch_size
    if job_config.shrinks_batch and has_short_answers(stage.examples):
        batch_size = get_small_task_batch_size(len(stage.examples), batch_size)
    batch_size = limit_probe_batch(len(stage.examples), batch_size)
    job_config = replace(job_config, training=replace(job_config.training, batch_size=batch_size))
    validation_plan = None
    if validation and job_config.validation:
        validation_plan = ValidationPlan(
            load_validation_data({task: validation}, job_config.validation), _VALIDATION_COUNT, keep_best=True
        )
    loaded_model = allocate_training_model(base, job_config, context)
    fine_tune(
        loaded_model, origin, [stage], job_config, context,
        steps=steps, checks=checks, rates=rates, cores=zip_by_task(job_config.frozen, frozen),
        validation=validation_plan,
    )  # fmt: skip
    loaded_model.save_probe(model)
