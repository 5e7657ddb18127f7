"""Default hyperparameters of each phase, derived from the `train` section according to the recipe."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import ceil, cos, pi
from typing import Any, Literal, NamedTuple

Phase = Literal["backbone", "probe", "consolidation", "baseline"]
BackboneKind = Literal["mixed", "staged", "base", "extended"]
LossOver = Literal["tokens", "sqrt_tokens", "examples"]
MaxLength = int | Literal["auto"]  # `auto` follows the data, up to the limits of the model and of memory

UNLIMITED_LENGTH = 1 << 30

# Default fraction of the extended run's training rows that a run with new tasks replays.
REPLAYED_FRACTION = 0.4
# Maximum factor on a small task's epochs. Without a limit, the probe would memorize a tiny task.
MAX_SMALL_TASK_REPEATS = 4
SHORT_ANSWER_TOKENS = 40  # a task has short answers if their mean length is at most this
_SMALL_TASK_ROW_COUNT = 1000


def get_length_bound(max_length: MaxLength) -> int:
    """Return `max_length` as a token count. `auto` sets no limit beyond that of the token table."""
    return UNLIMITED_LENGTH if max_length == "auto" else max_length


def compute_small_task_repeats(row_count: int) -> float:
    """Return the factor on a probe's epochs for a task of `row_count` rows.

    The factor is independent of other tasks, so that a change to them does not invalidate the probe.
    """
    return min(max(1, (_SMALL_TASK_ROW_COUNT / row_count) ** 0.5), MAX_SMALL_TASK_REPEATS)


@dataclass(frozen=True)
class Hyperparameters:
    """The training hyperparameters of one phase, with all defaults resolved."""

    learning_rate: float | Literal["auto"]
    rate_factor: float
    epochs: float
    batch_size: int
    max_length: MaxLength
    weight_decay: float
    warmup: float
    max_grad_norm: float
    loss_over: LossOver = "tokens"

    @property
    def peak_learning_rate(self) -> float:
        assert self.learning_rate != "auto", "replace `auto` with the searched rate first"
        return self.rate_factor * self.learning_rate

    def get_schedule_factor(self, step: int, total_steps: int) -> float:
        """Return the fraction of the peak learning rate at `step`, counted from 1.

        The schedule is a linear warmup followed by cosine decay. No step has a learning rate of 0.
        """
        warmup_steps = ceil(self.warmup * total_steps)
        return (
            step / warmup_steps
            if step <= warmup_steps
            else (1 + cos(pi * (step - warmup_steps - 1) / (total_steps - warmup_steps))) / 2
        )


class _PhaseDefaults(NamedTuple):
    """Factors on the learning rate, epochs and batch size of `train`, and the value of `loss_over: auto`."""

    rate: float = 1.0
    epochs: float = 1.0
    batch: float = 1.0
    loss_over: str = "tokens"


_BY_EXAMPLE = partial(_PhaseDefaults, loss_over="examples")
_INDEPENDENT_PROBE = _BY_EXAMPLE(epochs=1.5)
_CONTINUED = _PhaseDefaults(rate=0.5, batch=0.5)
_AFTER_LAYERWISE_MERGE = _BY_EXAMPLE(rate=0.1)
_AFTER_SLERP = _PhaseDefaults(rate=0.3)
# A mixed backbone gets most of the token budget, as tokens help more there than in its probes. Later phases start from
# a model that has seen the tasks, so they use lower learning rates.
_MIXED = {
    "backbone": _PhaseDefaults(epochs=2.0, loss_over="sqrt_tokens"),
    "probe": _BY_EXAMPLE(rate=0.05, epochs=0.08),
    "consolidation": _AFTER_LAYERWISE_MERGE,
}
# Keyed by (backbone kind, whether fusion is layer-wise). SLERP loses more accuracy than a layer-wise merge, so
# consolidation after SLERP uses a higher learning rate.
_PHASE_DEFAULTS: dict[tuple[BackboneKind, bool], dict[str, _PhaseDefaults]] = {
    ("mixed", True): _MIXED,
    ("mixed", False): _MIXED,
    ("base", True): {"probe": _INDEPENDENT_PROBE, "consolidation": _AFTER_LAYERWISE_MERGE},
    ("base", False): {"probe": _INDEPENDENT_PROBE, "consolidation": _AFTER_SLERP},
    ("staged", True): {"consolidation": _AFTER_LAYERWISE_MERGE},
    ("staged", False): {"consolidation": _AFTER_SLERP},
    ("extended", True): {"probe": _INDEPENDENT_PROBE, "consolidation": _AFTER_LAYERWISE_MERGE, "baseline": _CONTINUED},
    # SLERP does not transfer a new task, so consolidation learns it in many small batches while replaying old tasks.
    ("extended", False): {
        "probe": _BY_EXAMPLE(rate=0.15, epochs=0.25, batch=0.5),
        "consolidation": _BY_EXAMPLE(rate=0.5, epochs=1.75, batch=0.5),
        "baseline": _CONTINUED,
    },
}


class Recipe(NamedTuple):
    """The combination of backbone kind and fusion type that selects each phase's defaults."""

    backbone: BackboneKind
    is_layerwise: bool  # whether the fusion method is layer-wise

    @property
    def has_independent_probes(self) -> bool:
        """Whether each probe must learn its whole task, and so has task-specific epochs and checkpoint selection."""
        return _PHASE_DEFAULTS[self].get("probe") is _INDEPENDENT_PROBE

    def trains_with_replay(self, phase: Phase) -> bool:
        """Return whether `phase` trains on all rows of the new tasks plus a sample of the extended run's rows."""
        return self.backbone == "extended" and (
            phase == "baseline" or (phase == "consolidation" and not self.is_layerwise)
        )

    def resolve_hyperparameters(
        self, phase: Phase, train: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> Hyperparameters:
        """Return the values of `train`, scaled by the defaults of `phase` and then replaced by `overrides`."""
        factors = _PHASE_DEFAULTS[self].get(phase, _PhaseDefaults())
        # `consolidation.fraction` then sets the length of training.
        is_sampled = phase == "consolidation" and not self.trains_with_replay(phase)
        epochs = 1.0 if is_sampled else train["epochs"] * factors.epochs
        values = {**train, "epochs": epochs, "batch_size": ceil(train["batch_size"] * factors.batch), **overrides}
        values["rate_factor"] = factors.rate if overrides.get("learning_rate", "auto") == "auto" else 1.0
        if isinstance(values["learning_rate"], tuple):  # like `auto`, a sweep is resolved by trials
            values["learning_rate"] = "auto"
        if values["loss_over"] == "auto":
            values["loss_over"] = factors.loss_over
        del values["save_every_steps"]  # does not affect the trained weights
        return Hyperparameters(**values)
