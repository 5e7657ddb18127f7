"""Train the backbone one cluster at a time, with the cores of earlier clusters frozen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.baselines import Ablation
from cpift.config.job_config import ValidationSubset, config_field, zip_by_task
from cpift.config.sweep import Variants
from cpift.config.training_job import TrainingJobConfig
from cpift.resources.workload import FP32_BYTES, Workload, describe_training
from cpift.utils.job_context import JobContext
lazy from cpift.checkpoint.safetensors_io import get_fp32_dtypes
lazy from cpift.evaluation.validation import load_validation_data
lazy from cpift.models.factory import allocate_training_model
lazy from cpift.report.model_card import write_intermediate_model_card
lazy from cpift.training import recipes
lazy from cpift.training.fine_tuning import fine_tune
lazy from cpift.training.trainer import ValidationPlan


@dataclass(frozen=True, kw_only=True)
class StagedBackboneConfig(TrainingJobConfig):
    resource_class = "training"
    phase = "backbone"
    ablation: Ablation
    validation: ValidationSubset = config_field("")

    @classmethod
    def from_config(cls, config: Config, branch: str) -> Self:
        return cls.from_phase(
            config, ablation=Variants(config).get_ablation(branch), validation=ValidationSubset.from_config(config)
        )

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        # The last stage freezes the cores of all earlier stages: at most those of all tasks but one.
        training = describe_training(self, config, frozen_core_count=len(self.tasks) - 1)
        return replace(workload, training=training, result_bytes=FP32_BYTES)


def run(
    job_config: StagedBackboneConfig,
    context: JobContext,
    *,
    base: Path,
    train: Sequence[Path],
    validation: Sequence[Path],
    cores: Sequence[Path],
    clusters: Path,
    rates: Sequence[Path] = (),
    model: Path,
    steps: Path,
    checks: Path,
) -> None:
    stages = recipes.plan_staged_backbone(
        zip_by_task(job_config.tasks, train), job_config.get_sampling_config(), clusters, job_config.ablation
    )
    validation_plan = ValidationPlan(
        load_validation_data(zip_by_task(job_config.tasks, validation), job_config.validation)
    )
    loaded_model, cores_by_task = (
        allocate_training_model(base, job_config, context),
        zip_by_task(job_config.tasks, cores),
    )
    fine_tune(
        loaded_model,
        base,
        stages,
        job_config,
        context,
        steps=steps,
        checks=checks,
        rates=rates,
        cores=cores_by_task,
        validation=validation_plan,
    )
    loaded_model.save_checkpoint(model, get_fp32_dtypes(loaded_model.manifest))
    if loaded_model.runtime.rank == 0:
        write_intermediate_model_card(
            model,
            base,
            job_config.card,
            job_config.get_cache_key_fields(),
            context.output_directory,
            "Trained cluster by cluster, as a backbone for CPI-FT.",
        )
