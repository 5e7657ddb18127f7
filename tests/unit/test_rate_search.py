"""The learning rate search: which searches a phase depends on, and how trials select a rate."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpift.config import parse_config
from cpift.config.rate_search import (
    MIXTURE_SEARCH,
    TRIAL_FRACTION,
    TRIAL_RATE_FACTORS,
    estimate_learning_rate,
    list_searches,
)
from cpift.errors import UserError
from cpift.steps import select_rate
from cpift.training.rate_selection import SHORT_TRIAL_CORRECTION, interpolate_best_rate
from cpift.training.rate_trial import run_trial
from cpift.training.sampling import Stage
from cpift.utils.files import read_json
from cpift.utils.job_context import JobContext
from cpift.utils.parquet import read_rows, write_table
from tiny import load_model
from training_helpers import EXAMPLES, make_trainer

RATES = [3e-4 * factor for factor in TRIAL_RATE_FACTORS]
TASKS = [{"name": name, "train": name} for name in "ab"]


def make_config(**keys):
    return parse_config({"model": "m", "tasks": TASKS, **keys})


def run_selection(directory, rates, errors, is_sweep):
    trials = [directory / f"{index}.parquet" for index in range(len(rates))]
    for path, rate, error in zip(trials, rates, errors, strict=True):
        write_table(path, [{"learning_rate": rate, "error": error, "tokens": 10}])
    job_config = select_rate.SelectRateConfig(search="a", is_sweep=is_sweep)
    select_rate.run(
        job_config, JobContext(directory), trials=trials, table=directory / "table", rate=directory / "rate"
    )
    assert {row["chosen_rate"] for row in read_rows(directory / "table")} == {read_json(directory / "rate")}
    return read_json(directory / "rate")


def test_estimate_suits_the_model_size_and_lora():
    estimates = [estimate_learning_rate(7 * 10**9, uses_lora) for uses_lora in (True, False)]
    assert estimates == pytest.approx([2e-4, 2e-5], rel=0.1)
    assert (
        make_config(lora=True, train={"learning_rate": 1e-4}).get_hyperparameters("backbone").peak_learning_rate == 1e-4
    )


def test_trials_add_at_most_a_fifth_of_the_rows():
    assert len(TRIAL_RATE_FACTORS) * TRIAL_FRACTION <= 0.2


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 3 * [[MIXTURE_SEARCH]]),
        ({"train": {"learning_rate": 1e-4}}, [[], [], []]),
        (
            {"train": {"learning_rate": [1e-4, 2e-4]}, "probe": {"learning_rate": 1e-5}},
            [[], [MIXTURE_SEARCH], [MIXTURE_SEARCH]],
        ),
        ({"backbone": {"kind": "base"}}, [["a"], ["a", "b"], [MIXTURE_SEARCH]]),
        ({"tasks": [task | {"checkpoint": "c"} for task in TASKS]}, [["a"], [], [MIXTURE_SEARCH]]),
    ],
)
def test_searches_of_probe_consolidation_and_baseline(keys, expected):
    config = make_config(**keys)
    phases = ("probe", "a"), ("consolidation",), ("baseline",)
    assert [list_searches(config, *phase) for phase in phases] == expected


@given(st.floats(math.log(RATES[1]), math.log(RATES[-2])), st.floats(0.01, 0.1), st.floats(0.1, 5))
def test_interpolation_finds_the_minimum_of_a_parabola(best_log_rate, curvature, min_error):
    errors = min_error * np.exp(curvature * (np.log(RATES) - best_log_rate) ** 2)
    expected = math.exp(best_log_rate) * SHORT_TRIAL_CORRECTION
    assert interpolate_best_rate(RATES, errors) == pytest.approx(expected, rel=0.15)


@given(st.lists(st.floats(0, 10) | st.just(math.inf), min_size=len(RATES), max_size=len(RATES)))
def test_selected_rate_is_near_the_best_trial_or_below_all_diverged_ones(errors):
    rate = interpolate_best_rate(RATES, errors)
    if math.isinf(min(errors)):
        assert 0 < rate < RATES[0]
    else:
        assert 0.5 < rate / SHORT_TRIAL_CORRECTION / RATES[np.argmin(errors)] < 2


def test_sweep_selects_a_listed_rate_and_fails_if_all_diverge(tmp_path):
    assert run_selection(tmp_path, [5e-4, 1e-4, 9e-4], [0.2, 0.3, math.inf], is_sweep=True) == 5e-4
    with pytest.raises(UserError, match="diverged at every rate"):
        run_selection(tmp_path, [1.0, 2.0], 2 * [math.inf], is_sweep=True)


def test_skipped_trials_select_the_estimate(tmp_path):
    assert run_selection(tmp_path, RATES, len(RATES) * [None], is_sweep=False) == pytest.approx(3e-4)


def test_trial_error_is_the_late_loss_or_infinite_after_divergence(imported_model, tmp_path):
    def create_trainer(rate):
        return make_trainer(load_model(imported_model(), for_training=True), tmp_path / str(rate), rate)

    trainer = create_trainer(0.01)
    error, token_count = run_trial(trainer, Stage(EXAMPLES))
    assert error == pytest.approx(np.mean([row["loss"] for row in trainer.state.steps[3:]]))
    assert token_count == sum(len(example.input_ids) for example in EXAMPLES)
    assert run_trial(create_trainer(math.inf), Stage(EXAMPLES))[0] == math.inf
