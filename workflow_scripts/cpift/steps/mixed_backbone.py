"""Train the backbone on a mixture of all tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.job_config import config_field, zip_by_task
from cpift.config.training_job import SamplingConfig, TrainingJobConfig
from cpift.resources.workload import FP32_BYTES, Workload, describe_training
from cpift.utils.job_context import JobContext
lazy from cpift.checkpoint.safetensors_io import get_fp32_dtypes
lazy from cpift.models.factory import allocate_training_model
lazy from cpift.report.model_card import write_intermediate_model_card
lazy from cpift.retention.tables import read_samples
lazy from cpift.training import recipes
lazy from cpift.training.fine_tuning import fine_tune
lazy from cpift.training.replay import BACKBONE_REPLAY


@dataclass(frozen=True, kw_only=True)
class MixedBackboneConfig(TrainingJobConfig):
    resource_class = "training"
    phase = "backbone"
    balance: float | None = config_field("backbone.balance")
    skip_learnt: bool = config_field("backbone.skip_learnt")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls.from_phase(
            config,
            balance=SamplingConfig.from_config(config, cls.phase).balance,
            skip_learnt=config.backbone.skip_learnt,
        )

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        return replace(workload, training=describe_training(self, config), result_bytes=FP32_BYTES)


def run(
    job_config: MixedBackboneConfig,
    context: JobContext,
    *,
    base: Path,
    train: Sequence[Path],
    samples: Path | None = None,
    rates: Sequence[Path] = (),
    model: Path,
    steps: Path,
    checks: Path,
) -> None:
    stages = recipes.plan_mixed_backbone(
        zip_by_task(job_config.tasks, train), job_config.get_sampling_config(job_config.balance), job_config.skip_learnt
    )
    if samples:
        stages = BACKBONE_REPLAY.add_to_stages(stages, read_samples(samples, "train"), job_config.seed)
    loaded_model = allocate_training_model(base, job_config, context)
    fine_tune(loaded_model, base, stages, job_config, context, steps=steps, checks=checks, rates=rates)
    loaded_model.save_checkpoint(model, get_fp32_dtypes(loaded_model.manifest))
    if loaded_model.runtime.rank == 0:
        write_intermediate_model_card(
            model,
            base,
            job_config.card,
            job_config.get_cache_key_fields(),
            context.output_directory,
            "Trained on all tasks together, as a backbone for CPI-FT.",
        )
