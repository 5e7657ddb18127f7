"""Tokenize a sample of `retention.data`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cpift.config import Config, TaskData
from cpift.config.job_config import JobConfig, unhashed_field
from cpift.config.phase_defaults import UNLIMITED_LENGTH
from cpift.config.retention import count_samples
from cpift.data.io.sources import SplitSource
from cpift.data.task_sources import get_retention_source
from cpift.errors import UserError
from cpift.utils.job_context import JobContext
lazy from cpift.checkpoint.manifest import Manifest
lazy from cpift.data.chat.tokenization import ChatFormat
lazy from cpift.data.chat.tokenizer import load_tokenizer
lazy from cpift.data.lengths import LengthPolicy
lazy from cpift.data.preprocess import tokenize_source
lazy from cpift.data.preprocessed_source import get_table_paths

_MIN_ROW_COUNT = 3  # one for each split


@dataclass(frozen=True, kw_only=True)
class PreprocessRetentionConfig(JobConfig):
    resource_class = "data"
    task: TaskData = unhashed_field()  # `get_cache_key_fields` selects the parts of `task` and `source` that are hashed
    source: SplitSource = unhashed_field()
    seed: int

    @classmethod
    def from_config(cls, config: Config) -> Self:
        assert config.retention
        task = config.retention.describe_source()
        return cls(
            task=task.model_copy(update={"max_examples": count_samples(config.retention.examples)}),
            source=get_retention_source(config),
            seed=config.data_seed,
        )

    def get_user_files(self) -> dict[str, list[Path]]:
        return {"retention.data": self.source.files}

    def get_cache_key_fields(self) -> dict[str, Any]:
        values = self.task.model_dump(include={"prompt", "completion", "encoding", "max_examples"})
        location = self.source.location
        values["data"] = [file.label for file in location] if isinstance(location, tuple) else dict(location)
        return super().get_cache_key_fields() | {f"retention.{name}": value for name, value in values.items()}


def run(
    job_config: PreprocessRetentionConfig, context: JobContext, *, base: Path, download: Path | None = None, table: Path
) -> None:
    manifest = Manifest.load(base)
    max_length = manifest.max_positions or UNLIMITED_LENGTH
    chat_format = ChatFormat(load_tokenizer(base, manifest.trust_remote_code), max_length)
    context.scratch_directory.mkdir(parents=True, exist_ok=True)
    tables = {"train": get_table_paths(context.scratch_directory, "train")._replace(tokens=table)}
    report = tokenize_source(
        job_config.task,
        job_config.source,
        chat_format,
        max_length,
        job_config.seed,
        tables,
        download,
        context.threads,
        LengthPolicy("model"),
    )
    if (row_count := report["splits"]["train"]["kept"]) < _MIN_ROW_COUNT:
        raise UserError(
            f"retention.data has {row_count} usable row(s). Give at least {_MIN_ROW_COUNT}, or remove the key"
        )
