"""The job config that prediction steps share, and the models and metrics that a run evaluates."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from cpift.config import Config, Judge
from cpift.config.job_config import ComputeConfig, JobConfig, config_field
from cpift.config.metrics import AUTO, ScoredTask, get_metric_spec
from cpift.errors import UserError

# The judge's URL may contain a password, so jobs receive the full URL only through this environment variable.
JUDGE_URL_VARIABLE = "CPIFT_JUDGE_URL"


def get_model_directories(config: Config) -> dict[str, str]:
    """Return the directory, relative to `output`, of each model of this run that is scored on all tasks."""
    directories = {"base": ".cpift/base"} | ({} if config.backbone_kind == "base" else {"backbone": "backbone"})
    directories |= {"fused": "fused", "final": "final"} | ({"adapter": "adapter"} if config.scores_adapter else {})
    return directories | {name: f"baselines/{name}" for name in config.baselines}


def get_tasks_by_model(config: Config) -> dict[str, list[str]]:
    """Return the tasks on which each model is evaluated, with models in report order. A probe has only one task."""
    multitask_models = dict.fromkeys(get_model_directories(config), config.all_task_names)
    starting_models = {model: tasks for model, tasks in multitask_models.items() if model in ("base", "backbone")}
    external_models = dict.fromkeys((compared.name for compared in config.compare), config.all_task_names)
    return (
        starting_models
        | {f"probe-{task}": [task] for task in config.probe_task_names}
        | multitask_models
        | external_models
    )


def _needs_generation(metrics: list[str]) -> bool | Literal["auto"]:
    """Return whether any of `metrics` needs generated text, or "auto" if that depends on the task's data."""
    if any(get_metric_spec(name).needs_generation for name in metrics if name != AUTO):
        return True
    return "auto" if AUTO in metrics else False


@dataclass(frozen=True, kw_only=True)
class PredictionJobConfig(JobConfig):
    version = 3
    tasks: list[str]
    # The cache key records only whether a task needs generation, so that a change of metric reuses the predictions.
    generates: dict[str, bool | Literal["auto"]] = config_field("metric reads answers")
    max_new_tokens: int | Literal["auto"] = config_field("evaluation.max_new_tokens")
    max_validation_examples: int = config_field("evaluation.max_validation_examples")
    max_test_examples: int = config_field("evaluation.max_test_examples")
    seed: int
    compute: ComputeConfig = config_field("")

    @classmethod
    def from_config(cls, config: Config, model: str) -> Self:
        metrics = {task: config.get_task(task).metrics for task in get_tasks_by_model(config)[model]}
        return cls(
            tasks=list(metrics),
            generates={task: _needs_generation(names) for task, names in metrics.items()},
            **config.evaluation.model_dump(exclude={"judge"}),
            seed=config.data_seed,
            compute=ComputeConfig.from_config(config),
        )

    def get_task_options(self, task: str) -> dict[str, Any]:
        """Return the keyword arguments that select the held-out rows of `task` and limit generation."""
        return {
            "generates": self.generates[task],
            "max_new_tokens": self.max_new_tokens,
            "max_validation_examples": self.max_validation_examples,
            "max_test_examples": self.max_test_examples,
            "seed": self.seed,
        }


@dataclass(frozen=True)
class MetricsConfig:
    tasks: dict[str, ScoredTask] = config_field("task")
    judge: Judge | None = config_field("evaluation.judge")  # with credentials removed from the URL

    @classmethod
    def from_config(cls, config: Config) -> Self:
        judge = config.evaluation.judge
        needs_judge = any(get_metric_spec(name).needs_judge for task in config.tasks for name in task.metrics)
        return cls(get_scored_tasks(config), judge.remove_secrets() if judge and needs_judge else None)

    def get_judge_with_secrets(self) -> Judge | None:
        return self.judge and self.judge.model_copy(update={"url": os.environ[JUDGE_URL_VARIABLE]})

    def find_metric_files(self) -> dict[str, list[Path]]:
        """Return the Python files of user-defined metrics, by role. Raise UserError if one is missing."""
        files_by_role: dict[str, list[Path]] = {}
        for task, scored_task in self.tasks.items():
            for file in (Path(name) for metric in scored_task.metrics if (name := get_metric_spec(metric).file)):
                if not file.is_file():
                    raise UserError(f"config: metric of task {task!r}: no file at {str(file)!r}. Correct the path")
                files_by_role.setdefault(f"metric of {task}", []).append(file)
        return files_by_role


def get_scored_tasks(config: Config) -> dict[str, ScoredTask]:
    """Return each task's scoring options. If no task is trained, all tasks count in the mean score."""
    return {
        task.name: ScoredTask(
            task.metrics[0],
            task.language,
            not (task.evaluation_only and config.train_task_names),
            task.weight,
            tuple(task.metrics[1:]),
        )
        for task in config.tasks
    }
