"""The registry of metrics. To add one, write a function in cpift/evaluation/metrics and list it here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cpift.errors import UserError

AUTO, TOOL_CALL = "auto", "tool_call"
_MIN_TOOL_CALL_FRACTION = 0.1  # of a task's answers, for `auto` to make tool_call the primary metric


@dataclass(frozen=True)
class MetricSpec:
    """How to compute a metric. By default, `implementation` maps (prediction, reference) to a score in [0, 1]."""

    implementation: str  # "module:attribute", imported only by the jobs that score
    needs_generation: bool = True  # whether the metric reads generated text
    takes_rows: bool = False  # whether the function takes all of a task's rows and returns WeightedScores
    needs_judge: bool = False  # whether `implementation` is a client class for `evaluation.judge`
    takes_language: bool = False  # whether the function also takes the task's `language`
    file: str | None = None  # the Python file of a user-defined metric


METRICS: dict[str, MetricSpec] = {
    "exact_match": MetricSpec("cpift.evaluation.metrics.text:exact_match"),
    "final_number": MetricSpec("cpift.evaluation.metrics.numeric:final_number"),
    "choice": MetricSpec("cpift.evaluation.metrics.multiple_choice:choice"),
    "macro_f1": MetricSpec("cpift.evaluation.metrics.structured:macro_f1", takes_rows=True),
    "json_valid": MetricSpec("cpift.evaluation.metrics.structured:json_valid"),
    "json_f1": MetricSpec("cpift.evaluation.metrics.structured:json_f1"),
    "f1": MetricSpec("cpift.evaluation.metrics.text:f1"),
    "rouge_l": MetricSpec("cpift.evaluation.metrics.text:rouge_l"),
    "codebleu": MetricSpec("cpift.evaluation.metrics.text:codebleu", takes_language=True),
    TOOL_CALL: MetricSpec("cpift.evaluation.metrics.tool_calls:tool_call", takes_rows=True),
    "judge": MetricSpec("cpift.evaluation.judge:JudgeClient", needs_judge=True),
    "token_accuracy": MetricSpec("cpift.evaluation.scoring:token_accuracy", needs_generation=False, takes_rows=True),
}


def resolve_metric(name: str, short_answers: bool) -> str:
    """Return `name`, with `auto` resolved to exact_match for short answers and token_accuracy otherwise.

    No model matches long free text exactly, but a better model predicts more of its tokens.
    """
    if name != AUTO:
        return name
    return "exact_match" if short_answers else "token_accuracy"


def resolve_metrics(names: Sequence[str], summary: Mapping[str, Any]) -> list[str]:
    """Return the metrics `names` of a task, with `auto` resolved from its data `summary`. The first is primary.

    For a task with tool calls, `auto` is both tool_call and the metric for text answers. Raise UserError if `names`
    contains tool_call and the chat template's calls cannot be parsed.
    """
    can_parse_calls = summary.get("parses_tool_calls", True)
    if TOOL_CALL in names and not can_parse_calls:
        raise UserError(
            "metric: tool_call cannot parse the tool calls of the model's chat template. Set `chat_template: chatml`, "
            "or add a `response_template` to the model's tokenizer_config.json"
        )
    automatic = [resolve_metric(AUTO, summary["short_answers"])]
    if can_parse_calls and (fraction := summary.get("tool_call_fraction")):
        automatic.insert(0 if fraction >= _MIN_TOOL_CALL_FRACTION else 1, TOOL_CALL)
    return list(dict.fromkeys(metric for name in names for metric in (automatic if name == AUTO else [name])))


def get_metric_spec(name: str) -> MetricSpec:
    """Return the spec of the metric `name`, treating `auto` as exact_match. Raise ValueError if it is unknown."""
    file, _, function = name.rpartition(":")
    if file.endswith(".py") and function:
        return MetricSpec(name, file=file)
    try:
        return METRICS[resolve_metric(name, short_answers=True)]
    except KeyError:
        names = ", ".join([AUTO, *METRICS])
        raise ValueError(f"unknown metric {name!r}; use one of {names}, or FILE.py:FUNCTION") from None


@dataclass(frozen=True)
class ScoredTask:
    """The options of a task that scoring and the report use."""

    metric: str  # the primary metric; may be `auto`
    language: str = "python"
    trained: bool = True  # only trained tasks count in the mean
    weight: float = 1.0
    other_metrics: tuple[str, ...] = ()

    @property
    def metrics(self) -> tuple[str, ...]:
        return self.metric, *self.other_metrics
