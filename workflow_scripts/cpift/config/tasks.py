"""The schema of a task."""

import codecs
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, field_serializer, model_validator

from cpift.config.metrics import get_metric_spec
from cpift.config.section import Count, OneOrMany, Positive, Section, Text, as_list
from cpift.config.training import Probe

SPLITS = ("train", "validation", "test")


def _validate_file_name(name: str) -> str:
    has_valid_characters = all(
        unicodedata.category(character)[0] in "LMN" or character in " _-.+" for character in name
    )
    if not (has_valid_characters and name[:1].isalnum() and name == name.strip() and len(name.encode()) <= 100):
        raise ValueError(
            f"{name!r} cannot name a file: start with a letter or digit, use only those, spaces and _-.+, "
            "and stay within 100 bytes"
        )
    return name


FileName = Annotated[str, AfterValidator(_validate_file_name)]


def _validate_metric(name: str) -> str:
    get_metric_spec(name)
    return name


def _normalize_encoding(name: str) -> str:
    """Return the canonical name of a text encoding, so that its spelling does not change the cache key."""
    try:
        "".encode(name)  # unlike codecs.lookup, this rejects codecs such as base64
    except LookupError, ValueError:
        raise ValueError(
            f"{name!r} is not a text encoding that Python knows. Use a name such as cp1252, cp932, gbk or utf-16-le"
        ) from None
    return codecs.lookup(name).name


Encoding = Annotated[Text, AfterValidator(_normalize_encoding)]


class HubSource(Section):
    hub: Text
    config: str | None = None
    split: str | None = None
    revision: str | None = None


class DemoSource(Section):
    demo: Literal["dates", "deadlines", "times", "contacts", "tickets"]
    rows: Count = 200


def _get_source_kind(value: object) -> str:
    keys = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
    return "[path]" if keys is None else "[demo]" if "demo" in keys else "[hub]"


Source = Annotated[
    Annotated[Text, Tag("[path]")] | Annotated[HubSource, Tag("[hub]")] | Annotated[DemoSource, Tag("[demo]")],
    Discriminator(_get_source_kind),
]


class Choices(Section):
    options: Text
    answer: Text
    first_index: Literal[0, 1] = 0


class TaskData(Section):
    """The keys of a task that determine its token tables."""

    name: FileName
    train: Source | None = None
    validation: Source | None = None
    test: Source | None = None
    prompt: Text | None = None
    completion: Text | None = None
    choices: Choices | None = None
    preference: Literal["chosen"] | None = None
    system: Text | None = None
    encoding: Encoding | None = None
    holdout: Annotated[Positive, Field(lt=0.5)] = 0.05
    max_examples: Count | None = None
    evaluation_only: bool = False

    def get_sources(self) -> dict[str, str | HubSource | DemoSource]:
        return {split: source for split in SPLITS if (source := getattr(self, split)) is not None}


class ExternalModel(Section):
    """A model from outside this run that is scored on the same held-out rows."""

    name: FileName
    model: Text
    revision: str | None = None
    chat_template: Text | None = None
    trust_remote_code: bool = False


class Task(TaskData):
    metric: OneOrMany[Annotated[str, AfterValidator(_validate_metric)]] = "auto"
    weight: Positive = 1.0
    language: Text = "python"
    checkpoint: Text | None = None
    probe: Probe = Probe()

    @property
    def metrics(self) -> list[str]:
        """The task's metrics. The first is the primary one, which counts in the mean score."""
        return as_list(self.metric)

    @field_serializer("probe")
    def _serialize_explicit_probe_keys(self, probe: Probe) -> dict[str, Any]:
        """Serialize only the keys that the user set, because a stored default would load as an explicit value."""
        return probe.model_dump(exclude_unset=True)

    def has_same_training_keys(self, other: Task) -> bool:
        training_keys = {*TaskData.model_fields, "checkpoint", "probe"}
        return self.model_dump(include=training_keys) == other.model_dump(include=training_keys)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.evaluation_only and (self.train or self.checkpoint or not self.test):
            raise ValueError("an evaluation_only task takes `test`, and neither `train` nor `checkpoint`")
        if not (self.train or self.checkpoint or self.evaluation_only):
            raise ValueError("`train` is required")
        if self.prompt and not (self.completion or self.choices):
            raise ValueError("`prompt` goes together with `completion` or `choices`")
        if self.preference and self.completion:
            raise ValueError("`preference` selects the answer itself. Remove `prompt` and `completion`")
        if self.choices and not self.prompt:
            raise ValueError("`choices` goes together with `prompt`")
        return self
