"""Renders report.html, a self-contained page that makes no network requests."""

import base64
import hashlib
import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from cpift.config.rate_search import MIXTURE_SEARCH
from cpift.report import plots
from cpift.report.benchmark_table import iterate_benchmark_scores
from cpift.report.call_errors import count_call_outcomes
from cpift.report.data_summary import describe_data_warnings
from cpift.report.general_answers import group_general_answers
from cpift.report.recommendation import recommend_model
from cpift.report.results import RunResults
from cpift.report.run_diff import RunDiff
from cpift.report.turn_numbers import number_turns
from cpift.report.wrong_answers import collect_wrong_answers, format_source_location
from cpift.utils.formatting import format_points, truncate_middle

_SAMPLES_PER_TASK, _LABEL_ERRORS_PER_TASK = 3, 30


def render_html_report(results: RunResults, run_diff: RunDiff | None = None) -> str:
    def select_tables(prefix: str) -> dict[str, pd.DataFrame]:
        """Return the non-empty tables whose name starts with `prefix`, keyed by the rest of the name."""
        return {
            name.removeprefix(prefix): table
            for name, table in results.tables.items()
            if name.startswith(prefix) and len(table)
        }

    recommendation, tables, deltas = recommend_model(results), results.tables, select_tables("deltas/")
    searches = ({"fusion": tables["omega"]} if select_tables("omega") else {}) | select_tables("validation/scale-")
    validation_logs = {name: table for name, table in select_tables("validation/").items() if "stage" in table}
    fusion = tables["fusion"]
    has_distances = "distance" in fusion and fusion["distance"].notna().any()
    has_layers = any(table["layer"].notna().any() for table in deltas.values())
    drift_points = {
        model: (drift, score) for model, drift in results.drift.items() if (score := results.get_mean_score(model))
    }
    rate_searches = {
        "(all tasks)" if name == MIXTURE_SEARCH else name: trials
        for name, trials in select_tables("learning_rates/").items()
    }
    measured_searches = {name: trials for name, trials in rate_searches.items() if trials["tokens"].any()}
    environment = Environment(loader=PackageLoader("cpift.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "percent": format_points,
        "source_location": format_source_location,
        "shorten": truncate_middle,
        "code": _render_code_spans,
    }
    script = files("cpift.report").joinpath("browse.js").read_text(encoding="utf-8")
    label_errors = tables.get("disputes", pd.DataFrame({"task": []})).groupby("task")
    return environment.get_template("page.html").render(
        results=results,
        recommendation=recommendation,
        run_diff=run_diff,
        benchmarks=list(iterate_benchmark_scores(tables.get("benchmarks"))),
        benchmark_members=list(iterate_benchmark_scores(tables.get("benchmarks"), in_groups=True)),
        drift_plot=plots.plot_score_against_drift(drift_points) if drift_points else None,
        general_answers=group_general_answers(results),
        rate_searches={name: trials.to_dict("records") for name, trials in rate_searches.items()},
        rate_plot=plots.plot_rate_searches(measured_searches) if measured_searches else None,
        answers=collect_wrong_answers(results, run_diff),
        label_errors={task: list(rows[:_LABEL_ERRORS_PER_TASK].itertuples()) for task, rows in label_errors},
        call_outcomes=count_call_outcomes(tables["predictions"]),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        warnings=[
            line for task, summary in results.summaries.items() for line in describe_data_warnings(task, summary)
        ],
        overlap=plots.plot_core_overlap(tables["overlap"], results.outcome.stages) if len(tables["overlap"]) else None,
        closest_pairs=tables["overlap"].nlargest(5, "jaccard").to_dict("records"),
        cores={task: _summarize_core(table) for task, table in deltas.items()},
        core_maps=[plots.plot_core_distribution(deltas, by) for by in ("module", "layer")[: 1 + has_layers]],
        distances=plots.plot_probe_distances(fusion) if has_distances else None,
        forgetting={
            name: _compute_forgetting(table)
            for name, table in validation_logs.items()
            if table["stage"].max() > 1 or name == "consolidation"
        },
        curves=plots.plot_loss_curves(select_tables("training/")) if select_tables("training/") else None,
        searches=plots.plot_scale_searches(searches) if searches else None,
        sweep=tables["sweep"].sort_values("error").to_dict("records") if "sweep" in tables else None,
        rule_times=_sum_seconds_by_rule(results.job_seconds),
        samples=_select_sample_outputs(tables["predictions"], {"base", "final", recommendation.best_model or "final"}),
    )


def _render_code_spans(text: str) -> Markup:
    """Escape `text` for HTML, and turn each span in backticks into a code element."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", escape(text)))


def _summarize_core(deltas: pd.DataFrame) -> dict[str, float]:
    """Return the core's size, and its fractions of the model's parameters and of the update's squared norm."""
    squared_norm = (deltas["l2"] ** 2).sum()
    return {
        "size": deltas["core_count"].sum(),
        "parameter_fraction": deltas["core_count"].sum() / deltas["numel"].sum(),
        "update_fraction": (deltas["core_l2"] ** 2).sum() / squared_norm if squared_norm else 0.0,
    }


def _compute_forgetting(validation_log: pd.DataFrame) -> dict[str, Any]:
    """Return each task's validation loss after each stage, which stages were kept, and each task's forgetting.

    Forgetting is the last loss minus the lowest loss, over the stages that were not rolled back.
    """
    stage_ends = validation_log.sort_values("step", kind="stable").groupby(["stage", "task"]).last().reset_index()
    losses = stage_ends.pivot(index="task", columns="stage", values="loss")
    is_kept = stage_ends.groupby("stage")["kept"].all()
    kept_losses = losses.loc[:, is_kept]
    forgetting = kept_losses.iloc[:, -1] - kept_losses.min(axis=1)
    return {"kept": is_kept.to_dict(), "losses": losses.to_dict("index"), "forgetting": forgetting.to_dict()}


def _sum_seconds_by_rule(job_seconds: Mapping[str, float]) -> list[tuple[str, int, float]]:
    """Return (rule, job count, total seconds) for each rule, by descending total."""
    rules = pd.Series(job_seconds, dtype=float).groupby(lambda job: job.rpartition("/")[2].partition("-")[0])
    return list(rules.agg(["count", "sum"]).sort_values("sum", ascending=False).itertuples())


def _select_sample_outputs(predictions: pd.DataFrame, models: set[str]) -> dict[str, list[dict[str, Any]]]:
    """Return each task's first test examples, regardless of score, with the predictions of `models`."""
    test_rows = number_turns(predictions[(predictions["split"] == "test") & predictions["model"].isin(models)])
    samples = {}
    for task, task_rows in test_rows.dropna(subset="prediction").groupby("task"):
        first_examples = task_rows["example"].unique()[:_SAMPLES_PER_TASK]
        samples[str(task)] = [
            {
                **rows.iloc[0][["prompt", "reference"]],
                "answers": dict(zip(rows["model"], rows["prediction"], strict=True)),
            }
            for _, rows in task_rows[task_rows["example"].isin(first_examples)].groupby("example")
        ]
    return samples
