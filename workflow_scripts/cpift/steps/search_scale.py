"""Search for the merge scale ω with the lowest validation error, for SLERP fusion or a baseline merge."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.job_config import ComputeConfig, JobConfig, ValidationSubset, config_field, zip_by_task
from cpift.config.merge_job import MergeConfig
from cpift.resources.workload import Workload
from cpift.utils.job_context import JobContext
lazy from cpift.evaluation.search import search_scale
lazy from cpift.evaluation.validation import (
    compute_macro_average_loss,
    compute_validation_error,
    compute_validation_metrics,
    load_validation_data,
)
lazy from cpift.merging.base import MergeInputs, create_merge_method
lazy from cpift.merging.scale_search import ScaleSearchCache
lazy from cpift.models.factory import allocate_inference_model
lazy from cpift.utils.parquet import write_table

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SearchScaleConfig(JobConfig):
    version = 2
    resource_class = "inference"
    blend: MergeConfig = config_field("")
    tasks: list[str]
    seed: int
    compute: ComputeConfig = config_field("")
    validation: ValidationSubset = config_field("")

    @classmethod
    def for_fusion(cls, config: Config, branch: str) -> Self:
        return cls.for_baseline(config, config.fusion_method)

    @classmethod
    def for_baseline(cls, config: Config, name: str) -> Self:
        merge_config = MergeConfig.from_config(config, name)
        return cls(
            blend=merge_config,
            tasks=config.train_task_names,
            seed=config.training_seed,
            compute=ComputeConfig.from_config(config),
            validation=ValidationSubset.from_config(config),
        )

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        return replace(workload, searches=True)


def run(
    job_config: SearchScaleConfig,
    context: JobContext,
    *,
    base: Path,
    backbone: Path,
    probes: Sequence[Path],
    cores: Sequence[Path] = (),
    validation: Sequence[Path],
    table: Path,
) -> None:
    model = allocate_inference_model(base, job_config.compute, context)
    method = create_merge_method(
        job_config.blend, MergeInputs.from_paths(job_config.blend, base, backbone, probes, cores, context.threads)
    )
    validation_data = load_validation_data(zip_by_task(job_config.tasks, validation), job_config.validation)

    merge_cache, losses = ScaleSearchCache(method), {}

    def compute_error_at_scale(omega: float) -> float:
        model.load_weights(partial(merge_cache.merge_block, omega=omega), context.threads)
        rows = compute_validation_metrics(model, validation_data)
        losses[omega] = compute_macro_average_loss(rows)
        log.info(f"omega {omega:g}: validation error {compute_validation_error(rows):.4f} and loss {losses[omega]:.4f}")
        return compute_validation_error(rows)

    errors = search_scale(compute_error_at_scale, method.max_scale)
    best_omega = min(errors, key=errors.__getitem__)
    write_table(
        table,
        [
            {"omega": omega, "error": error, "loss": losses[omega], "chosen": omega == best_omega}
            for omega, error in errors.items()
        ],
    )
