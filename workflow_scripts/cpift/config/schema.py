"""The schema of the user's config. Defaults that differ by phase are in phase_defaults.py."""

import unicodedata
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cpift.config.baselines import BASELINES, CONTINUED_BASELINES, BaselineKind
from cpift.config.benchmarks import Benchmarks, parse_benchmarks_shorthand
from cpift.config.extension import load_extended_config
from cpift.config.methods import FUSION_METHODS, MERGE_METHODS
from cpift.config.metrics import get_metric_spec
from cpift.config.phase_defaults import REPLAYED_FRACTION, BackboneKind, Hyperparameters, Phase, Recipe
from cpift.config.retention import Retention
from cpift.config.section import Auto, Count, Number, OneOrMany, Positive, Section, Sweep, Text, UnitInterval, as_list
from cpift.config.tasks import ExternalModel, Task
from cpift.config.training import Backbone, Baseline, Consolidation, Probe, SharedTrain, Train

Precision = Literal["auto", "bf16", "fp32"]
ALL_LINEAR = "all-linear"
_RESERVED_MODEL_NAMES = "base", "backbone", "probe", "fused", "final", "adapter"


def _build_choice_validator(names: list[str]) -> AfterValidator:
    def check_choice(name: str) -> str:
        if name not in names:
            raise ValueError(f"{name!r} is none of {', '.join(names)}")
        return name

    return AfterValidator(check_choice)


class CoreSection(Section):
    percent: Annotated[list[Annotated[Positive, Field(le=100)]], Sweep, Field(min_length=1)] = [1.0]


class Cluster(Section):
    threshold: Annotated[list[UnitInterval], Sweep, Field(min_length=1)] = [0.1]
    order: list[str] = []


class Fusion(Section):
    method: Annotated[str, _build_choice_validator(FUSION_METHODS)] | None = None
    examples: Count | Auto = "auto"
    omega: Annotated[list[Number | Auto], Sweep, Field(min_length=1)] = ["auto"]
    epsilon: Positive = 1e-4
    weights: dict[str, Number] = {}

    @property
    def slerp_keys(self) -> list[str]:
        """The SLERP-only keys that the user set explicitly."""
        return sorted(self.model_fields_set & {"omega", "epsilon"})


class Judge(Section):
    url: Annotated[str, Field(pattern="^https?://")]
    model: Text
    api_key_env: str | None = None
    temperature: Literal[0] | None = 0
    concurrency: Count = 4
    # With exponential backoff, enough to outlast a per-minute rate limit.
    retries: Annotated[int, Field(ge=0, le=100)] = 14
    timeout: Positive = 600.0  # seconds per request

    def remove_secrets(self) -> Self:
        """Return a copy that is safe to store: its `url` has no user, password or query, which may hold an API key."""
        parts = urlsplit(self.url)
        return self.model_copy(update={"url": f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"})


class Evaluation(Section):
    max_new_tokens: Count | Auto = "auto"
    max_test_examples: Count = 1000
    max_validation_examples: Count = 200
    judge: Judge | None = None


class Lora(Section):
    rank: Count = 16
    alpha: Positive = 32.0
    dropout: Annotated[Number, Field(lt=1, exclude_if=lambda rate: not rate)] = 0.0
    modules: Annotated[list[Text], Sweep, Field(min_length=1)] = [ALL_LINEAR]
    quantize: Literal["4bit"] | None = None

    def targets_module(self, module: str) -> bool:
        """Return whether LoRA applies to `module`. As in PEFT, an entry of `modules` matches a dotted-name suffix."""
        return any(name == ALL_LINEAR or f".{module}".endswith(f".{name}") for name in self.modules)


class ExportSection(Section):
    rank: Count = 64


def _parse_optional_section(value: object) -> object:
    """Map `false` to None (disabled), and `true` or an empty YAML section to the section's defaults."""
    return None if value is False else {} if value is True or value is None else value


class Resources(Section):
    gpus: Annotated[int, Field(ge=0)] | Auto = "auto"
    nodes: Count = 1
    training_jobs: Count | None = None
    gpu_memory_gb: Positive | None = None
    gpu_model: Annotated[str, Field(pattern=r"^\w[\w.+-]*$")] | None = None
    gpu_partition: Annotated[str, Field(pattern=r"^[\w.,-]+$")] | None = None


class Config(Section):
    model: Text
    tasks: Annotated[list[Task], Field(min_length=1)]
    extends: Text | None = None
    relearn: list[str] = []
    drop: list[str] = []
    revision: str | None = None
    chat_template: Text | None = None
    trust_remote_code: bool = False
    output: Annotated[Text, Field(pattern=r"^[^{}\n]*$")] = "results"
    overwrite: bool = False
    seed: OneOrMany[int] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Precision = "auto"
    cpu_kernels: bool = True
    gpu_kernels: bool = True
    train: SharedTrain = SharedTrain()
    backbone: Backbone = Backbone()
    probe: Probe = Probe()
    core: CoreSection = CoreSection()
    cluster: Cluster = Cluster()
    fusion: Fusion = Fusion()
    retention: Annotated[Retention | None, BeforeValidator(_parse_optional_section)] = Retention()
    consolidation: Consolidation = Consolidation()
    evaluation: Evaluation = Evaluation()
    baselines: list[Annotated[str, _build_choice_validator(list(BASELINES))]] = []
    baseline: Baseline = Baseline()
    lora: Annotated[Lora | None, BeforeValidator(_parse_optional_section)] = None
    export: Annotated[ExportSection | None, BeforeValidator(_parse_optional_section)] = None
    benchmarks: Annotated[Benchmarks | None, BeforeValidator(parse_benchmarks_shorthand)] = None
    compare: list[ExternalModel] = []
    tracking: Annotated[list[Literal["wandb", "mlflow"]], Sweep] = []
    resources: Resources = Resources()
    _selected_seed: int | None = None

    @property
    def seeds(self) -> list[int]:
        return as_list(self.seed)

    @property
    def data_seed(self) -> int:
        """The seed of the data splits and held-out samples: the first seed, for all training seeds."""
        return self.seeds[0]

    @property
    def training_seed(self) -> int:
        return self.data_seed if self._selected_seed is None else self._selected_seed

    @property
    def seeds_by_prefix(self) -> dict[str, int]:
        """Each seed, by the path prefix of its results. The first seed's prefix is empty."""
        return {f"seeds/{seed}/" if index else "": seed for index, seed in enumerate(self.seeds)}

    def select_seed(self, prefix: str) -> Self:
        """Return the config whose `training_seed` is the seed with the path prefix `prefix`."""
        if not prefix:
            return self
        seeded_config = self.model_copy()
        seeded_config._selected_seed = self.seeds_by_prefix[prefix]
        return seeded_config

    @property
    def task_weights(self) -> dict[str, float] | None:
        """The weight of each trained task, or None if all are equal."""
        weights = {name: self.get_task(name).weight for name in self.train_task_names}
        return weights if len(set(weights.values())) > 1 else None

    @property
    def output_directory(self) -> Path:
        return Path(self.output).expanduser()

    def get_task(self, name: str) -> Task:
        return next(task for task in self.tasks if task.name == name)

    def get_task_key(self, name: str) -> str:
        """Return the config key of the task `name`, such as `tasks[2]`, for error messages."""
        return f"tasks[{self.tasks.index(self.get_task(name))}]"

    @property
    def all_task_names(self) -> list[str]:
        """The names of all tasks.

        All lists of task names are sorted, so that the order in the config affects nothing.
        """
        return sorted(task.name for task in self.tasks)

    @property
    def train_task_names(self) -> list[str]:
        return sorted(task.name for task in self.tasks if not task.evaluation_only)

    @cached_property
    def previous_run_tasks(self) -> dict[str, Task]:
        """The tasks of the run that `extends` names."""
        return (
            {task["name"]: Task(**task) for task in load_extended_config(self.extends)["tasks"]} if self.extends else {}
        )

    @cached_property
    def inherited_tasks(self) -> dict[str, Task]:
        """The tasks of the extended run that this run reuses without retraining."""
        candidates = (
            task for task in self.tasks if task.name in self.previous_run_tasks and task.name not in self.relearn
        )
        return {
            task.name: task for task in candidates if task.has_same_training_keys(self.previous_run_tasks[task.name])
        }

    @property
    def probe_task_names(self) -> list[str]:
        """The tasks that have a probe or a user's checkpoint in this run."""
        return [name for name in self.train_task_names if name not in self.inherited_tasks]

    @property
    def replay_task_names(self) -> list[str]:
        """The inherited tasks that the extended run trained on."""
        return [name for name in self.train_task_names if name in self.inherited_tasks]

    @property
    def backbone_kind(self) -> BackboneKind:
        if self.extends:
            return "extended"
        return self.backbone.kind or (
            "base" if all(self.get_task(name).checkpoint for name in self.train_task_names) else "mixed"
        )

    @property
    def scores_adapter(self) -> bool:
        return bool(self.lora or self.export)

    @property
    def has_data(self) -> bool:
        """Whether every trained task has a `train` source. If not, the run can only merge the tasks' checkpoints."""
        return all(self.get_task(name).train for name in self.train_task_names)

    @property
    def fusion_method(self) -> str:
        return self.fusion.method or (
            "slerp" if self.fusion.slerp_keys else "calibrated" if self.has_data else "regression"
        )

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.backbone_kind, MERGE_METHODS[self.fusion_method].is_layerwise)

    @property
    def retention_weight(self) -> float | None:
        """The base model's share of the weight in fusion, or None if retention is off or the method uses no data."""
        is_calibrated = MERGE_METHODS[self.fusion_method].needs_calibration_data
        return self.retention.resolved_weight if self.retention and is_calibrated else None

    def get_sample_fraction(self, phase: Phase = "consolidation") -> float:
        """Return the fraction of training rows that consolidation samples, or that a baseline replays."""
        is_explicit = "fraction" in self.consolidation.model_fields_set
        return (
            REPLAYED_FRACTION
            if self.recipe.trains_with_replay(phase) and not is_explicit
            else self.consolidation.fraction
        )

    def get_explicit_keys(self, phase: Phase, task: str | None = None) -> dict[str, Any]:
        """Return the keys that the user set in the section `phase`, and in the `probe` section of `task`."""
        overrides = self.get_task(task).probe.model_dump(exclude_unset=True) if task else {}
        section: Train = getattr(self, phase)
        return section.model_dump(exclude_unset=True) | overrides

    def get_hyperparameters(self, name: Phase, task: str | None = None) -> Hyperparameters:
        """Return the hyperparameters of the phase `name`: its explicit keys, and defaults derived from `train`."""
        overrides = {
            key: value for key, value in self.get_explicit_keys(name, task).items() if key in Train.model_fields
        }
        return self.recipe.resolve_hyperparameters(name, self.train.model_dump(), overrides)

    def get_baselines[SomeKind: BaselineKind](self, kind: type[SomeKind]) -> dict[str, SomeKind]:
        """Return the configured baselines that are instances of `kind`, by name."""
        return {name: baseline for name in sorted(self.baselines) if isinstance(baseline := BASELINES[name], kind)}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        """Raise ValueError with a line for each conflict between keys."""
        errors = [*self._find_task_errors(), *self._find_comparison_errors()]
        errors += [*self._find_phase_errors(), *self._find_extension_errors()]
        if errors:
            raise ValueError("\n".join(errors))
        return self

    def _find_task_errors(self) -> Iterator[str]:
        names = [unicodedata.normalize("NFC", task.name).casefold() for task in self.tasks]
        for index, task in enumerate(self.tasks):
            if names[index] in names[:index]:
                yield f"tasks: the name {task.name!r} is used twice (names are case-insensitive). Rename one task"
            if any(get_metric_spec(metric).needs_judge for metric in task.metrics) and not self.evaluation.judge:
                yield f"evaluation.judge: required, as task {task.name!r} has `metric: judge`"
        trained = self.train_task_names
        if not (trained or self.compare):
            yield "tasks: every task is evaluation_only, so there is nothing to train. Add `train` or `compare`"
        staged_tasks = [name for stage in self.baseline.stages for name in stage]
        weights = self.fusion.weights
        for key, task_names in (
            ("cluster.order", self.cluster.order),
            ("fusion.weights", weights),
            ("baseline.stages", staged_tasks),
        ):
            if unknown := sorted(set(task_names) - set(trained)):
                yield f"{key}: {unknown[0]!r} is not a trained task"
        if weights and (sorted(weights) != self.probe_task_names or not sum(weights.values())):
            task_kind = "new" if self.extends else "trained"
            yield f"fusion.weights: give every {task_kind} task a weight, and one of them more than 0"
        if "manual_stages" in self.baselines and sorted(staged_tasks) != trained:
            yield "baseline.stages: manual_stages needs every trained task in exactly one group"

    def _find_comparison_errors(self) -> Iterator[str]:
        used_names = {*_RESERVED_MODEL_NAMES, *BASELINES}
        for index, name in enumerate(compared.name.casefold() for compared in self.compare):
            if name in used_names or name.startswith("probe-"):
                yield f"compare[{index}].name: {name!r} is another model's name. Choose another"
            used_names.add(name)

    def _find_phase_errors(self) -> Iterator[str]:
        if self.backbone_kind == "mixed" and any(task.checkpoint for task in self.tasks):
            yield (
                "backbone.kind: set `base` or `staged`. A task's `checkpoint` was trained from the base model, "
                "and `mixed` measures changes from the mixed backbone"
            )
        if MERGE_METHODS[self.fusion_method].is_layerwise and (keys := self.fusion.slerp_keys):
            yield f"fusion.{keys[0]}: only `method: slerp` has one. Remove it to use {self.fusion_method}"
        if MERGE_METHODS[self.fusion_method].needs_calibration_data and not self.has_data:
            yield f"fusion.method: {self.fusion_method} needs `train` on every task; regression needs none"
        if self.device == "cuda" and self.resources.gpus == 0:
            yield "resources.gpus: 0 contradicts `device: cuda`. Remove one of the two"

    def _find_extension_errors(self) -> Iterator[str]:
        for name in self.baselines:
            if name in CONTINUED_BASELINES and not self.extends:
                yield f"baselines: {name} needs `extends`"
            if name not in CONTINUED_BASELINES and self.extends:
                yield f"baselines: {name} cannot go with `extends`; use {' or '.join(CONTINUED_BASELINES)}"
        for key, task_names in (("relearn", self.relearn), ("drop", self.drop)):
            if unknown := sorted(set(task_names) - set(self.previous_run_tasks)):
                yield f"{key}: {unknown[0]!r} is not a task of the run in `extends`"
        if not self.extends:
            return
        if self.output_directory.resolve().is_relative_to(Path(self.extends).expanduser().resolve()):
            yield f"output: choose a directory outside {self.extends}, which this run extends"
        if self.backbone.kind:
            yield "backbone.kind: remove it, because the backbone is the final model of the run in `extends`"
        for index, task in enumerate(self.tasks):
            if task.checkpoint and task.name not in self.inherited_tasks:
                yield f"tasks[{index}].checkpoint: remove it. With `extends`, probes start from that run's final model"
        if not self.probe_task_names and (self.baselines or not self.recipe.is_layerwise):
            yield "tasks: baselines and SLERP need a new or changed task to train"
