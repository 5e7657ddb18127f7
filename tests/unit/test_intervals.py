"""Coverage and significance of the bootstrap confidence intervals."""

import numpy as np
import pytest
from scipy.stats import binomtest, bootstrap

from cpift.config.metrics import ScoredTask
from cpift.evaluation import intervals
from cpift.evaluation.intervals import WeightedScores, compute_confidence_interval, draw_bootstrap_samples
from cpift.evaluation.scoring import compute_token_loss
from scored import build_score_tables, make_output_rows


def bootstrap_scores(*models, seed=0):
    return draw_bootstrap_samples(
        [WeightedScores(np.array(scores, float), np.ones(len(scores))) for scores in models],
        np.arange(len(models[0])),
        seed,
    )


@pytest.mark.parametrize(("correct_count", "rows"), [(1, 1), (0, 1), (7, 8), (10, 10), (0, 20), (45, 50), (900, 1500)])
def test_binary_scores_get_clopper_pearson_interval(correct_count, rows):
    exact = binomtest(correct_count, rows).proportion_ci()
    actual = compute_confidence_interval(bootstrap_scores(np.arange(rows) < correct_count))
    assert actual == pytest.approx((correct_count / rows, exact.low, exact.high), abs=0.04 * (exact.high - exact.low))


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (1, 0), (4, 0), (7, 0), (8, 2), (12, 2), (2, 12), (20, 14)])
def test_difference_is_significant_when_sign_test_is(wins, losses):
    a, b = bootstrap_scores([1] * wins + [0] * losses + [1] * 30, [0] * wins + [1] * losses + [1] * 30)
    assert compute_confidence_interval([a.subtract_paired(b)]).is_significant == (
        wins > 0 and binomtest(wins, wins + losses).pvalue < 0.05
    )


def test_interval_matches_plain_bootstrap_on_many_rows():
    tasks = np.random.default_rng(0).random((3, 400))
    plain = bootstrap(tasks, lambda *t, axis: np.mean(t, (0, axis)), n_resamples=2000, method="percentile", rng=0)
    low, high = plain.confidence_interval
    actual = compute_confidence_interval([bootstrap_scores(task, seed=seed)[0] for seed, task in enumerate(tasks)])
    assert actual == pytest.approx((tasks.mean(), low, high), abs=0.07 * (high - low))


def sample_binary_scores(generator, rows, level):
    return WeightedScores(1.0 * (generator.random(rows) < level), np.ones(rows))


def sample_graded_scores(generator, rows, level):
    """Sample nearly constant scores with rare zeros, which a small sample often lacks."""
    return WeightedScores(
        (generator.random(rows) < 0.95) * (level + generator.uniform(-0.01, 0.01, rows)), np.ones(rows)
    )


def sample_token_accuracies(generator, rows, level):
    tokens = np.ceil(generator.lognormal(3, 1, rows))
    return WeightedScores(tokens * generator.beta(5 * level, 5 * (1 - level), rows), tokens)


@pytest.mark.parametrize("sizes", [[1], [10], [100], [10, 200], [10] * 8], ids=str)
@pytest.mark.parametrize(
    ("sample", "levels", "true_means"),
    [
        (sample_binary_scores, (0.5, 0.4), (0.5, 0.4)),
        (sample_binary_scores, (0.98, 0.03), (0.98, 0.03)),
        (sample_graded_scores, (0.9, 0.88), (0.855, 0.836)),
        (sample_token_accuracies, (0.8, 0.7), (0.8, 0.7)),
    ],
)
def test_intervals_have_95_percent_coverage(sample, levels, true_means, sizes, monkeypatch):
    monkeypatch.setattr(intervals, "BOOTSTRAP_SAMPLE_COUNT", 500)
    generator, trials, covered = np.random.default_rng(0), 300, np.zeros(3)
    for trial in range(trials):
        tasks = [
            draw_bootstrap_samples([sample(generator, rows, level) for level in levels], np.arange(rows), trial, task)
            for task, rows in enumerate(sizes)
        ]
        actual = map(compute_confidence_interval, zip(*[(a, b, a.subtract_paired(b)) for a, b in tasks], strict=True))
        covered += [
            interval.low <= true_mean <= interval.high
            for interval, true_mean in zip(actual, (*true_means, true_means[0] - true_means[1]), strict=True)
        ]
    assert covered.min() / trials >= 0.925  # two standard errors of the simulation below 0.95


@pytest.mark.parametrize("rows", [1, 10, 100])
def test_skewed_loss_interval_has_95_percent_coverage(rows, monkeypatch):
    monkeypatch.setattr(intervals, "BOOTSTRAP_SAMPLE_COUNT", 500)
    generator, covered = np.random.default_rng(0), 0
    for trial in range(300):
        tokens, losses = np.ceil(generator.lognormal(3, 1, rows)), generator.lognormal(0, 1, rows)
        scores = compute_token_loss(
            [{"tokens": n, "loss_sum": n * loss} for n, loss in zip(tokens, losses, strict=True)]
        )
        actual = compute_confidence_interval(draw_bootstrap_samples([scores], np.arange(rows), trial))
        covered += actual.low <= np.exp(0.5) <= actual.high
    assert covered / 300 >= 0.95


def test_nan_loss_is_reported_as_infinite(tmp_path):
    rows = make_output_rows("t", "test", ["wrong"] * 12)
    scores = build_score_tables(tmp_path, {"broken": [row | {"loss_sum": np.nan} for row in rows], "sound": rows})[
        "scores"
    ]
    assert scores.query("metric == 'loss'")[["value", "failures"]].to_numpy().tolist() == [[np.inf, 0], [1, 0]]


def test_duplicate_rows_do_not_narrow_interval(tmp_path):
    outputs = {model: make_output_rows("t", "test", [text]) * 30 for model, text in (("a", "right"), ("b", "wrong"))}
    tables = build_score_tables(tmp_path, outputs)
    assert tables["means"].iloc[0]["ci_low"] < 0.05
    assert (tables["comparisons"]["ci_low"] < 0).all()


def test_mean_includes_only_trained_tasks_with_ten_rows(tmp_path):
    rows = make_output_rows("ten", "test", ["right"] * 10) + make_output_rows("forty", "test", ["right", "wrong"] * 20)
    rows += make_output_rows("nine", "test", ["wrong"] * 9) + make_output_rows("outside", "test", ["wrong"] * 50)
    tasks = {name: ScoredTask("auto", trained=name != "outside") for name in ("ten", "forty", "nine", "outside", "no")}
    tables = build_score_tables(tmp_path, {"a": rows, "probe": rows[:10]}, tasks=tasks)
    assert tables["means"][["model", "value"]].to_numpy().tolist() == [["a", 0.75]]


def test_auto_metric_ranks_models_on_free_text(tmp_path):
    rows = make_output_rows("t", "test", [None] * 30)
    outputs = {"a": [row | {"right_tokens": 3} for row in rows], "b": [row | {"right_tokens": 1} for row in rows]}
    tables = build_score_tables(tmp_path, outputs, "auto", short_answers=False)
    assert tables["means"]["value"].tolist() == [0.75, 0.25]
    assert tables["comparisons"].iloc[0]["ci_low"] > 0


def draw_lengths(generator, row_count, sigma):
    return np.ceil(generator.lognormal(3, sigma, row_count))


def make_loss(tokens, losses):
    return compute_token_loss(
        [{"tokens": count, "loss_sum": count * loss} for count, loss in zip(tokens, losses, strict=True)]
    )


def draw_accuracy_pair(generator, tokens, gap):
    accuracies = 0.6 * generator.beta(8, 8, len(tokens))
    return [
        WeightedScores(1.0 * generator.binomial(tokens.astype(int), p), tokens) for p in (accuracies + gap, accuracies)
    ]


def draw_loss_pair(generator, tokens, gap):
    """Sample two models' log-normal losses, with means of 1 + `gap` and 1."""
    losses = generator.lognormal(-(0.7**2) / 2, 0.7, len(tokens))
    factors = generator.lognormal(np.log1p(gap) - 0.3**2 / 2, 0.3, len(tokens))
    return [make_loss(tokens, losses * factors), make_loss(tokens, losses)]


@pytest.mark.parametrize("sizes", [[5], [20], [41], [200], [10] * 4], ids=str)
@pytest.mark.parametrize("sigma", [0, 1.5])
@pytest.mark.parametrize(("draw_pair", "gap"), [(draw_accuracy_pair, 0.28), (draw_loss_pair, 1)])
def test_paired_interval_covers_consistent_difference(draw_pair, gap, sigma, sizes, monkeypatch):
    monkeypatch.setattr(intervals, "BOOTSTRAP_SAMPLE_COUNT", 400)
    generator, covered_count = np.random.default_rng(0), 0
    for trial in range(200):
        pairs = [draw_pair(generator, draw_lengths(generator, size, sigma), gap) for size in sizes]
        tasks = [draw_bootstrap_samples(pair, np.arange(sizes[task]), trial, task) for task, pair in enumerate(pairs)]
        interval = compute_confidence_interval([first.subtract_paired(second) for first, second in tasks])
        covered_count += interval.low <= gap <= interval.high
    assert covered_count / 200 >= 0.95


@pytest.mark.parametrize("sizes", [[41], [10, 10, 10, 11], [3, 8, 30]], ids=str)
@pytest.mark.parametrize("sigma", [0, 1, 2])
@pytest.mark.parametrize("gap", [0.01, 0.28])
@pytest.mark.parametrize("make_scores", [make_loss, lambda tokens, rates: WeightedScores(tokens * rates, tokens)])
def test_model_worse_on_all_41_rows_is_significantly_worse(make_scores, gap, sigma, sizes):
    generator, tasks = np.random.default_rng(0), []
    for task, size in enumerate(sizes):
        tokens, rates = draw_lengths(generator, size, sigma), generator.uniform(0, 0.4, size)
        scores = [make_scores(tokens, rates), make_scores(tokens, rates + generator.uniform(0, 2 * gap, size))]
        tasks.append(draw_bootstrap_samples(scores, np.arange(size), task))
    assert compute_confidence_interval([lower.subtract_paired(higher) for lower, higher in tasks]).high < 0
    assert compute_confidence_interval([higher.subtract_paired(lower) for lower, higher in tasks]).low > 0


@pytest.mark.parametrize(("wins", "losses"), [(1, 0), (10, 0), (8, 2), (3, 9), (1100, 1000)])
def test_sign_test_is_exact_and_ignores_ties(wins, losses):
    expected = binomtest(wins, wins + losses, alternative="greater").pvalue
    assert intervals.compute_sign_test_p(np.array([0.1] * wins + [-2] * losses + [0] * 5)) == pytest.approx(expected)
