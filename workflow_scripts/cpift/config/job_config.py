"""The base class of job configs, the markers that control their cache keys, and shared value objects."""

from collections.abc import Iterable, Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from cpift.config import Config
from cpift.config.schema import Precision

_MAX_MONITORED_ROWS = 48

# `local` jobs run on the submit host, which has network access. Only `training` and `inference` jobs get GPUs.
ResourceClass = Literal["local", "data", "weights", "training", "inference"]


def config_field(name: str, **options: Any) -> Any:
    """Declare a dataclass field that is stored in the cache key under `name`, usually its key in the user's config.

    With an empty `name`, the members of the field's value are stored without a prefix.
    """
    return field(metadata={"key": name}, **options)


def optional_config_field(name: str) -> Any:
    """Declare a `config_field` that defaults to None and is omitted from the cache key while it is None."""
    return field(metadata={"key": name, "optional": True}, default=None)


def unhashed_field(**options: Any) -> Any:
    """Declare a dataclass field outside the cache key, such as a path. Changing its value reruns no job."""
    return field(metadata={"unhashed": True}, **options)


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    """The part of the user's config that one job reads. Its fields are in the cache key unless marked otherwise."""

    # Increment `version` when a code change alters the step's outputs. No other code change invalidates the cache.
    version: ClassVar[int] = 1
    resource_class: ClassVar[ResourceClass]

    def get_user_files(self) -> dict[str, list[Path]]:
        """Return the user's files that the step reads, by role. Their content is part of the cache key."""
        return {}

    def get_cache_key_fields(self) -> dict[str, Any]:
        """Return the fields that determine the job's outputs, as JSON values under dotted config keys."""
        values: dict[str, Any] = {}
        for name, value in _flatten_fields("", self):
            if values.setdefault(name, value) != value:
                raise TypeError(f"two fields of {type(self).__name__} have the key {name!r}; give one another key")
        return values


def _is_hashed(member: Field[Any], value: Any) -> bool:
    return not (member.metadata.get("unhashed") or (member.metadata.get("optional") and value is None))


def _flatten_fields(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, JSON value) for each hashed leaf of `value`."""
    if is_dataclass(value):
        hashed_fields = (member for member in fields(value) if _is_hashed(member, getattr(value, member.name)))
        members = [(member.metadata.get("key", member.name), getattr(value, member.name)) for member in hashed_fields]
    elif isinstance(value, BaseModel):
        # A key declared with `exclude_if` is omitted at its default, so that adding it to the schema reruns no job.
        predicates = {name: info.exclude_if for name, info in type(value).model_fields.items() if info.exclude_if}
        members = [(name, member) for name, member in value if not (name in predicates and predicates[name](member))]
    elif isinstance(value, dict):
        members = list(value.items())
    else:
        if prefix:  # a field with an empty key may be None, and then has no entry
            yield prefix, to_jsonable_python(value)
        return
    for name, member in members:
        yield from _flatten_fields(".".join(filter(None, (prefix, name))), member)


def zip_by_task[Item](tasks: Iterable[str], items: Iterable[Item]) -> dict[str, Item]:
    """Return `items` by task name. Rules list one file per task, in the order of the job config's `tasks`."""
    return dict(zip(tasks, items, strict=True))


@dataclass(frozen=True)
class ComputeConfig:
    """The precision and kernels with which a job runs a model."""

    precision: Precision
    cpu_kernels: bool
    gpu_kernels: bool = unhashed_field(default=True)  # like the GPU model, this affects only rounding

    @classmethod
    def from_config(cls, config: Config) -> ComputeConfig:
        return cls(config.precision, config.cpu_kernels, config.gpu_kernels)


@dataclass(frozen=True)
class ValidationSubset:
    """The size and seed of the sample of validation rows that a job uses."""

    seed: int = unhashed_field()  # already in the cache key, as the job's seed or as `first_seed`
    limit: int = config_field("evaluation.max_validation_examples")
    first_seed: int | None = optional_config_field("first seed")

    @classmethod
    def from_config(cls, config: Config) -> ValidationSubset:
        first_seed = None if config.training_seed == config.data_seed else config.data_seed
        return cls(config.data_seed, config.evaluation.max_validation_examples, first_seed)

    @classmethod
    def for_monitoring(cls, config: Config) -> ValidationSubset:
        """Return a small subset, for validation losses that are logged but select no checkpoint."""
        return cls(config.data_seed, min(config.evaluation.max_validation_examples, _MAX_MONITORED_ROWS))


@dataclass(frozen=True)
class ModelCardConfig:
    """The config values that a job needs only to write its model card."""

    model: str
    systems: dict[str, str | None]  # system prompt of each trained task

    @classmethod
    def from_config(cls, config: Config) -> ModelCardConfig:
        return cls(config.model, {task: config.get_task(task).system for task in config.train_task_names})
