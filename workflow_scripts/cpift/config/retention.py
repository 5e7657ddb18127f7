"""The schema of the `retention` section, and the constants that retention's jobs share."""

from math import ceil
from typing import Annotated, Self

from pydantic import Field, model_validator

from cpift.config.section import Auto, Count, Positive, Section, Text
from cpift.config.tasks import Encoding, Source, TaskData

# The name of the base model's samples wherever tasks are listed. A task's name cannot contain parentheses.
RETENTION_TASK = "(base model)"
# The drift, in nats per token, is multiplied by this and added to the error wherever models are compared.
DRIFT_PENALTY = 0.5
SAMPLING_COST_TABLE = ".cpift/sampling-cost.parquet"
_DEFAULT_WEIGHT = 0.5


def count_samples(training_count: int) -> int:
    """Return the number of samples in all splits, of which two thirds are for training."""
    return max(3, ceil(training_count * 3 / 2))


class Retention(Section):
    weight: Annotated[Positive, Field(lt=1)] | Auto = "auto"
    examples: Count = 96
    max_new_tokens: Annotated[Count, Field(ge=2)] | Auto = "auto"
    data: Source | None = None
    prompt: Text | None = None
    completion: Text | None = None
    encoding: Encoding | None = None

    @property
    def resolved_weight(self) -> float:
        return _DEFAULT_WEIGHT if self.weight == "auto" else self.weight

    @property
    def has_prompts_only(self) -> bool:
        """Whether `data` supplies only prompts, which the base model answers."""
        return bool(self.prompt and not self.completion)

    def resolve_max_new_tokens(self, hidden_size: int) -> int:
        """Return a sample's token limit. Fitting a wider model takes more tokens."""
        return min(max(16, hidden_size // 6), 512) if self.max_new_tokens == "auto" else self.max_new_tokens

    def describe_source(self) -> TaskData:
        """Return `data` as a task. Prompts get a placeholder answer, because a task's rows must have one."""
        keys = self.model_dump(include={"prompt", "completion", "encoding"}, exclude_none=True)
        if self.has_prompts_only:
            keys["completion"] = "?"
        return TaskData(name="retention", train=self.data, **keys)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for key in ("prompt", "completion", "encoding"):
            if getattr(self, key) and not self.data:
                raise ValueError(f"`{key}` applies to `data`. Set `data`, or remove `{key}`")
        return self
