"""Download one split of a dataset from the Hugging Face Hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cpift.config import Config, HubSource
from cpift.config.job_config import JobConfig, config_field
from cpift.data.task_sources import get_retention_source, get_task_sources
from cpift.utils.job_context import JobContext
lazy from cpift.data.io.hub import download_split


@dataclass(frozen=True, kw_only=True)
class DownloadConfig(JobConfig):
    version = 2
    resource_class = "local"
    source: HubSource = config_field("")

    @classmethod
    def from_config(cls, config: Config, task: str, split: str) -> Self:
        source = get_task_sources(config, task).by_split[split].location
        assert isinstance(source, HubSource)
        return cls(source=source)

    @classmethod
    def for_retention(cls, config: Config) -> Self:
        source = get_retention_source(config).location
        assert isinstance(source, HubSource)
        return cls(source=source)


def run(job_config: DownloadConfig, context: JobContext, *, files: Path) -> None:
    download_split(job_config.source, files)
