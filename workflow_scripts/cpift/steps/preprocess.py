"""Tokenize one data source of a task, and split off the held-out rows that have no separate source."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from cpift.config import Config, TaskData
from cpift.config.job_config import JobConfig, unhashed_field
from cpift.config.phase_defaults import UNLIMITED_LENGTH, MaxLength, get_length_bound
from cpift.data.io.sources import SplitSource
from cpift.data.task_sources import get_task_sources
from cpift.resources.workload import Hardware, TrainingWorkload, Workload
from cpift.utils.files import write_json
from cpift.utils.job_context import JobContext
lazy from cpift.checkpoint.manifest import Manifest
lazy from cpift.data.chat.tokenization import ChatFormat
lazy from cpift.data.chat.tokenizer import load_tokenizer
lazy from cpift.data.dataset import write_empty_split
lazy from cpift.data.preprocess import tokenize_source
lazy from cpift.data.preprocessed_source import SOURCE_REPORT_FILE, get_table_paths
lazy from cpift.resources.length_limits import find_memory_length_limit, resolve_max_length
lazy from cpift.resources.model_dimensions import ModelDimensions


@dataclass(frozen=True, kw_only=True)
class PreprocessConfig(JobConfig):
    version = 5
    resource_class = "data"
    task: TaskData = unhashed_field()  # `get_cache_key_fields` selects the parts of `task` and `source` that are hashed
    source: SplitSource | None = unhashed_field()  # None for the `train` split of an evaluation-only task
    max_length: MaxLength
    seed: int
    # `hardware` and `largest_jobs` limit `max_length: auto`. They are outside the cache key, so that new hardware or an
    # added task retrains nothing.
    hardware: Hardware | None = unhashed_field(default=None)
    largest_jobs: list[Workload] = unhashed_field()

    @classmethod
    def from_config(cls, config: Config, task: str, split: str = "train", hardware: Hardware | None = None) -> Self:
        keys = TaskData(**config.get_task(task).model_dump(include=set(TaskData.model_fields), exclude_unset=True))
        return cls(
            task=keys,
            source=get_task_sources(config, task).by_split.get(split),
            max_length=get_table_max_length(config, task),
            seed=config.data_seed,
            hardware=hardware,
            largest_jobs=_get_largest_jobs(config, split),
        )

    @classmethod
    def for_baselines(cls, config: Config, task: str, hardware: Hardware | None = None) -> Self:
        return replace(
            cls.from_config(config, task, hardware=hardware),
            max_length=config.get_hyperparameters("baseline").max_length,
        )

    def get_user_files(self) -> dict[str, list[Path]]:
        return {"data": self.source.files if self.source else []}

    def get_cache_key_fields(self) -> dict[str, Any]:
        if not (source := self.source):
            return {}
        keys = {"prompt", "completion", "choices", "preference", "system", "encoding", "evaluation_only"}
        keys |= {"holdout", "max_examples"} if source.split == "train" else set()
        values = self.task.model_dump(include=keys, exclude_unset=True)
        values = {name: value for name, value in values.items() if value not in (None, False)}
        values |= {
            "split off": list(source.derived_splits),
            "shared by validation and test": source.is_shared_by_eval_splits,
        }
        if isinstance(source.location, tuple):
            # Includes any archive member or sheet.
            values[source.split] = [data_file.label for data_file in source.location]
        else:
            values |= {f"{source.split}.{name}": value for name, value in source.location}
        return super().get_cache_key_fields() | values


def get_table_max_length(config: Config, task: str) -> MaxLength:
    """Return the `max_length` of the task's token tables: the largest of the backbone, probe and consolidation.

    A phase with a lower `max_length` truncates rows when it reads them.
    """
    phases = (
        config.get_hyperparameters("backbone"),
        config.get_hyperparameters("probe", task),
        config.get_hyperparameters("consolidation"),
    )
    return max((phase.max_length for phase in phases), key=get_length_bound)


def has_longer_baselines(config: Config, task: str) -> bool:
    """Return whether `baseline.max_length` exceeds the `max_length` of the task's token tables."""
    baseline_length = config.get_hyperparameters("baseline").max_length
    return get_length_bound(baseline_length) > get_length_bound(get_table_max_length(config, task))


def _get_largest_jobs(config: Config, split: str) -> list[Workload]:
    """Return the workloads that need the most memory per example of `split`."""
    fp32 = config.precision == "fp32"
    prediction = Workload(title="predict", work="inference", fp32=fp32, row_limits={"test": 1})
    if split != "train":
        return [prediction]
    training = TrainingWorkload(
        passes={},
        repeats_small_task=False,
        batch_size=config.train.batch_size,
        max_length=UNLIMITED_LENGTH,
        frozen_share=min(1, len(config.train_task_names) * max(config.core.percent) / 100),
        save_every_steps=config.train.save_every_steps,
        keeps_best=False,
        lora=config.lora,
    )
    return [prediction, Workload(title="train", work="training", fp32=fp32, training=training)]


def run(
    job_config: PreprocessConfig,
    context: JobContext,
    *,
    base: Path,
    download: Path | None = None,
    prepared: Path,
    train: Path | None = None,
) -> None:
    prepared.mkdir()
    if not (source := job_config.source):
        assert train
        write_empty_split("train", train)
        return
    manifest = Manifest.load(base)
    tokenizer = load_tokenizer(base, manifest.trust_remote_code)
    memory_length = UNLIMITED_LENGTH
    if job_config.hardware:
        memory_length = find_memory_length_limit(
            job_config.hardware, ModelDimensions.load(base), job_config.largest_jobs
        )
    max_length, policy = resolve_max_length(job_config.max_length, manifest.max_positions, memory_length)
    tables = {split: get_table_paths(prepared, split) for split in source.output_splits}
    if train:
        tables["train"] = tables["train"]._replace(tokens=train)
    chat_format = ChatFormat(tokenizer, max_length)
    report = tokenize_source(
        job_config.task, source, chat_format, max_length, job_config.seed, tables, download, context.threads, policy
    )
    write_json(prepared / SOURCE_REPORT_FILE, report)
