"""Recommends a model. Only validation data selects it; test data can confirm or contradict the selection."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

from cpift.config.retention import DRIFT_PENALTY
from cpift.evaluation.base_comparison import PairedRows
from cpift.evaluation.intervals import ConfidenceInterval
from cpift.evaluation.statistics import MIN_EVALUATION_ROWS
from cpift.report.caveats import describe_caveats
from cpift.report.regression import Regression, describe_regression
from cpift.report.results import RunResults
from cpift.report.significance import format_difference, format_significance
from cpift.utils.formatting import format_count, format_list, format_points

_MAX_MODEL_NAMES = 4  # a sentence of the recommendation counts further models instead of naming them
_TAIL_PROBABILITY = 0.025
_PAIRED_COLUMNS = ["tokens", "right_tokens", "loss_sum", "score"]


class Recommendation(NamedTuple):
    best_model: str | None  # None if no model is significantly best on validation data
    sentences: list[str]  # at most three; the first is the headline
    comparisons: list[str]
    caveats: list[str]
    model_paths: dict[str, str]  # by display label
    is_worse_than_base: bool

    @property
    def text(self) -> str:
        return " ".join(self.sentences)


def recommend_model(results: RunResults) -> Recommendation:
    """Recommend a model. If the final model is worse than the base model, report that and its likely cause instead."""
    validation_ranking, test_ranking = _rank_models(results, "validation"), _rank_models(results, "test")
    best_model, sentences = _select_model(results, validation_ranking)
    model = best_model or "final"
    comparisons = list(_describe_validation_scores(results, model, validation_ranking))
    if test_ranking:
        better_models = _find_significantly_better(results, model, test_ranking, "test")
        alternative = (
            "final" if model != "final" else _find_best_model_without_cpift(results, validation_ranking or test_ranking)
        )
        if better_models:
            opening = "However, on" if best_model else "On"
            names = _format_model_names(results, better_models)
            sentences.append(
                f"{opening} test data {names} scored significantly higher than {_format_model_name(results, model)}"
                f"{_format_drift_clause(results, better_models[0], model)}."
            )
        else:
            sentences.append(_summarize_test_scores(results, model, alternative))
        comparisons += _describe_test_scores(results, model, alternative, better_models)
    if results.get_mean_score("adapter"):
        difference = results.get_paired_difference("adapter", "final")
        comparisons.append(f"The adapter, against the final model: {format_difference(difference)}.")
    if regression := _find_regression(results):
        sentences = regression.sentences
    return Recommendation(
        best_model=best_model,
        sentences=sentences,
        comparisons=comparisons,
        caveats=list(describe_caveats(results, regression.tasks if regression else ())),
        model_paths=_get_model_paths(results, model, validation_ranking),
        is_worse_than_base=regression is not None,
    )


def _select_model(results: RunResults, ranking: Sequence[str]) -> tuple[str | None, list[str]]:
    """Return the significantly best model of the validation `ranking`, or None, and two sentences that say so."""
    if not ranking:
        return None, [
            "There are too few validation examples to recommend a model.",
            f"Give a trained task at least {MIN_EVALUATION_ROWS}, with a larger `holdout` or a `validation` file.",
        ]
    included_count, trained_count = len(results.get_tasks_in_mean("validation")), len(results.train_task_names)
    opening = "On validation data"
    if included_count < trained_count:
        opening += f" of {included_count} of the {trained_count} tasks"
    if any(_get_drift_handicap(results, "final", model) for model in ranking):
        opening += ", counting drift from the base model"
    if better_models := _find_significantly_better(results, "final", ranking, "validation"):
        name = _format_model_name(results, better_models[0])
        return better_models[0], [f"Use {name}.", f"{opening}, it is significantly better than the final model."]
    # The fused model is the final model before consolidation, so it is an alternative only if significantly better.
    alternatives = [model for model in ranking if model not in ("final", "fused")]
    if tied_models := _find_tied_models(results, "final", alternatives):
        return None, [
            f"No model is clearly best, so use the final model or {_format_model_name(results, tied_models[0])}.",
            f"{opening}, the final model is not significantly better than {_format_model_names(results, tied_models)}.",
        ]
    names = _format_model_names(results, alternatives)
    return "final", ["Use the final model.", f"{opening}, it is significantly better than {names}."]


def _format_model_name(results: RunResults, model: str) -> str:
    """Return a noun phrase for `model`, such as "the baseline mixed"."""
    if model in results.external_models:
        return f"the external model {model}"
    if model in results.baselines:
        return f"the baseline {model}"
    return "the backbone" if model == "backbone" else f"the {model} model"


def _format_model_names(results: RunResults, models: Sequence[str]) -> str:
    return format_list([_format_model_name(results, model) for model in models], _MAX_MODEL_NAMES)


def _summarize_test_scores(results: RunResults, model: str, alternative: str) -> str:
    """Return one sentence with the mean test scores of `model`, `alternative` and the base model."""
    means = results.get_mean_scores("test")
    models = dict.fromkeys((model, alternative, "base"))
    scores = [f"{format_points(means[name])} for {_format_model_name(results, name)}" for name in models]
    drift_clause = _format_drift_clause(results, model, alternative)
    return f"The mean test score is {scores[0]}, against {format_list(scores[1:])}{drift_clause}."


def _can_compare_drift(results: RunResults, model: str, other: str) -> bool:
    """Return whether `model` and `other` are both trained models with a measured drift."""
    return "base" not in (model, other) and {model, other} <= results.drift.keys()


def _format_drift_clause(results: RunResults, model: str, other: str) -> str:
    """Return a clause with the drift of two trained models, or "" if one has none."""
    if not _can_compare_drift(results, model, other):
        return ""
    return f" (drift: {model} {results.drift[model].value:.2f}, {other} {results.drift[other].value:.2f})"


def _get_drift_handicap(results: RunResults, model: str, versus: str) -> float:
    """Return the score that `model` must gain over `versus` to make up for its greater drift.

    The base model has no drift by definition, so it is compared on its scores alone.
    """
    if not results.weighs_drift or not _can_compare_drift(results, model, versus):
        return 0
    return DRIFT_PENALTY * (results.drift[model].value - results.drift[versus].value)


def _get_net_gain(results: RunResults, model: str, versus: str, split: str) -> ConfidenceInterval:
    """Return the mean score of `model` minus that of `versus`. On validation data, subtract the drift handicap."""
    handicap = _get_drift_handicap(results, model, versus) if split == "validation" else 0
    return ConfidenceInterval(*(value - handicap for value in results.get_paired_difference(model, versus, split)))


def _rank_models(results: RunResults, split: str) -> list[str]:
    """Return the usable models by descending mean score on `split`, net of drift for validation. Loss breaks ties."""
    means = results.get_mean_scores(split)

    def get_sort_key(model: str) -> tuple[float, float]:
        losses = (results.get_score(model, task, split, "loss") for task in results.get_tasks_in_mean(split))
        handicap = _get_drift_handicap(results, model, "final") if split == "validation" else 0
        return -round(means[model] - handicap, 9), sum(loss.value for loss in losses if loss)

    # `probe` is one model per task. The adapter, and a backbone that became the final model, duplicate `final`.
    excluded = {"probe", "adapter", *["backbone"] * results.outcome.is_backbone}
    return sorted((model for model in means if model not in excluded), key=get_sort_key)


def _find_significantly_better(results: RunResults, model: str, candidates: Sequence[str], split: str) -> list[str]:
    """Return the `candidates` that are significantly better than `model` on `split`, with a Bonferroni correction."""
    others = [other for other in candidates if other != model]
    quantile = NormalDist().inv_cdf
    correction = quantile(_TAIL_PROBABILITY / len(others)) / quantile(_TAIL_PROBABILITY)
    differences = {other: _get_net_gain(results, other, model, split) for other in others}
    return [other for other, gain in differences.items() if gain.value > correction * (gain.value - gain.low)]


def _find_tied_models(results: RunResults, model: str, candidates: Sequence[str]) -> list[str]:
    """Return the `candidates` that `model` is not significantly better than on validation data."""
    return [
        other for other in candidates if other != model and _get_net_gain(results, model, other, "validation").low <= 0
    ]


def _find_best_model_without_cpift(results: RunResults, ranking: Sequence[str]) -> str:
    """Return the best model without CPI-FT: a baseline or external model, or else the backbone, or else the base."""
    groups = [*results.baselines, *results.external_models], ["backbone"], ["base"]
    return next(model for group in groups for model in ranking if model in group)


def _find_regression(results: RunResults) -> Regression | None:
    """Compare the final model with the base model on the trained tasks' test rows, then on their validation rows."""
    predictions = results.tables["predictions"]
    for split in ("test", "validation"):
        table = predictions[(predictions["split"] == split) & predictions["task"].isin(results.train_task_names)]
        pairs, losses = {}, defaultdict[str, dict[str, float]](dict)
        for task, rows in table.groupby("task", sort=False):
            for model, model_rows in rows.groupby("model"):
                losses[str(model)][str(task)] = model_rows["loss_sum"].sum(skipna=False) / model_rows["tokens"].sum()
            final, base = (rows.loc[rows["model"] == name, _PAIRED_COLUMNS] for name in ("final", "base"))
            group_ids = rows.loc[rows["model"] == "base", "chat"].to_numpy()
            records: Any = final.to_dict("records"), base.to_dict("records")
            pairs[str(task)] = PairedRows(records[0], records[1], group_ids, results.tasks[str(task)].weight)
        if pairs and (regression := describe_regression(pairs, split, losses, results.backbone_kind)):
            return regression
    return None


def _get_model_paths(results: RunResults, model: str, ranking: Sequence[str]) -> dict[str, str]:
    """Return the paths of `model`, the final model and its adapter, by display label."""
    paths = {"Final model": results.get_model_path("final")}
    if "adapter" in results.model_directories:
        paths["Adapter"] = results.get_model_path("adapter")
    if model == "final":
        return paths
    label = "Beats final" if _find_tied_models(results, model, ranking) else "Best model"
    return {label: results.get_model_path(model)} | paths


def _describe_validation_scores(results: RunResults, model: str, ranking: Sequence[str]) -> Iterator[str]:
    if not ranking:
        return
    means = results.get_mean_scores("validation")
    scores = ", ".join(f"{other} {format_points(means[other])}" for other in ranking)
    yield f"On {format_count(results.count_rows_in_mean('validation'), 'validation row')}: {scores}."
    tied_models = _find_tied_models(results, model, ranking)
    worse_models = [other for other in ranking if other not in (model, *tied_models)]
    clauses = [f"is significantly better than {format_list(worse_models)}"] if worse_models else []
    clauses += [f"is not significantly better than {format_list(tied_models)}"] if tied_models else []
    counts_drift = any(_get_drift_handicap(results, model, other) for other in ranking)
    exchange_rate = f", with a drift of 0.1 counted as {format_points(0.1 * DRIFT_PENALTY)} points" * counts_drift
    yield f"On those rows{exchange_rate}, {model} {', and '.join(clauses)}."


def _describe_test_scores(
    results: RunResults, model: str, alternative: str, better_models: Sequence[str]
) -> Iterator[str]:
    """Compare `model` with `alternative` and `better_models` on test data: in the mean, by task and in cost."""
    means, row_count = results.get_mean_scores("test"), format_count(results.count_rows_in_mean("test"), "test row")
    for other in dict.fromkeys((alternative, *better_models)):
        higher, lower = (other, model) if means[other] > means[model] else (model, other)
        location = f" {other} is in {results.get_model_path(other)}." if other in better_models else ""
        scores = f"{higher} scores {format_points(means[higher])} and {lower} {format_points(means[lower])}"
        yield f"On {row_count} {scores}: {format_difference(results.get_paired_difference(higher, lower))}.{location}"
    tasks = [task for task in results.tasks if results.has_enough_rows(task, "test")]
    for versus in [other for other in dict.fromkeys((alternative, "base")) if other != model]:
        differences = {task: results.get_paired_difference(model, versus, task=task) for task in tasks}
        worse_tasks = [
            f"{task} ({100 * difference.value:+.1f}, {format_significance(difference)})"
            for task, difference in sorted(differences.items(), key=lambda entry: entry[1].value)
            if difference.value < 0
        ]
        if worse_tasks:
            yield f"Tasks where {model} scored below {versus} on test data: {', '.join(worse_tasks)}."
    yield from _describe_task_interference(results)
    if results.external_models.keys().isdisjoint((model, alternative)):
        token_counts = (f"{name} {results.count_training_tokens(name):,}" for name in (model, alternative))
        yield f"Training tokens: {', '.join(token_counts)}."


def _describe_task_interference(results: RunResults) -> Iterator[str]:
    """Compare the probes with the jointly trained models.

    Probes inherit any advantage of their origin model, so only beating every joint model indicates interference.
    """
    if not (results.joint_models and results.get_mean_score("probe")):
        return
    differences = {model: results.get_paired_difference("probe", model) for model in results.joint_models}
    clauses = "; ".join(f"against {model}: {format_difference(gain)}" for model, gain in differences.items())
    conclusion = (
        "This suggests that the tasks interfere with each other in joint training."
        if all(gain.low > 0 for gain in differences.values())
        else "These rows neither show nor rule out interference between the tasks."
    )
    yield f"This run's probes, one model per task, {clauses}. {conclusion}"
