"""Export the difference between the final model and the base model as a LoRA adapter."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

lazy import torch

from cpift.config import Config
from cpift.config.job_config import JobConfig, config_field
from cpift.config.schema import ExportSection
from cpift.resources.workload import Workload
from cpift.utils.job_context import JobContext
lazy from cpift.models.lora.export import export_adapter
lazy from cpift.report.model_card import write_adapter_card


@dataclass(frozen=True, kw_only=True)
class ExportConfig(JobConfig):
    version = 2
    resource_class = "weights"
    rank: int = config_field("export.rank")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(rank=(config.export or ExportSection()).rank)

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        return replace(workload, result_rank=self.rank, exports=True)


def run(job_config: ExportConfig, context: JobContext, *, base: Path, final: Path, adapter: Path) -> None:
    torch.set_num_threads(context.threads)
    export_adapter(base, final, job_config.rank, adapter)
    write_adapter_card(adapter, final, job_config.rank)
