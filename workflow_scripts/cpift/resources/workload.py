"""The inputs of the resource estimator: a job's workload, and the hardware that it runs on.

Both can be built before the model is downloaded and the data is preprocessed.
"""

from dataclasses import dataclass, field, replace
from typing import Protocol, runtime_checkable

from cpift.config import Config
from cpift.config.job_config import ResourceClass
from cpift.config.merge_job import CalibrationConfig
from cpift.config.phase_defaults import get_length_bound
from cpift.config.retention import Retention
from cpift.config.schema import Lora
from cpift.config.training_job import TrainingJobConfig

FP32_BYTES = 4
_CORE_BYTES_PER_ROW = 5.5


@dataclass(frozen=True, kw_only=True)
class PartitionLimits:
    """The largest request that Slurm allows a rule's jobs. A limit is None if it is unknown or does not apply."""

    partition: str
    minutes: int | None
    node_count: int | None
    node_cpus: int | None
    node_bytes: int | None
    node_gpus: int | None  # of the requested GPU model


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The hardware that jobs run on: a cluster node, or the local machine."""

    cluster: bool
    cpus: int  # of the local machine
    uses_gpus: bool  # if false, a job's granted GPUs only set its number of CPU ranks
    asked_gpus: int | None  # GPUs per node of each training job; None for automatic
    nodes: int  # per training job
    node_gpus: int
    gpu_bytes: int
    node_bytes: int | None
    longest_minutes: int  # time limit of one submission, if the partition's is unknown
    training_jobs: int | None  # maximum number of concurrent training jobs
    rule_limits: dict[str, PartitionLimits] = field(default_factory=dict)  # by rule name; empty without Slurm
    assumed_fields: list[str] = field(default_factory=list)  # names of fields whose values were not detected


@dataclass(frozen=True, kw_only=True)
class TrainingWorkload:
    passes: dict[str, float]  # epochs over each task
    repeats_small_task: bool
    batch_size: int
    max_length: int  # UNLIMITED_LENGTH for `auto`
    frozen_share: float  # fraction of the parameters that is in frozen cores
    save_every_steps: int
    keeps_best: bool
    lora: Lora | None = None


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What one job reads, computes and writes."""

    title: str
    work: ResourceClass
    fp32: bool = False  # whether the config sets `precision: fp32`
    training: TrainingWorkload | None = None
    fits: bool = False  # whether the job is a layer-wise merge
    calibration: CalibrationConfig | None = None
    retention: Retention | None = None  # set if the job writes the base model's samples, or calibrates on them
    searches: bool = False  # whether the job is a scale search
    tasks: dict[str, list[str]] = field(default_factory=dict)  # tasks whose tables the job reads, by split
    row_limits: dict[str, int] = field(default_factory=dict)  # maximum rows per task, by split
    benchmark_tokens: int | None = None  # prompt and generated tokens, if the job runs benchmarks
    models_read: int = 0
    exports: bool = False  # whether the job exports a LoRA adapter
    source_bytes: int = 0  # size of the source text that the job tokenizes
    result_bytes: float = 0  # output size per model parameter
    result_copies: int = 0  # number of output models in the base model's dtype
    result_rank: int = 0  # rank of the output adapter, if there is one
    replaces: bool = False  # whether the outputs replace existing ones, whose space is freed afterwards

    @property
    def rule(self) -> str:
        return self.title.split()[0]


@runtime_checkable
class DescribesWorkload(Protocol):
    """A job config whose workload does not follow from its rule's inputs alone."""

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        """Return `workload`, which was derived from the rule's inputs, with the fields specific to this step set."""


def describe_training(
    job_config: TrainingJobConfig,
    config: Config,
    frozen_core_count: int = 0,
    keeps_best: bool = False,
    repeats_small_task: bool = False,
) -> TrainingWorkload:
    return TrainingWorkload(
        passes=dict.fromkeys(job_config.tasks, job_config.passes),
        repeats_small_task=repeats_small_task,
        batch_size=job_config.training.batch_size,
        max_length=get_length_bound(job_config.training.max_length),
        frozen_share=min(1, frozen_core_count * max(config.core.percent) / 100),
        save_every_steps=job_config.save_every_steps,
        keeps_best=keeps_best,
        lora=job_config.lora,
    )


def describe_core_selection(workload: Workload, config: Config) -> Workload:
    """Return `workload` with the disk usage of one core table."""
    return replace(workload, result_bytes=_CORE_BYTES_PER_ROW * max(config.core.percent) / 100)
