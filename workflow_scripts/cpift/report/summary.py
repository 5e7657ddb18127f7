"""Renders summary.txt, which the terminal shows at the end of a run."""

from collections.abc import Sequence
from textwrap import shorten

from cpift.evaluation.intervals import ConfidenceInterval
from cpift.report.general_answers import group_general_answers
from cpift.report.recommendation import recommend_model
from cpift.report.results import RunResults
from cpift.report.run_diff import RunDiff
from cpift.utils.formatting import format_points, format_text_table

_ANSWER_WIDTH = 100


def render_summary(results: RunResults, run_diff: RunDiff | None = None) -> str:
    """Return the recommendation, the test scores, the comparisons, the caveats and the paths, in that order."""
    recommendation = recommend_model(results)
    paths = {"Report": str(results.output_directory / "report.html")} | recommendation.model_paths
    sections = [
        "\n".join(recommendation.sentences),
        _render_score_table(results),
        run_diff.summary_line if run_diff else "",
        _render_general_answers(results) if results.weighs_drift else "",
        _render_list("Comparisons", recommendation.comparisons),
        _render_list("Caveats", recommendation.caveats),
        "\n".join(f"{label + ':':12} {path}" for label, path in paths.items()),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _render_score_table(results: RunResults) -> str:
    models = results.model_names
    rows = [["Test scores, 0-100", "n", *models]]
    for task, metric in results.primary_metrics.items():
        notes = [metric.rpartition(":")[2]]
        notes += [] if task in results.train_task_names else ["not trained"]
        notes += [] if results.has_enough_rows(task, "test") else ["too few examples"]
        cells = (_format_score(results.get_score(model, task)) for model in models)
        rows.append([f"{task} ({', '.join(notes)})", results.format_row_count("test", task), *cells])
        for secondary_metric in results.get_secondary_metrics(task):
            cells = (_format_score(results.get_score(model, task, metric=secondary_metric)) for model in models)
            rows.append([f"  {secondary_metric.rpartition(':')[2]}", "", *cells])
    rows.append(
        ["mean", results.format_row_count("test"), *(_format_score(results.get_mean_score(model)) for model in models)]
    )
    if results.drift:
        drift_cells = (f"{results.drift[model].value:.2f}" if model in results.drift else "-" for model in models)
        rows.append(["drift from base (KL, nats)", "", *drift_cells])
    return format_text_table(rows)


def _render_general_answers(results: RunResults) -> str:
    """Return each model's answer to the first general prompt, on one line each."""
    for prompt, answers in group_general_answers(results).items():
        width = max(map(len, answers)) + 1
        lines = (f"  {model + ':':{width}} {_format_one_line(answer)}" for model, answer in answers.items())
        return "\n".join([f"Outside the tasks: {prompt}", *lines])
    return ""


def _format_one_line(text: str) -> str:
    """Shorten `text` to one line without control characters, which a terminal would interpret."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return shorten(printable, _ANSWER_WIDTH, placeholder="…")


def _render_list(title: str, items: Sequence[str]) -> str:
    return "\n".join([f"{title}:", *(f"- {item}" for item in items)]) if items else ""


def _format_score(score: ConfidenceInterval | None) -> str:
    return format_points(score.value) if score else "-"
