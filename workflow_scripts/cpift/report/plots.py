"""Plots the report's figures. Each public function returns an SVG image as a data URI."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from itertools import cycle
from math import ceil
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from cpift.evaluation.intervals import ConfidenceInterval

_MAX_WIDTH_INCHES = 10
_BLUE, _ORANGE = "#2563a8", "#c2570c"
_MAX_LABELED_CELLS = 300

matplotlib.rcParams.update(
    {
        "font.size": 9,
        "font.family": "sans-serif",
        "text.parse_math": False,  # a $ in a task name must not start mathtext
        "svg.fonttype": "none",  # emit text elements, as the browser's fonts cover more writing systems
        "svg.hashsalt": "cpift",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
)


def _encode_as_data_uri(figure: Figure) -> str:
    svg = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _plot_heat_map(
    table: pd.DataFrame, colorbar_label: str, cell_format: str | None, min_color_limit: float = 1
) -> tuple[Figure, Any]:
    """Plot `table` with colors from 0 to its maximum, or to `min_color_limit` if that is higher."""
    row_count, column_count = table.shape
    figure = Figure(figsize=(min(_MAX_WIDTH_INCHES - 1.5, 2 + 0.75 * column_count), 1 + 0.34 * row_count))
    axes = figure.subplots()
    values = table.to_numpy(float)
    color_limit = np.nanmax(values, initial=min_color_limit)
    image = axes.pcolormesh(np.ma.masked_invalid(values), cmap="Blues", vmin=0, vmax=color_limit)
    axes.invert_yaxis()
    rotate_labels = any(len(str(name)) > 3 for name in table.columns)
    style: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if rotate_labels else {}
    tick_step = 1 if rotate_labels else ceil(column_count / 32)
    axes.set_xticks(np.arange(0, column_count, tick_step) + 0.5, list(map(str, table.columns[::tick_step])), **style)
    axes.set_yticks(np.arange(row_count) + 0.5, list(map(str, table.index)))
    figure.colorbar(image, ax=axes, label=colorbar_label, aspect=max(8, 1.5 * row_count), pad=0.03)
    for (row, column), value in np.ndenumerate(values) if cell_format and values.size <= _MAX_LABELED_CELLS else ():
        if np.isfinite(value):
            color = "white" if value > 0.6 * color_limit else "black"
            axes.text(column + 0.5, row + 0.5, format(value, cell_format or ""), ha="center", va="center", color=color)
    return figure, axes


def plot_core_overlap(overlap: pd.DataFrame, stages: Sequence[Sequence[str]]) -> str:
    """Plot each task pair's Jaccard overlap relative to that of random cores, with a box around each stage."""
    tasks = [task for stage in stages for task in stage]
    table = pd.DataFrame(np.nan, tasks, tasks)
    for task_a, task_b, jaccard, expected_jaccard in overlap[["task_a", "task_b", "jaccard", "chance"]].itertuples(
        index=False
    ):
        table.loc[task_a, task_b] = table.loc[task_b, task_a] = jaccard / expected_jaccard if expected_jaccard else 0
    # With a color limit of at least 10, the overlap of random cores (a ratio of 1) is pale.
    figure, axes = _plot_heat_map(table, "Jaccard / expected", ".1f", min_color_limit=10)
    for stage in stages:
        corner = tasks.index(stage[0])
        axes.add_patch(
            Rectangle((corner, corner), len(stage), len(stage), fill=False, color=_ORANGE, lw=2, clip_on=False)
        )
    return _encode_as_data_uri(figure)


def plot_core_distribution(deltas: Mapping[str, pd.DataFrame], group_column: str) -> str:
    """Plot the percentage of each task's core in each `group_column` value ("layer" or "module")."""
    counts = pd.DataFrame(
        {task: table.groupby(group_column, dropna=False)["core_count"].sum() for task, table in deltas.items()}
    ).T
    percentages = 100 * counts.div(counts.sum(axis=1).clip(lower=1), axis=0)
    if group_column == "layer":  # omit the embedding, which would dominate; the plot by module shows it
        percentages = percentages.loc[:, percentages.columns.notna()].rename(columns=int)
    figure, axes = _plot_heat_map(percentages, "% of the core", ".0f" if group_column == "module" else None)
    axes.set_xlabel("layer" if group_column == "layer" else "")
    return _encode_as_data_uri(figure)


def plot_probe_distances(fusion: pd.DataFrame) -> str:
    """Plot the relative distance between the fused model's and each probe's hidden states, by layer."""
    distances = 100 * fusion.pivot_table("distance", "task", "layer").rename(columns=int)
    figure, axes = _plot_heat_map(distances, "relative distance (%)", None)
    axes.set_xlabel("layer")
    return _encode_as_data_uri(figure)


def _create_subplots(titles: Sequence[str], x_label: str, y_label: str) -> tuple[Figure, list[Any]]:
    """Create a figure with a grid of one subplot per title."""
    column_count = min(len(titles), 4 if len(titles) <= 12 else 5)
    row_count = ceil(len(titles) / column_count)
    figure = Figure(figsize=(min(_MAX_WIDTH_INCHES, 3.4 * column_count), 1.9 * row_count + 0.3))
    figure.subplots_adjust(left=0.05, right=0.99, hspace=0.55, wspace=0.35)
    panels = [figure.add_subplot(row_count, column_count, number) for number in range(1, len(titles) + 1)]
    for index, (axes, title) in enumerate(zip(panels, titles, strict=True)):
        axes.set_title(title if len(title) <= 28 else f"{title[:13]}…{title[-14:]}", fontsize=9)
        axes.set(
            xlabel=x_label if index >= len(titles) - column_count else "",
            ylabel="" if index % column_count else y_label,
        )
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(3))
    return figure, panels


def plot_loss_curves(logs: Mapping[str, pd.DataFrame]) -> str:
    """Plot each job's training loss, averaged down to at most 200 points, with a line at each stage boundary."""
    figure, panels = _create_subplots(list(logs), "step", "training loss")
    for axes, steps in zip(panels, logs.values(), strict=True):
        smoothed = steps.groupby(np.arange(len(steps)) // ceil(len(steps) / 200))[["step", "loss"]].mean()
        axes.plot(smoothed["step"], smoothed["loss"], color=_BLUE, lw=1, marker="." if len(smoothed) < 20 else "")
        for boundary in steps.groupby("stage")["step"].min().iloc[1:]:
            axes.axvline(boundary - 0.5, color="#ccc", lw=0.7)
    return _encode_as_data_uri(figure)


def plot_scale_searches(searches: Mapping[str, pd.DataFrame]) -> str:
    """Plot validation error against the merge scale ω for each search, marking the selected value."""
    figure, panels = _create_subplots(list(searches), "ω", "validation error")
    for axes, trials in zip(panels, searches.values(), strict=True):
        axes.plot(trials["omega"], trials["error"], color=_BLUE, marker=".")
        axes.plot(*trials.loc[trials["chosen"], ["omega", "error"]].iloc[0], "o", color=_ORANGE)
    return _encode_as_data_uri(figure)


def plot_score_against_drift(points: Mapping[str, tuple[ConfidenceInterval, ConfidenceInterval]]) -> str:
    """Plot each model's (drift, mean score), with both confidence intervals."""
    figure = Figure(figsize=(6.5, 3.2))
    axes = figure.subplots()
    for (model, (drift, score)), marker in zip(points.items(), cycle("osD^vP<>X"), strict=False):
        x_margins, y_margins = (np.abs(np.subtract([[low], [high]], value)) for value, low, high in (drift, score))
        axes.errorbar(drift.value, 100 * score.value, 100 * y_margins, x_margins, marker, elinewidth=0.7, label=model)
    axes.set(xlabel="drift from the base model (nats per token)", ylabel="mean test score")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return _encode_as_data_uri(figure)


def plot_rate_searches(searches: Mapping[str, pd.DataFrame]) -> str:
    """Plot each search's trial errors against their learning rates, with a line at the selected rate."""
    figure, panels = _create_subplots(list(searches), "learning rate", "trial error")
    for axes, trials in zip(panels, searches.values(), strict=True):
        axes.semilogx(trials["learning_rate"], trials["error"], color=_BLUE, marker=".")
        axes.axvline(trials["chosen_rate"].iloc[0], color=_ORANGE)
        axes.minorticks_off()
        axes.set_xticks(trials["learning_rate"], [f"{rate:.1e}" for rate in trials["learning_rate"]])
    return _encode_as_data_uri(figure)
