"""Fuse the probes by solving for the merged weights one layer at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Self

from cpift.config import Config
from cpift.config.job_config import (
    JobConfig,
    ModelCardConfig,
    config_field,
    optional_config_field,
    unhashed_field,
    zip_by_task,
)
from cpift.config.merge_job import CalibrationConfig, MergeConfig
from cpift.config.methods import MERGE_METHODS
from cpift.config.retention import RETENTION_TASK
from cpift.config.schema import Precision
from cpift.resources.workload import FP32_BYTES, Workload
from cpift.utils.job_context import JobContext
lazy from cpift.merging.base import MergeInputs
lazy from cpift.merging.layerwise.base import LayerwiseMerge
lazy from cpift.merging.layerwise.calibration_data import sample_calibration_rows
lazy from cpift.report.model_card import write_intermediate_model_card
lazy from cpift.retention.tables import read_samples
lazy from cpift.utils.parquet import write_table


@dataclass(frozen=True, kw_only=True)
class LayerwiseMergeConfig(JobConfig):
    version = 2
    resource_class = "inference"
    blend: MergeConfig = config_field("")
    sample: CalibrationConfig | None = config_field("")
    precision: Precision
    for_training: bool = config_field("full precision")
    retention_weight: float | None = optional_config_field("retention.weight")
    card: ModelCardConfig = unhashed_field()

    @classmethod
    def from_config(cls, config: Config, branch: str) -> Self:
        merge_config, calibration = (
            MergeConfig.from_config(config, config.fusion_method),
            CalibrationConfig.from_config(config),
        )
        return cls(
            blend=merge_config,
            sample=calibration,
            precision=config.precision,
            for_training=config.has_data,
            retention_weight=config.retention_weight,
            card=ModelCardConfig.from_config(config),
        )

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        retention = config.retention if self.retention_weight else None
        return replace(workload, fits=True, calibration=self.sample, retention=retention, result_bytes=FP32_BYTES)


def run(
    job_config: LayerwiseMergeConfig,
    context: JobContext,
    *,
    base: Path,
    origin: Path,
    probes: Sequence[Path] = (),
    cores: Sequence[Path],
    train: Sequence[Path] = (),
    samples: Path | None = None,
    model: Path,
    table: Path,
) -> None:
    merge_config, calibration = job_config.blend, job_config.sample
    inputs = MergeInputs.from_paths(merge_config, base, origin, probes, cores, context.threads)
    examples = sample_calibration_rows(zip_by_task(merge_config.with_cores, train), calibration) if calibration else {}
    if samples:
        examples[RETENTION_TASK] = read_samples(samples, "train")
    merge_class: type[LayerwiseMerge] = resolve_name(MERGE_METHODS[merge_config.method].implementation)
    merge = merge_class(
        inputs,
        base,
        examples,
        merge_config.options.weights,
        context,
        job_config.precision,
        job_config.retention_weight or 0,
    )
    context.install_stop_handlers()
    write_table(table, merge.write_checkpoint(model, job_config.for_training))
    write_intermediate_model_card(
        model,
        base,
        job_config.card,
        job_config.get_cache_key_fields(),
        context.output_directory,
        f"One fine-tune for each task, fused by `{merge_config.method}`.",
    )
