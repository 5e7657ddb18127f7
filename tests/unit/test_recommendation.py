"""The recommendation in the report and the terminal summary."""

import re

import numpy as np
import pytest

from cpift.evaluation import intervals
from cpift.report.html_report import render_html_report
from cpift.report.recommendation import recommend_model
from cpift.report.summary import render_summary
from cpift.training.consolidation_result import ConsolidationResult
from recommendation_helpers import make_run_results, make_single_task_results


def test_small_validation_set_recommends_no_model_but_reports_test_difference(tmp_path):
    results = make_single_task_results(tmp_path, (8, {"final": 7, "mixed": 6}), (100, {"final": 60, "mixed": 77}))
    assert recommend_model(results).best_model is None
    for text in (render_summary(results), render_html_report(results)):
        assert "too few validation examples to recommend a model" in text
        assert "the baseline mixed scored significantly higher than the final model" in text
        assert "On 100 test rows mixed scores 77.0 and final 60.0: +17.0 points" in text
        assert "t (8 validation)" in text
        assert "Best model" not in text
        assert "&lt;b&gt;" in text or text.endswith(f"Final model: {tmp_path / 'final'}\n")


@pytest.mark.parametrize(
    ("scores", "best", "expected_text"),
    [
        (
            {"final": 80, "mixed": 60, "fused": 80},
            "final",
            "significantly better than the baseline mixed and the base model.",
        ),
        ({"final": 60, "mixed": 80}, "mixed", "Use the baseline mixed."),
        ({"final": 60, "fused": 80}, "fused", "Use the fused model."),
        ({"final": 80, "mixed": 77}, None, "No model is clearly best, so use the final model or the baseline mixed."),
        ({"final": 77, "mixed": 80}, None, "the final model is not significantly better than the baseline mixed."),
        ({"final": 80, "mixed": 60, "backbone": 80}, None, "not significantly better than the backbone."),
        ({"final": 0, "mixed": 0}, None, "not significantly better than the base model and the baseline mixed."),
    ],
)
def test_model_is_selected_only_if_significantly_better_on_validation_data(tmp_path, scores, best, expected_text):
    for test in (scores, dict.fromkeys(scores, 50), {model: 100 - right for model, right in scores.items()}):
        results = make_single_task_results(tmp_path, (100, scores), (100, test))
        summary = render_summary(results)
        assert recommend_model(results).best_model == best
        opening = summary.split("\n\n")[0]
        assert expected_text in opening
        assert len(re.findall(r"\.(?:\s|$)", opening)) == 3
        assert "On 100 validation rows" in summary
        assert "trained once, with seed 7. The scores do not rank the methods" in summary
        assert (f"Best model:  {tmp_path / str(best)}" in summary) == (best not in (None, "final"))


def test_recommendation_mentions_contradicting_test_data(tmp_path):
    recommendation = recommend_model(
        make_single_task_results(tmp_path, (50, {"final": 45, "mixed": 30}), (100, {"final": 60, "mixed": 77}))
    )
    assert recommendation.best_model == "final"
    assert "However, on test data the baseline mixed scored significantly higher" in recommendation.text
    assert "Training tokens: final 2,400, mixed 1,200." in recommendation.comparisons


def test_recommendation_precedes_scores_and_caveats(tmp_path):
    results = make_single_task_results(
        tmp_path, (100, {"final": 80, "mixed": 60}), (100, {"final": 75, "mixed": 55}), leaked=3
    )
    summary, page = render_summary(results), render_html_report(results)
    assert summary.splitlines()[:4] == [
        "Use the final model.",
        "On validation data, it is significantly better than the baseline mixed and the base model.",
        "The mean test score is 75.0 for the final model, against 55.0 for the baseline mixed and 0.0 for the base "
        "model.",
        "",
    ]
    assert summary.index("Test scores") < summary.index("Removed 3 held-out rows")
    assert page.index("<h1>Use the final") < page.index('id="chart"') < page.index("<table") < page.index("Removed 3")


def test_config_keys_are_rendered_as_code_and_task_names_are_escaped(tmp_path):
    page = render_html_report(make_run_results(tmp_path, {("`<i>`", "test"): (10, {"final": 5})}, tasks=["`<i>`"]))
    assert "<code>holdout</code>" in page
    assert "<i>" not in page


def test_external_model_is_recommended_by_name(tmp_path):
    scores = (100, {"final": 50, "old": 80})
    summary = render_summary(
        make_single_task_results(tmp_path, scores, scores, baselines=[], external_models={"old": "org/old"})
    )
    assert summary.startswith("Use the external model old.")
    assert "Best model:  org/old" in summary


def test_tied_models_that_beat_final_are_not_labeled_best(tmp_path):
    scores = (100, {"final": 50, "mixed": 80, "ties": 79})
    summary = render_summary(make_single_task_results(tmp_path, scores, scores))
    assert f"Beats final: {tmp_path / 'mixed'}" in summary
    assert "is not significantly better than ties" in summary
    assert "Best model" not in summary


def test_backbone_used_as_final_model_is_not_an_alternative(tmp_path):
    scores = (50, {"backbone": 40, "final": 40})
    assert (
        recommend_model(
            make_single_task_results(
                tmp_path, scores, scores, outcome=ConsolidationResult([["t"]], [], 0.5, 1.0, 0.4, 2.0)
            )
        ).best_model
        == "final"
    )


def test_bonferroni_correction_limits_false_selections_among_equal_models(tmp_path, monkeypatch):
    monkeypatch.setattr(intervals, "BOOTSTRAP_SAMPLE_COUNT", 400)
    generator, selection_count = np.random.default_rng(0), 0
    for _ in range(40):
        models = {model: generator.random(60) < 0.6 for model in ("base", "final", *"abcdefgh")}
        selection_count += (
            recommend_model(make_run_results(tmp_path, {("t", "validation"): (60, models)})).best_model is not None
        )
    assert selection_count <= 2


@pytest.mark.parametrize(("validation", "test"), [(0, 0), (1, 1), (9, 0), (0, 9)])
def test_no_scores_are_reported_below_min_evaluation_rows(tmp_path, validation, test):
    results = make_single_task_results(
        tmp_path, (validation, {"final": validation}), (test, {"final": test}), leaked=19
    )
    for text in (render_summary(results), render_html_report(results)):
        assert "too few validation examples to recommend a model" in text
        assert f"t ({validation} validation, {test} test)" in text
        assert "Removed 19 held-out rows" in text
        assert "100.0" not in text
        assert ", statistically significant" not in text


def test_task_with_too_few_rows_is_excluded_from_selection(tmp_path):
    sizes = {"t": (100, {"final": 80, "mixed": 60}), "small": (2, {"final": 0, "mixed": 2})}
    splits = {(task, split): sizes[task] for task in sizes for split in ("validation", "test")}
    results = make_run_results(tmp_path, splits, tasks=["t", "small", "empty"])
    assert recommend_model(results).sentences[1] == (
        "On validation data of 1 of the 3 tasks, it is significantly better than the baseline mixed and the base model."
    )
    table = [line.split() for line in render_summary(results).split("\n\n")[1].splitlines()[2:5]]
    assert [row[-4:] for row in table] == [["2", *"---"], ["0", *"---"], ["100", "0.0", "80.0", "60.0"]]


def test_caveat_names_metric_that_scores_zero_for_every_model(tmp_path):
    results = make_single_task_results(tmp_path, (20, {"final": 0}), (20, {"final": 0}))
    assert "Every model scores 0 on t, so exact_match cannot rank them" in render_summary(results)


@pytest.mark.parametrize(
    ("joint", "expected_conclusion"),
    [
        ({"mixed": 60, "backbone": 80}, "neither show nor rule out"),
        ({"mixed": 60, "backbone": 65}, "the tasks interfere with each other"),
        ({"backbone": 78}, "neither show nor rule out"),
    ],
)
def test_interference_is_reported_only_if_probes_beat_every_joint_model(tmp_path, joint, expected_conclusion):
    scores = (100, joint | {"probe": 80, "final": 70})
    details = recommend_model(make_single_task_results(tmp_path, scores, scores, joint_models=list(joint))).comparisons
    (line,) = (line for line in details if line.startswith("This run's probes"))
    assert expected_conclusion in line
    assert all(f"against {model}: {80 - right:+.1f} points" in line for model, right in joint.items())
