"""Describes how the final model is worse than the base model, with the likely cause."""

from collections.abc import Mapping
from typing import NamedTuple

from cpift.evaluation.base_comparison import MeasureComparison, PairedRows, find_regression
from cpift.utils.formatting import format_list, format_points

_MAX_TASK_NAMES = 4
_OVERFITTING = "trained at too high a learning rate or overfitted"
_OVERFITTING_ADVICE = "Lower `{0}.learning_rate` or `{0}.epochs`, or add training rows"
# (likely cause of a regression, advice), by the key that `_find_cause` returns.
_CAUSES = {
    "mixed": (f"the backbone {_OVERFITTING}", _OVERFITTING_ADVICE.format("backbone")),
    "staged": ("the staged backbone forgot tasks", "Lower `backbone.learning_rate`, or use `backbone.kind: mixed`"),
    "extended": (
        "the model in `extends` was already worse, and this run did not repair it",
        "Check the report of that run, and retrain its model first",
    ),
    "probe": (
        f"the probes {_OVERFITTING}",
        _OVERFITTING_ADVICE.format("probe") + "; if a task has a `checkpoint`, check that",
    ),
    "fused": ("fusion, as the fused model is already worse", "Check `fusion` and the probes' `learning_rate`"),
    "final": ("consolidation", "Lower `consolidation.learning_rate`, and leave `consolidation.keep_best` on"),
    "answers": (
        "the generated answers, as the loss is no higher",
        "Compare them with the references in the report, and check `metric` and `evaluation.max_new_tokens`",
    ),
}


class Regression(NamedTuple):
    tasks: list[str]  # tasks on which the final model is worse than the base model
    sentences: list[str]  # the evidence, the likely cause and the advice


def describe_regression(
    rows: Mapping[str, PairedRows], split: str, losses: Mapping[str, Mapping[str, float]], backbone_kind: str
) -> Regression | None:
    """Describe how the final model is worse than the base model on `rows`, or return None if it is not.

    The mean over all tasks is tested first, then each task. `losses` has the loss per token by model and task, for
    `base`, `final` and any of `backbone`, `probe` and `fused`.
    """
    tasks, scope = list(rows), ""
    if not (difference := find_regression(rows)):
        by_task = {
            task: regression for task in rows if len(rows) > 1 and (regression := find_regression({task: rows[task]}))
        }
        if not by_task:
            return None
        tasks, difference = list(by_task), next(iter(by_task.values()))
        scope = f" on {format_list(tasks, _MAX_TASK_NAMES)}"
    subject = f"on {tasks[0]}, its" if scope and len(tasks) > 1 else "its"
    cause, advice = _CAUSES[_find_cause(losses, tasks, backbone_kind)]
    evidence = f"{subject} {_describe_difference(difference, split)}"
    headline = f"The final model is worse than the base model{scope}: {evidence}."
    return Regression(tasks, [headline, f"Likely cause: {cause}.", f"{advice}."])


def _describe_difference(difference: MeasureComparison, split: str) -> str:
    values = difference.value, difference.base_value
    value, base_value = (f"{number:.2f}" if difference.name == "loss" else format_points(number) for number in values)
    return (
        f"{difference.name} is {value} against {base_value}, and worse on {difference.worse_count:,} of "
        f"{difference.row_count:,} {split} rows"
    )


def _find_cause(losses: Mapping[str, Mapping[str, float]], tasks: list[str], backbone_kind: str) -> str:
    """Return the `_CAUSES` key of the first phase after which the loss on `tasks` stays above the base model's."""
    cause = "answers"
    for model in ("final", "fused", "probe", "backbone"):
        if scored_tasks := [task for task in tasks if task in losses.get(model, {})]:
            if sum(losses[model][task] - losses["base"][task] for task in scored_tasks) <= 0:
                break
            cause = backbone_kind if model == "backbone" else model
    return cause
