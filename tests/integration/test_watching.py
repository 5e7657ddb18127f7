"""Monitoring a run: the terminal progress display, TensorBoard and experiment trackers."""

import os
import pty
import re
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from mlflow import MlflowClient
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from faults_helpers import kill_after_a_save
from running import ENVIRONMENT, WARM_ENVIRONMENT, build_snakemake_command, read_result_table, run_snakemake
from tiny import make_project

pytestmark = pytest.mark.workflow


def start_cpift_run(directory, config, *arguments, **options):
    cli_arguments = [
        argument
        for argument in build_snakemake_command(directory, config, *arguments)[3:]
        if not argument.startswith("--snakefile")
    ]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    return subprocess.Popen(
        [sys.executable, "-m", "cpift.cli", "run", *cli_arguments],
        env=ENVIRONMENT | WARM_ENVIRONMENT | {"TERM": "xterm"},
        text=True,
        **streams,
    )


def test_piped_run_prints_phases_recommendation_and_failure_cause(tmp_path):
    config = make_project(tmp_path, baselines=["mixed"])
    config["train"]["max_length"] = 21
    output = start_cpift_run(tmp_path, config).communicate()[0]
    assert len(output.splitlines()) < 40
    for expected in ("of its rows", "probes: done", "evaluation: done"):
        assert expected in output
    assert output.rstrip().splitlines()[-1].startswith("Final model:")
    assert "localrule backbone" in "".join(log.read_text() for log in tmp_path.glob(".snakemake/log/*"))
    assert "Nothing to be done" in start_cpift_run(tmp_path, config).communicate()[0]
    assert "Job stats" in start_cpift_run(tmp_path, config | {"seed": 1}, "-n").communicate()[0]
    assert "MissingRuleException" in start_cpift_run(tmp_path, config, "nothing").communicate()[0]
    assert len(start_cpift_run(tmp_path, config, "check").communicate()[0].splitlines()) < 30

    (tmp_path / "copy.jsonl").write_text("{ broken")
    output = start_cpift_run(tmp_path, config).communicate()[0]
    assert "copy.jsonl" in output.rstrip().splitlines()[-2]
    assert "RuleException" not in output


def test_terminal_shows_progress_and_remaining_time_of_running_job(tmp_path):
    config, (reader, terminal) = make_project(tmp_path, tasks=["copy"], backbone={"epochs": 60}), pty.openpty()
    process, terminal_output = (
        start_cpift_run(tmp_path, config, tmp_path / "results/backbone", stdout=terminal, stderr=terminal),
        b"",
    )
    os.close(terminal)
    with suppress(OSError):  # reading a pty raises EIO once the process has exited
        while chunk := os.read(reader, 1 << 16):
            terminal_output += chunk
    assert process.wait() == 0
    assert re.search(rb"backbone  \d+:\d\d:\d\d left  step \d+/", terminal_output)
    assert b"localrule" not in terminal_output


def test_tensorboard_and_mlflow_match_step_table_without_duplicates_after_resume(tmp_path, monkeypatch):
    mlflow_environment = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in (mlflow_environment | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, value)
        monkeypatch.setitem(ENVIRONMENT, name, value)
    config, output_directory = (
        make_project(tmp_path, tracking="mlflow", backbone={"epochs": 40, "save_every_steps": 100}),
        tmp_path / "results",
    )
    kill_after_a_save(config, "backbone", "backbone", 100)
    run_snakemake(tmp_path, config, output_directory / "backbone")
    steps, validation_rows = (
        read_result_table(output_directory, "training/backbone"),
        read_result_table(output_directory, "validation/backbone").query("task == 'copy'"),
    )
    assert set(steps["attempt"]) == {1, 2}
    expected = {
        "loss": list(zip(steps["step"], steps["loss"], strict=True)),
        "training_loss/copy": [
            (row.step, dict(row.task_losses)["copy"]) for row in steps.itertuples() if "copy" in dict(row.task_losses)
        ],
        "validation_loss/copy": list(zip(validation_rows["step"], validation_rows["loss"], strict=True)),
    }
    events, client = (
        EventAccumulator(str(output_directory / "tensorboard/backbone"), {"tensors": 0}).Reload(),
        MlflowClient(),
    )
    (run,) = client.search_runs([client.get_experiment_by_name("cpift").experiment_id])
    for name, expected_values in expected.items():
        assert len(expected_values) >= 5
        tensorboard_values = [(event.step, float(make_ndarray(event.tensor_proto))) for event in events.Tensors(name)]
        mlflow_values = sorted(
            (metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, name)
        )
        assert tensorboard_values == [(step, pytest.approx(loss)) for step, loss in expected_values]
        assert mlflow_values == expected_values


def test_unreachable_tracker_does_not_stop_training(tmp_path):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        tracker_environment = {
            "MLFLOW_TRACKING_URI": f"http://me:hunter2@127.0.0.1:{non_listening_socket.getsockname()[1]}"
        }
        tracker_environment |= {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_DISABLE_TELEMETRY": "true"}
        config = make_project(tmp_path, tasks=["copy"], tracking=["mlflow"])
        output = run_snakemake(
            tmp_path, config, tmp_path / "results/backbone", env=ENVIRONMENT | WARM_ENVIRONMENT | tracker_environment
        )
    assert "mlflow logging failed" in output
    assert "hunter2" not in output
