"""The value objects that the job configs of merge steps share."""

from dataclasses import dataclass
from typing import Any, Self

from cpift.config import Config
from cpift.config.job_config import config_field, optional_config_field, unhashed_field
from cpift.config.methods import MERGE_METHODS
from cpift.config.phase_defaults import MaxLength

# Default calibration rows per task, by backbone kind. The further apart the probes are, the more a layer-wise merge
# gains from extra rows. The probes of a mixed backbone barely differ.
_CALIBRATION_ROWS = {"mixed": 32, "staged": 128, "base": 320, "extended": 320}
_MIN_ROWS_WITH_RETENTION = 96  # the base model is far from every probe
_CALIBRATION_TOKENS = 1 << 16  # Per task: several times the largest input dimension of a 7B model's linear layers.


@dataclass(frozen=True)
class MergeOptions:
    """Options of merge methods. Those that a method ignores keep their defaults, so they never invalidate it."""

    epsilon: float = config_field("fusion.epsilon", default=1e-4)
    weights: dict[str, float] = config_field("fusion.weights", default_factory=dict)
    density: float = config_field("baseline.density", default=1.0)
    seed: int = config_field("seed of the merge", default=0)


@dataclass(frozen=True)
class MergeConfig:
    """A merge method, its options, and the tasks whose probes and cores it merges."""

    method: str = config_field("fusion.method")
    probed: list[str] = config_field("probes")
    with_cores: list[str] = config_field("cores of")
    options: MergeOptions = config_field("")
    probed_from_base: bool = unhashed_field(default=False)  # whether probes start from the base model, not the backbone

    @classmethod
    def from_config(cls, config: Config, method: str) -> Self:
        values: dict[str, Any] = (
            config.fusion.model_dump() | config.baseline.model_dump() | {"seed": config.training_seed}
        )
        values["weights"] = values["weights"] or config.task_weights or {}
        options = MergeOptions(**{name: values[name] for name in MERGE_METHODS[method].options})
        with_cores = config.train_task_names if MERGE_METHODS[method].transplants_cores else []
        return cls(method, config.probe_task_names, with_cores, options, config.backbone_kind == "staged")


@dataclass(frozen=True, kw_only=True)
class CalibrationConfig:
    """The sample of each task's training rows on which a calibrated merge runs the models."""

    rows: int = config_field("fusion.examples")
    most_tokens: int | None = optional_config_field("calibration tokens")
    max_length: MaxLength
    seed: int

    @classmethod
    def from_config(cls, config: Config) -> Self | None:
        """Return the calibration sample, or None if the fusion method needs no data."""
        if not MERGE_METHODS[config.fusion_method].needs_calibration_data:
            return None
        rows, max_tokens = config.fusion.examples, None
        if rows == "auto":
            rows, max_tokens = _CALIBRATION_ROWS[config.backbone_kind], _CALIBRATION_TOKENS
            rows = max(rows, _MIN_ROWS_WITH_RETENTION) if config.retention_weight else rows
        return cls(
            rows=rows,
            most_tokens=max_tokens,
            max_length=config.get_hyperparameters("probe").max_length,
            seed=config.training_seed,
        )
