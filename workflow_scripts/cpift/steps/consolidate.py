"""Train the fused model for one short stage per cluster, with the cores of earlier clusters frozen."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from cpift.config import Config
from cpift.config.baselines import Ablation
from cpift.config.job_config import ValidationSubset, config_field, unhashed_field, zip_by_task
from cpift.config.phase_defaults import BackboneKind
from cpift.config.retention import RETENTION_TASK
from cpift.config.sweep import Variants
from cpift.config.training_job import TrainingJobConfig, estimate_epochs, get_unsampled_tasks
from cpift.resources.workload import FP32_BYTES, Workload, describe_training
from cpift.utils.files import copy_result, read_json, remove_path
from cpift.utils.job_context import JobContext
lazy from cpift.checkpoint.safetensors_io import Checkpoint, get_fp32_dtypes
lazy from cpift.evaluation.validation import (
    compute_macro_average_loss,
    compute_validation_error,
    compute_validation_metrics,
    load_validation_data,
)
lazy from cpift.models.factory import allocate_training_model
lazy from cpift.report.final_model import build_regression_warning
lazy from cpift.report.model_card import write_model_card
lazy from cpift.retention.tables import read_samples
lazy from cpift.training import recipes
lazy from cpift.training.consolidation_result import ConsolidationResult
lazy from cpift.training.fine_tuning import fine_tune
lazy from cpift.training.replay import CONSOLIDATION_REPLAY
lazy from cpift.training.sampling import build_consolidation_stages
lazy from cpift.training.trainer import ValidationPlan

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ConsolidateConfig(TrainingJobConfig):
    version = 2
    resource_class = "training"
    phase = "consolidation"
    fraction: float = config_field("consolidation.fraction")
    data: Literal["mixed", "cluster"] = config_field("consolidation.data")
    keep_best: bool = config_field("consolidation.keep_best")
    backbone_kind: BackboneKind = config_field("backbone.kind")
    replayed: list[str]
    whole: list[str]  # tasks that train on all of their rows instead of a sample
    ablation: Ablation
    validation: ValidationSubset = config_field("")
    keep_stages: bool = unhashed_field()

    @classmethod
    def from_config(cls, config: Config, branch: str) -> Self:
        return cls.from_phase(
            config,
            passes=estimate_epochs(config, cls.phase),
            fraction=config.get_sample_fraction(),
            data=config.consolidation.data,
            keep_best=config.consolidation.keep_best,
            backbone_kind=config.backbone_kind,
            replayed=config.replay_task_names,
            whole=get_unsampled_tasks(config),
            ablation=Variants(config).get_ablation(branch),
            validation=ValidationSubset.from_config(config),
            keep_stages=config.consolidation.keep_stages,
        )

    @classmethod
    def for_ablation(cls, config: Config, name: str) -> Self:
        return replace(cls.from_config(config, Variants.get_ablation_prefix(name)), keep_stages=False)

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        # The last stage freezes the cores of all earlier stages: at most those of all tasks but one.
        training = describe_training(self, config, frozen_core_count=len(self.tasks) - 1, keeps_best=self.keep_best)
        saved_stage_count = len(self.tasks) if self.keep_stages else 0
        return replace(workload, training=training, result_bytes=FP32_BYTES * saved_stage_count, result_copies=1)


def run(
    job_config: ConsolidateConfig,
    context: JobContext,
    *,
    base: Path,
    fused: Path,
    backbone: Path,
    train: Sequence[Path],
    validation: Sequence[Path],
    summary: Sequence[Path],
    cores: Sequence[Path],
    clusters: Path,
    samples: Path | None = None,
    rates: Sequence[Path] = (),
    model: Path,
    steps: Path,
    checks: Path,
    stages: Path | None = None,
) -> None:
    """Consolidate `fused` and write the result to `model`.

    With `keep_best`, the result is the `backbone` checkpoint if that has the lower validation error. With the base
    model's `samples`, each stage replays some of them, and the validation error includes the drift.
    """
    tasks, cluster_groups = job_config.tasks, recipes.read_cluster_groups(clusters, job_config.ablation)
    sample = recipes.read_consolidation_sample(
        zip_by_task(tasks, train), job_config.get_sampling_config(), job_config.fraction, job_config.whole
    )
    mixes_tasks, freezes = job_config.data == "mixed", job_config.ablation.freezes
    training_stages = build_consolidation_stages(
        sample, cluster_groups, mixes_tasks, freezes, first_is_done=bool(job_config.replayed)
    )
    validation_data = load_validation_data(zip_by_task(tasks, validation), job_config.validation)
    selection_data = validation_data
    if samples:
        training_stages = CONSOLIDATION_REPLAY.add_to_stages(
            training_stages, read_samples(samples, "train"), job_config.seed
        )
        selection_data = validation_data | {RETENTION_TASK: read_samples(samples, "validation")}
    loaded_model = allocate_training_model(base, job_config, context)
    is_rank_zero, backbone_checkpoint = loaded_model.runtime.rank == 0, Checkpoint(backbone, loaded_model.manifest)

    backbone_error = backbone_loss = None
    backbone_metrics = []
    if job_config.keep_best and job_config.backbone_kind != "base":
        loaded_model.load_weights(backbone_checkpoint.read_block, context.threads)
        backbone_metrics = compute_validation_metrics(loaded_model, selection_data)
        backbone_error, backbone_loss = (
            compute_validation_error(backbone_metrics),
            compute_macro_average_loss(backbone_metrics),
        )

    def save_stage(stage: int) -> Path | None:
        if not stages:
            return None
        # Stage checkpoints go to the scratch directory, because a resumed job skips the stages that it has finished.
        directory = context.scratch_directory / "stages" / str(stage)
        if is_rank_zero:
            remove_path(directory)
        loaded_model.save_checkpoint(directory, get_fp32_dtypes(loaded_model.manifest))
        return directory

    validation_plan = ValidationPlan(selection_data, keep_best=job_config.keep_best, may_roll_back=True)
    state = fine_tune(
        loaded_model, fused, training_stages, job_config, context,
        steps=steps, checks=checks, rates=rates, cores=zip_by_task(tasks, cores),
        validation=validation_plan, after_stage=save_stage,
    )  # fmt: skip
    kept_metrics = state.kept_checks
    result = ConsolidationResult(
        cluster_groups,
        state.rolled_back,
        compute_validation_error(kept_metrics),
        compute_macro_average_loss(kept_metrics),
        backbone_error,
        backbone_loss,
    )
    if result.is_backbone:
        loaded_model.load_weights(backbone_checkpoint.read_block, context.threads)
    loaded_model.save_checkpoint(model, {})
    metrics_by_model = {
        "backbone": backbone_metrics,
        "fused": [row for row in state.checks if row["stage"] == 0],
        "final": backbone_metrics if result.is_backbone else kept_metrics,
    }
    headline = build_regression_warning(
        loaded_model,
        model,
        validation_data,
        metrics_by_model,
        job_config.weights or {},
        job_config.backbone_kind,
        context.threads,
    )
    if is_rank_zero:
        for note in filter(None, [headline, *result.describe_rollbacks()]):
            log.info(note)
        description = (
            f"Made by Core Parameter Isolation Fine-Tuning (arXiv 2508.21741), backbone `{job_config.backbone_kind}`."
        )
        summaries = zip_by_task(tasks, map(read_json, summary))
        recorded_settings = {"consolidation": job_config.get_cache_key_fields()}
        scored_counts = {task: len(examples) for task, examples in validation_data.items()}
        write_model_card(
            model, base, job_config.card, description, recorded_settings, summaries, result, headline, scored_counts
        )
        if stages:
            copy_result(context.scratch_directory / "stages", stages)
