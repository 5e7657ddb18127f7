"""Merge the probes element by element: CPI-FT's SLERP fusion, or a baseline such as TIES."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from cpift.config import Config
from cpift.config.job_config import JobConfig, ModelCardConfig, config_field, unhashed_field
from cpift.config.merge_job import MergeConfig
from cpift.config.methods import MERGE_METHODS
from cpift.config.sweep import Variants
from cpift.resources.workload import FP32_BYTES, Workload
from cpift.utils.job_context import JobContext
lazy from cpift.merging.base import MergeInputs, create_merge_method
lazy from cpift.report.model_card import write_intermediate_model_card
lazy from cpift.utils.parquet import read_rows, write_table


@dataclass(frozen=True, kw_only=True)
class ElementwiseMergeConfig(JobConfig):
    resource_class = "weights"
    blend: MergeConfig = config_field("")
    omega: float | Literal["auto", "chosen"]  # `auto` and `chosen` take the scale from the `chosen_in` table
    for_training: bool = config_field("full precision")
    card: ModelCardConfig = unhashed_field()

    @classmethod
    def for_fusion(cls, config: Config, branch: str) -> Self:
        merge_config = MergeConfig.from_config(config, config.fusion_method)
        return cls(
            blend=merge_config,
            omega=Variants(config).get_omega(branch),
            for_training=config.has_data,
            card=ModelCardConfig.from_config(config),
        )

    @classmethod
    def for_baseline(cls, config: Config, name: str) -> Self:
        scale = config.baseline.scale if MERGE_METHODS[name].searches_scale else 1.0
        return cls(
            blend=MergeConfig.from_config(config, name),
            omega=scale,
            for_training=False,
            card=ModelCardConfig.from_config(config),
        )

    def get_cache_key_fields(self) -> dict[str, Any]:
        """Return the cache key fields, with `omega` under the config key that sets it for this method."""
        values = super().get_cache_key_fields()
        values["fusion.omega" if self.blend.with_cores else "baseline.scale"] = values.pop("omega")
        return values

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        return replace(workload, result_bytes=FP32_BYTES) if self.for_training else replace(workload, result_copies=1)


def run(
    job_config: ElementwiseMergeConfig,
    context: JobContext,
    *,
    base: Path,
    backbone: Path,
    probes: Sequence[Path],
    cores: Sequence[Path] = (),
    chosen_in: Path | None = None,
    model: Path,
    table: Path | None = None,
) -> None:
    if chosen_in:
        omega = next(row["omega"] for row in read_rows(chosen_in) if row["chosen"])
    else:
        omega = float(job_config.omega) * (len(probes) if MERGE_METHODS[job_config.blend.method].scales_sum else 1)
    method = create_merge_method(
        job_config.blend, MergeInputs.from_paths(job_config.blend, base, backbone, probes, cores, context.threads)
    )
    method.save_checkpoint(model, base, omega, job_config.for_training)
    if table:
        write_table(table, method.build_table(omega))
    write_intermediate_model_card(
        model,
        base,
        job_config.card,
        job_config.get_cache_key_fields(),
        context.output_directory,
        f"One fine-tune for each task, merged by `{job_config.blend.method}` at ω = {omega:g}.",
    )
