"""Reporting of regressions and excluded rows in the report, the summary and the model card."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from cpift.config.job_config import ModelCardConfig
from cpift.data.statistics import SplitCounts
from cpift.evaluation.validation import compute_validation_metrics
from cpift.report.final_model import build_regression_warning
from cpift.report.html_report import render_html_report
from cpift.report.model_card import write_model_card
from cpift.report.recommendation import recommend_model
from cpift.report.run_diff import update_prediction_history
from cpift.report.summary import render_summary
from cpift.training.consolidation_result import ConsolidationResult
from cpift.training.sampling import Stage
from recommendation_helpers import make_run_results, make_single_task_results
from scored import build_score_tables, make_output_rows
from tiny import load_model
from training_helpers import EXAMPLES, make_trainer

REGRESSION_PREFIX = "The final model is worse than the base model"


def make_results(directory, sizes, losses, match_counts=None):
    """Build results with the loss per token in `losses` (by model, optionally by task) and `match_counts` matches."""
    generator, outputs = np.random.default_rng(0), {model: [] for model in losses}
    for task, size in sizes.items():
        lengths = np.ceil(generator.lognormal(3, 1, size)).astype(int) + 9
        for model, loss in losses.items():
            mean = loss[task] if isinstance(loss, dict) else loss
            texts = ["right" if row < (match_counts or {}).get(model, 0) else "wrong" for row in range(size)]
            for row, tokens in zip(make_output_rows(task, "test", texts), lengths, strict=True):
                sums = {"loss_sum": tokens * mean * generator.uniform(0.9, 1.1), "right_tokens": 9 // min(9, mean)}
                outputs[model].append(row | sums | {"tokens": tokens, "right_tokens": int(sums["right_tokens"])})
    splits = {(task, "test"): (size, dict.fromkeys(losses, 0)) for task, size in sizes.items()}
    results = make_run_results(directory, splits, tasks=list(sizes))
    return replace(results, tables=results.tables | build_score_tables(directory, outputs))


@pytest.mark.parametrize("sizes", [[41], [13, 10, 9, 9], [6] * 6 + [5]], ids=str)
def test_model_worse_on_all_41_rows_is_the_headline(tmp_path, sizes):
    sizes = {f"t{index}": size for index, size in enumerate(sizes)}
    results = make_results(tmp_path, sizes, {"base": 3.6, "backbone": 7.8, "final": 7.8})
    headline = recommend_model(results).text
    assert headline.startswith(f"{REGRESSION_PREFIX}: its loss is 7.")
    assert "worse on 41 of 41 test rows. Likely cause: the backbone trained at too high a learning rate" in headline
    summary, page = render_summary(results), render_html_report(results)
    assert " ".join(summary.splitlines()[:4]) == f"{headline} "
    assert f"<h1>{REGRESSION_PREFIX}" in page
    for text in (summary, page):
        assert "to recommend a model" not in text
        assert "No model is clearly best" not in text
        assert "Choose another" not in text


@pytest.mark.parametrize(
    ("losses", "cause"),
    [
        ({"backbone": 1, "probe": 5, "fused": 5, "final": 5}, "the probes"),
        ({"backbone": 5, "probe": 1, "fused": 5, "final": 5}, "fusion"),
        ({"probe": 1, "fused": 1, "final": 5}, "consolidation"),
        ({"probe": 1, "fused": np.nan, "final": np.nan}, "fusion"),
    ],
)
def test_likely_cause_is_first_phase_after_which_loss_stays_high(tmp_path, losses, cause):
    assert f"Likely cause: {cause}" in recommend_model(make_results(tmp_path, {"t": 12}, {"base": 3} | losses)).text


def test_gain_on_one_task_does_not_hide_regression_on_another(tmp_path):
    results = make_results(tmp_path, {"a": 20, "b": 20}, {"base": {"a": 9, "b": 3}, "final": {"a": 1, "b": 5}})
    assert recommend_model(results).text.startswith(f"{REGRESSION_PREFIX} on b: its loss")


def test_lower_score_with_lower_loss_blames_generated_answers(tmp_path):
    headline = recommend_model(make_results(tmp_path, {"t": 40}, {"base": 3, "final": 2}, {"base": 30})).text
    assert "its score is 0.0 against 75.0, and worse on 30 of 40 test rows. Likely cause: the generated" in headline


@pytest.mark.parametrize(("row_count", "loss", "match_count"), [(41, 3, 0), (41, 5, 30), (5, 5, 0)])
def test_no_regression_for_equal_loss_higher_score_or_few_rows(tmp_path, row_count, loss, match_count):
    results = make_results(tmp_path, {"t": row_count}, {"base": 3, "final": loss}, {"final": match_count})
    assert REGRESSION_PREFIX not in render_summary(results)


@pytest.mark.parametrize(("learning_rate", "is_worse"), [(5, True), (0.01, False)])
def test_model_card_starts_with_regression_warning(imported_model, tmp_path, learning_rate, is_worse):
    model, data, final = load_model(imported_model(), for_training=True), {"a": EXAMPLES}, tmp_path / "final"
    validation_metrics = {"fused": compute_validation_metrics(model, data)}
    make_trainer(model, tmp_path, learning_rate).run([Stage(EXAMPLES)])
    model.save_checkpoint(final, {})
    headline = build_regression_warning(
        model, final, data, validation_metrics | {"final": compute_validation_metrics(model, data)}, {}, "base", 1
    )
    write_model_card(
        final,
        imported_model(),
        ModelCardConfig("m", {"a": None}),
        "Made.",
        {},
        {},
        ConsolidationResult([["a"]], [], 1, 1),
        headline,
    )
    first_paragraph = (final / "README.md").read_text().split("\n\n")[2]
    assert first_paragraph.startswith(f"> **{REGRESSION_PREFIX}: its loss" if is_worse else "Made.")
    assert ("24 of 24 validation rows. Likely cause: consolidation" in first_paragraph) == is_worse


def test_excluded_rows_are_counted_beside_each_score(imported_model, tmp_path):
    results = make_single_task_results(tmp_path, (10, {"final": 10}), (20, {"final": 20}))
    splits = {
        "train": SplitCounts(kept=80, too_long=120, truncated=3),
        "validation": SplitCounts(kept=15),
        "test": SplitCounts(kept=20, too_long=77, unanswered=2, leaked=1),
    }
    summary = results.summaries["t"] | {"splits": {split: vars(counts) for split, counts in splits.items()}}
    results = replace(results, summaries={"t": summary | {"sha256": {}}})
    outcome, card = ConsolidationResult([["t"]], [], 1, 1), ModelCardConfig("m", {"t": None})
    write_model_card(tmp_path, imported_model(), card, "", {}, results.summaries, outcome, scored_counts={"t": 10})
    terminal, page = render_summary(results), render_html_report(results)
    assert [line.split()[-5:] for line in terminal.split("\n\n")[1].splitlines()[1:3]] == [
        ["20", "of", "100", "0.0", "100.0"]
    ] * 2
    assert page.count(">20 of 100</td>") == 3
    assert "n = 20 of 100</small></figcaption>" in page
    assert ">10 of 15</td>" in page
    for text in (terminal, page, (tmp_path / "README.md").read_text().replace("\\", "")):
        assert "120 of 200 train rows excluded (120 too long); 3 train rows truncated" in text
        assert "5 of 15 validation rows excluded (5 over max_validation_examples)" in text
        assert "80 of 100 test rows excluded (77 too long, 2 with no answer, 1 seen in training)" in text


def test_divergence_retry_is_reported(tmp_path):
    results = make_single_task_results(tmp_path, (10, {"final": 10}), (10, {"final": 10}))
    results.tables["training/backbone"] = pd.DataFrame({"retry": 1, "learning_rate": [1e-4, 2.5e-4]})
    assert "backbone diverged at the automatic learning rate, and was trained again at 0.00025" in render_summary(
        results
    )


def test_corrupt_prediction_history_is_replaced(tmp_path):
    results = make_single_task_results(tmp_path, (10, {"final": 10}), (10, {"final": 10}))
    (tmp_path / "history.parquet").touch()
    assert set(update_prediction_history(results, tmp_path / "history.parquet", tmp_path / "new.parquet")["run"]) == {
        "now"
    }
