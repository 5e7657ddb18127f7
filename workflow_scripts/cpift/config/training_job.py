"""The job config that all training steps share, and its value objects."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from cpift.config import Config
from cpift.config.job_config import (
    ComputeConfig,
    JobConfig,
    ModelCardConfig,
    ValidationSubset,
    config_field,
    optional_config_field,
    unhashed_field,
)
from cpift.config.merge_job import CalibrationConfig
from cpift.config.phase_defaults import Hyperparameters, MaxLength, Phase
from cpift.config.schema import Lora


@dataclass(frozen=True)
class SamplingConfig:
    """How a phase samples its training rows."""

    epochs: float
    max_length: MaxLength
    seed: int
    balance: float | None = config_field("backbone.balance")  # None shuffles all tasks' rows together
    repeats_small_task: bool = False

    @classmethod
    def from_config(cls, config: Config, phase: Phase, task: str | None = None) -> Self:
        training, backbone = config.get_hyperparameters(phase, task), config.backbone
        balanced = config.backbone_kind == "mixed" and phase in ("backbone", "probe")
        balanced = balanced and bool(backbone.balance or backbone.skip_learnt)
        repeats = phase == "probe" and is_adjusted_for_probe(config, task, "epochs")
        return cls(
            training.epochs, training.max_length, config.training_seed, backbone.balance if balanced else None, repeats
        )


def is_adjusted_for_probe(config: Config, task: str | None, name: str) -> bool:
    """Return whether the probe's hyperparameter `name` adapts to the task's size, which setting it disables."""
    return config.recipe.has_independent_probes and name not in config.get_explicit_keys("probe", task)


def resolve_probe_flag(config: Config, task: str, name: Literal["skip_learnt", "keep_best"]) -> bool:
    """Return the probe option `name` for `task`. `auto` is true if the recipe has independent probes."""
    value = config.get_explicit_keys("probe", task).get(name, "auto")
    return config.recipe.has_independent_probes if value == "auto" else bool(value)


def get_balanced_tasks(config: Config) -> list[str]:
    """Return the tasks whose sizes determine each probe's number of epochs, or [] if sampling is not balanced."""
    return [] if SamplingConfig.from_config(config, "probe").balance is None else config.train_task_names


def estimate_epochs(config: Config, phase: Phase) -> float:
    """Return the epochs of `phase` over all tasks' data, for runtime estimates. Assume tasks of equal size."""
    epochs, new_task_fraction = (
        config.get_hyperparameters(phase).epochs,
        len(config.probe_task_names) / len(config.train_task_names),
    )
    if phase != "consolidation":
        return epochs * new_task_fraction
    replays = config.recipe.trains_with_replay(phase)
    return (
        epochs * new_task_fraction + config.get_sample_fraction() * (1 - new_task_fraction)
        if replays
        else epochs * config.get_sample_fraction()
    )


def estimate_total_epochs(config: Config) -> float:
    """Return the epochs of all of CPI-FT's phases together, which a trained baseline matches."""
    has_backbone = config.backbone_kind in ("mixed", "staged")
    backbone_epochs = config.get_hyperparameters("backbone").epochs if has_backbone else 0
    return backbone_epochs + estimate_epochs(config, "probe") + estimate_epochs(config, "consolidation")


def get_unsampled_tasks(config: Config) -> list[str]:
    """Return the tasks that consolidation trains on in full instead of on a sample."""
    return config.probe_task_names if config.recipe.trains_with_replay("consolidation") else []


@dataclass(frozen=True, kw_only=True)
class TrainingJobConfig(JobConfig):
    phase: ClassVar[Phase]
    tasks: list[str]
    training: Hyperparameters
    seed: int
    compute: ComputeConfig = config_field("")
    lora: Lora | None = optional_config_field("lora")
    # Like `version`, for code changes that affect LoRA training only.
    lora_version: int | None = optional_config_field("lora version")
    weights: dict[str, float] | None = optional_config_field("weight")
    card: ModelCardConfig = unhashed_field()
    tracking: list[str] = unhashed_field()
    watched: ValidationSubset = unhashed_field()  # used by jobs that only log the validation loss
    save_every_steps: int = unhashed_field()
    passes: float = unhashed_field()  # estimated epochs, for the runtime estimate

    @classmethod
    def from_phase(cls, config: Config, task: str | None = None, /, **overrides: Any) -> Self:
        """Build a job config from the hyperparameters of `cls.phase` and the fields in `overrides`."""
        training = config.get_hyperparameters(cls.phase, task)
        save_every_steps = config.get_explicit_keys(cls.phase, task).get(
            "save_every_steps", config.train.save_every_steps
        )
        shared: dict[str, Any] = {"tasks": config.train_task_names, "training": training, "passes": training.epochs}
        shared |= {
            "seed": config.training_seed,
            "compute": ComputeConfig.from_config(config),
            "lora": config.lora,
            "lora_version": 2 if config.lora else None,
            "save_every_steps": save_every_steps,
        }
        shared |= {"weights": None if task else config.task_weights, "card": ModelCardConfig.from_config(config)}
        shared |= {"tracking": config.tracking, "watched": ValidationSubset.for_monitoring(config)}
        return cls(**shared | overrides)

    def get_cache_key_fields(self) -> dict[str, Any]:
        """Return the cache key fields, with hyperparameters under the phase's name, as in `probe.epochs`."""
        values = super().get_cache_key_fields().items()
        return {name.replace("training.", f"{self.phase}.", 1): value for name, value in values}

    def get_sampling_config(self, balance: float | None = None, repeats_small_task: bool = False) -> SamplingConfig:
        return SamplingConfig(self.training.epochs, self.training.max_length, self.seed, balance, repeats_small_task)


@dataclass(frozen=True, kw_only=True)
class TokenBudget:
    """The sampling configs of CPI-FT's phases.

    A baseline repeats their sampling to count the tokens, so it does not have to wait for those phases to run.
    """

    backbone: SamplingConfig | None
    probes: dict[str, SamplingConfig] = config_field("probe")
    calibration: CalibrationConfig | None = config_field("")
    consolidation: SamplingConfig
    fraction: float = config_field("consolidation.fraction")
    whole: list[str]
    retains: bool | None = optional_config_field("retention")
    backbone_replays: bool | None = optional_config_field("retention in the backbone")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(
            retains=bool(config.retention_weight) or None,
            backbone_replays=bool(config.retention_weight and config.backbone_kind == "mixed") or None,
            backbone=SamplingConfig.from_config(config, "backbone")
            if config.backbone_kind in ("mixed", "staged")
            else None,
            probes={task: SamplingConfig.from_config(config, "probe", task) for task in config.probe_task_names},
            calibration=CalibrationConfig.from_config(config),
            consolidation=SamplingConfig.from_config(config, "consolidation"),
            fraction=config.get_sample_fraction(),
            whole=get_unsampled_tasks(config),
        )


@dataclass(frozen=True)
class BaselineOptions:
    """Options of trained baselines. Those that a baseline ignores keep their defaults, so they never invalidate it."""

    groups: int = 1
    stages: list[list[str]] = field(default_factory=list)
    replay_weight: float | None = optional_config_field("replay_weight")
