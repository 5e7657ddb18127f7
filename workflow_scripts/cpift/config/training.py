"""The schema of the config sections that hold training hyperparameters."""

from typing import Annotated, Literal

from pydantic import Field

from cpift.config.section import Auto, Count, Number, OneOrMany, Positive, Section, UnitInterval


class _Hyperparameters(Section):
    epochs: Positive = 1.0
    batch_size: Count = 16
    max_length: Annotated[Count, Field(ge=2)] | Auto = "auto"
    weight_decay: Number = 0.0
    warmup: UnitInterval = 0.05
    max_grad_norm: Positive = 1.0
    loss_over: Literal["auto", "tokens", "sqrt_tokens", "examples"] = "auto"
    save_every_steps: Count = 500


class SharedTrain(_Hyperparameters):
    """The section `train`, from which each phase derives its defaults."""

    learning_rate: OneOrMany[Positive] | Auto = "auto"


class Train(_Hyperparameters):
    """The keys that each phase's section can override."""

    learning_rate: Positive | Auto = "auto"


class Backbone(Train):
    kind: Literal["mixed", "staged", "base"] | None = None
    balance: UnitInterval = 0.5
    skip_learnt: bool = True


class Probe(Train):
    skip_learnt: bool | Auto = "auto"
    keep_best: bool | Auto = "auto"


class Consolidation(Train):
    fraction: UnitInterval = 0.1
    data: Literal["mixed", "cluster"] = "mixed"
    keep_best: bool = True
    keep_stages: bool = False


class Baseline(Train):
    groups: Count = 3
    stages: list[Annotated[list[str], Field(min_length=1)]] = []
    density: Annotated[UnitInterval, Field(gt=0)] = 0.2
    scale: Number | Auto = "auto"
    replay_weight: Positive = 1.0
