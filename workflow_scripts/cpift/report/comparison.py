"""Renders the terminal summary of the `compare` target, which scores models without training."""

from collections.abc import Sequence

from cpift.evaluation.intervals import ConfidenceInterval
from cpift.evaluation.scoring import ScoreTables
from cpift.report.significance import format_difference
from cpift.utils.formatting import format_points, format_scored_count, format_text_table


def render_comparison(tables: ScoreTables, models: Sequence[str], metrics: dict[str, str]) -> str:
    """Return a table of test scores, followed by the mean difference of each pair of `models`."""
    scores, means, differences = ([row for row in table.to_pylist() if row["split"] == "test"] for table in tables[:3])
    primary_scores = {(row["task"], row["model"]): row for row in scores if row["metric"] == metrics[row["task"]]}
    rows = [["Test scores, 0-100", "n", *models]]
    for task in (task for task in metrics if (task, models[0]) in primary_scores):
        cells = (format_points(primary_scores[task, model]["value"]) for model in models)
        row_count = format_scored_count(
            primary_scores[task, models[0]]["n"], primary_scores[task, models[0]]["left_out"]
        )
        rows.append([f"{task} ({metrics[task].rpartition(':')[2]})", row_count, *cells])
    rows += [["mean", "", *(format_points(mean["value"]) for mean in means)]] if means else []
    lines = []
    for row in differences:
        if row["task"] is None and models.index(row["model"]) > models.index(row["versus"]):
            difference = ConfidenceInterval(row["value"], row["ci_low"], row["ci_high"])
            lines.append(f"{row['model']} against {row['versus']}: {format_difference(difference)}.")
    return "\n".join([format_text_table(rows), "", *lines, ""])
