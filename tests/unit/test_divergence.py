"""Divergence detection: a job whose loss rose writes no output, and a job that trains normally passes."""

import itertools
import math
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from cpift.config import parse_config
from cpift.data.dataset import Example
from cpift.errors import JobInterrupted, UserError
from cpift.models.factory import allocate_training_model
from cpift.steps.probe import ProbeConfig
from cpift.training.divergence import DivergenceCheck, DivergenceError
from cpift.training.fine_tuning import fine_tune
from cpift.training.sampling import Stage
from cpift.training.trainer import Trainer, ValidationPlan
from cpift.utils.files import write_json
from cpift.utils.job_context import JobContext
from cpift.utils.parquet import read_rows
from running import ENVIRONMENT, WARM_ENVIRONMENT, assert_same_weights, build_targets, get_mtimes, run_snakemake
from tiny import load_model, make_project, make_random_examples
from training_helpers import make_trainer

ROWS = [example._replace(task="a") for example in make_random_examples([9, 20, 5, 14] * 6)]


def make_constant_task(task, target, row_count=24):
    return [Example(np.array([5, 10 + row, target]), np.array([False, False, True]), task) for row in range(row_count)]


@pytest.fixture
def run_job(imported_model, tmp_path, monkeypatch):
    """Return a function that trains in this process. Its `auto_rate` is the value of `learning_rate: auto`."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(name, learning_rate, auto_rate=None, stages=None, validation=None, **config_keys):
        write_json(tmp_path / "rate.json", auto_rate)
        train = {"learning_rate": learning_rate, "batch_size": 4, "save_every_steps": 2}
        config_keys |= {"backbone": {"kind": "base"}, "precision": "fp32", "train": train}
        config = parse_config({"model": "m", "tasks": [{"name": "a", "train": "a.jsonl"}], **config_keys})
        job_config, job_context = (
            ProbeConfig.from_config(config, "a"),
            JobContext(tmp_path / name, output_directory=tmp_path, job_name=name),
        )
        model, steps = allocate_training_model(imported_model(), job_config, job_context), tmp_path / f"{name}.parquet"
        validation = validation or ValidationPlan({"a": ROWS[:1]})
        fine_tune(
            model,
            imported_model(),
            stages or [Stage(ROWS)],
            job_config,
            job_context,
            steps=steps,
            rates=[tmp_path / "rate.json"],
            validation=validation,
        )
        return model.weights, read_rows(steps)

    return run


@pytest.fixture
def argmax_rows(imported_model):
    """Rows whose only target is the base model's argmax. LoRA cannot raise the loss of a random target by much."""
    rows = [Example(row.input_ids, np.arange(len(row.input_ids)) == len(row.input_ids) - 1, "a") for row in ROWS]
    targets = load_model(imported_model()).model_with_loss.eval()(rows).argmax_ids.tolist()
    return [
        row._replace(input_ids=np.append(row.input_ids[:-1], target)) for row, target in zip(rows, targets, strict=True)
    ]


@pytest.mark.parametrize("lora", [False, {"rank": 2}])
@pytest.mark.parametrize("learning_rate", [5, 1e30])
@pytest.mark.parametrize("keep_best", [False, True])
def test_diverged_job_with_explicit_learning_rate_fails(run_job, argmax_rows, tmp_path, lora, learning_rate, keep_best):
    validation = ValidationPlan({"a": ROWS[:1]}, 3, keep_best)
    with pytest.raises(UserError, match=r"diverged.*Lower `learning_rate`"):
        run_job("job", learning_rate, stages=[Stage(argmax_rows)], validation=validation, lora=lora)
    assert not (tmp_path / "job.parquet").exists()


@pytest.mark.parametrize(("lora", "auto_rate"), [(False, 0.25), ({"rank": 2}, 0.1)])
def test_retry_matches_weights_of_job_at_lower_learning_rate(run_job, argmax_rows, lora, auto_rate):
    stages = [Stage(argmax_rows), Stage(argmax_rows)]
    weights, steps = run_job("auto", "auto", auto_rate=auto_rate, stages=stages, lora=lora)
    assert steps[0]["retry"] > 0
    assert [row["step"] for row in steps] == list(range(1, 13))
    expected, _ = run_job("fixed", max(row["learning_rate"] for row in steps), stages=stages, lora=lora)
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_nan_loss_is_retried_and_resume_keeps_lower_learning_rate(run_job, monkeypatch):
    backward, calls = Trainer.backward, itertools.count(1)

    def fail_twice(self, batch):
        if (call := next(calls)) == 6:
            raise JobInterrupted
        return backward(self, batch) * (math.nan if call == 3 else 1)

    monkeypatch.setattr(Trainer, "backward", fail_twice)
    with pytest.raises(JobInterrupted):
        run_job("auto", "auto", auto_rate=0.04)
    (weights, steps), (expected, _) = run_job("auto", "auto", auto_rate=0.04), run_job("fixed", 0.01)
    assert [(row["retry"], row["attempt"]) for row in steps] == [(1, 2)] * 2 + [(1, 3)] * 4
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_two_ranks_retry_together_and_skip_checkpoint_with_corrupt_shard(imported_model, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "divergence_on_ranks", imported_model(), tmp_path]
    subprocess.run(command, env=ENVIRONMENT | WARM_ENVIRONMENT, check=True, timeout=600)
    steps = read_rows(tmp_path / "retried.parquet")
    assert [(row["retry"], row["attempt"]) for row in steps] == [(1, 2)] * 4 + [(1, 3)] * 2
    assert_same_weights(tmp_path / "retried", tmp_path / "uninterrupted")


def test_job_fails_after_max_retries(run_job):
    """At the first learning rate the weights overflow, so the final loss is uniform, like the initial one."""
    with pytest.raises(UserError, match=r"3 higher learning rates also diverged.*`learning_rate`"):
        run_job("job", "auto", auto_rate=1000)


def test_resumed_job_compares_loss_with_stage_start(imported_model, tmp_path):
    def run(**options):
        make_trainer(
            load_model(imported_model(), for_training=True), tmp_path, 5, checks_divergence=True, **options
        ).run([Stage(ROWS)])

    calls = itertools.count(1)
    with pytest.raises(JobInterrupted):
        run(stop_requested=lambda: next(calls) == 6)
    with pytest.raises(DivergenceError, match=r"task 'a' rose from [56]\."):
        run()


def test_nan_before_first_update_is_not_divergence(imported_model, tmp_path):
    model = load_model(imported_model(), for_training=True)
    model.weights["model.norm.weight"].fill_(math.nan)
    with pytest.raises(UserError, match="before any update") as raised:
        make_trainer(model, tmp_path).run([Stage(ROWS)])
    assert not isinstance(raised.value, DivergenceError)


def test_overfitting_is_not_divergence(run_job):
    validation = ValidationPlan({"a": make_constant_task("a", 8)})
    _, steps = run_job("job", 0.05, stages=[Stage(make_constant_task("a", 7, 2) * 40)], validation=validation)
    assert steps[-1]["loss"] < 0.1


def test_forgetting_an_earlier_stage_is_not_divergence(imported_model, tmp_path):
    first, second = make_constant_task("a", 7), make_constant_task("b", 8)
    options = {"validation": ValidationPlan({"a": first}), "checks_divergence": True}
    model_trainer = make_trainer(load_model(imported_model(), for_training=True), tmp_path, 0.05, **options)
    losses = [row["loss"] for row in model_trainer.run([Stage(first * 2), Stage(second * 4)]).checks]
    assert losses[2] > losses[1] + 2


@pytest.mark.parametrize(
    ("increases", "weights", "diverges"),
    [
        ({"a": [0.15] * 32}, {}, False),
        ({"a": [0.3] * 32}, {}, True),
        ({"a": [0] * 28 + [20] * 4}, {}, False),
        ({"a": [0] * 16 + [1] * 16}, {}, True),
        ({"a": [0, 9]}, {}, False),
        ({"a": [0.4] * 2}, {}, False),
        ({"a": [9]}, {}, True),
        ({"a": [0] * 31 + [math.nan]}, {}, True),
        ({"a": [0.5] * 8, "b": [-3] * 8}, {}, False),
        ({"a": [0.5] * 8, "b": [0.5] * 8, "c": [-6] * 8}, {}, True),
        ({"a": [2] * 8, "b": [-3] * 8, "c": [-3] * 8}, {}, True),
        ({"a": [2] * 8, "b": [-3] * 8}, {"a": 0.01}, False),
    ],
)
def test_check_allows_outliers_and_trade_offs_but_detects_loss_increase_per_task(increases, weights, diverges):
    rows = [row for task, values in increases.items() for row in make_constant_task(task, 7, len(values))]
    check = DivergenceCheck.from_examples(rows, weights, seed=0)
    end_losses = [6 + increases[row.task][row.input_ids[1] - 10] for row in check.examples]
    if diverges:
        with pytest.raises(DivergenceError):
            check.check_losses([6] * len(rows), end_losses)
    else:
        check.check_losses([6] * len(rows), end_losses)


@pytest.mark.workflow
def test_diverged_probe_preserves_previous_outputs(tmp_path):
    config = make_project(tmp_path, backbone={"kind": "base"}, fusion={"omega": 1})
    output_directory = build_targets(config, "probes/copy")
    before = get_mtimes(output_directory / "probes/copy")
    config["tasks"][0]["probe"] = {"learning_rate": 5}
    output = run_snakemake(tmp_path, config, output_directory / "final", succeeds=False)
    assert "[probe-copy] error: training diverged at a peak learning rate of 5" in output
    assert "`learning_rate`" in output
    assert get_mtimes(output_directory / "probes/copy") == before
    assert not (output_directory / "final").exists()
