"""The contents of MLflow's file store and W&B's offline log after a job."""

import json
import struct
import threading
import time
from contextlib import suppress

import pytest
from mlflow import MlflowClient

from cpift.errors import JobInterrupted, UserError
from cpift.training import metrics_logging
from cpift.training.trackers import forget_tracker_runs
from cpift.utils.job_context import JobContext

STEPS = [
    {"step": step, "loss": 1 / step, "learning_rate": 0.1, "grad_norm": 1.0, "task_losses": {}} for step in range(1, 41)
]
EXPECTED_LOSSES = [(row["step"], row["loss"]) for row in STEPS]
VALIDATION_ROW = {"step": 20, "task": "copy", "loss": 2.0, "token_accuracy": 0.5}


@pytest.fixture
def job_context(tmp_path, monkeypatch):
    environment = {
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }
    environment |= {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return JobContext(tmp_path, output_directory=tmp_path / "results", job_name="backbone")


def run_job(job_context, tracker, step_count=40, error=None):
    with (
        suppress(type(error) if error else ()),
        metrics_logging.open_metrics_logger(job_context, [tracker]) as log_metrics,
    ):
        for step in range(1, step_count + 1):
            log_metrics(STEPS[:step], [VALIDATION_ROW] * (step > 20))
            if step == 20:  # validation is logged after its step, in a separate call
                log_metrics(STEPS[:step], [VALIDATION_ROW])
        if error:
            raise error


def read_mlflow_runs():
    """Return the status and the losses of each run, the latest first."""
    client = MlflowClient()
    runs = [run.info for run in client.search_runs([client.get_experiment_by_name("cpift").experiment_id])]
    histories = [client.get_metric_history(run.run_id, "loss") for run in runs]
    return [
        (run.status, sorted((metric.step, metric.value) for metric in history))
        for run, history in zip(runs, histories, strict=True)
    ]


def read_wandb_records(path):
    """Parse an offline log: after a 7-byte header, LevelDB's log format with a protobuf message per record."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, payload, block_size = path.read_bytes(), 7, b"", 32768
    while offset < len(content):
        if (padding := -offset % block_size) in range(1, 7):
            offset += padding
        _, length, chunk_type = struct.unpack_from("<IHB", content, offset)
        payload, offset = payload + content[offset + 7 : offset + 7 + length], offset + 7 + length
        if chunk_type in (1, 4):  # a whole record, or the last chunk of one
            yield Record.FromString(payload)
            payload = b""


@pytest.mark.parametrize(("error", "status"), [(UserError(), "FAILED"), (JobInterrupted(), "KILLED")])
def test_mlflow_records_status_of_each_attempt(job_context, error, status):
    run_job(job_context, "mlflow", 10, error)
    assert read_mlflow_runs() == [(status, EXPECTED_LOSSES[:10])]
    run_job(job_context, "mlflow")
    assert read_mlflow_runs() == [("FINISHED", EXPECTED_LOSSES)]


def test_restart_from_step_zero_creates_new_run(job_context):
    run_job(job_context, "mlflow", 10, UserError())
    forget_tracker_runs(job_context)
    run_job(job_context, "mlflow")
    assert read_mlflow_runs() == [("FINISHED", EXPECTED_LOSSES), ("FAILED", EXPECTED_LOSSES[:10])]


def test_slow_tracker_receives_all_steps_in_few_requests(job_context, monkeypatch):
    log_batch, batch_sizes = MlflowClient.log_batch, []

    def log_batch_slowly(client, run_id, metrics):
        time.sleep(1)
        batch_sizes.append(len(metrics))
        log_batch(client, run_id, metrics)

    monkeypatch.setattr(MlflowClient, "log_batch", log_batch_slowly)
    run_job(job_context, "mlflow")
    assert read_mlflow_runs() == [("FINISHED", EXPECTED_LOSSES)]
    assert len(batch_sizes) <= 3


@pytest.mark.parametrize("stalls", [False, True])
def test_job_waits_for_tracker_until_it_stalls(job_context, monkeypatch, caplog, stalls):
    logged_events, released = [], threading.Event()

    class SlowRun:
        def log_events(self, events):
            released.wait(None if stalls else 0.02)
            logged_events.extend(events)

        def finish(self, status):
            pass

    monkeypatch.setitem(metrics_logging.TRACKERS, "slow", lambda job_context: SlowRun())
    monkeypatch.setattr(metrics_logging, "_MAX_BATCH_SIZE", 1)
    monkeypatch.setattr(metrics_logging, "_STALL_TIMEOUT_SECONDS", 1)
    run_job(job_context, "slow")
    assert (len(logged_events), "timed out" in caplog.text) == (0 if stalls else 122, stalls)
    released.set()


def test_run_gets_final_status_after_logging_error(job_context, monkeypatch, caplog):
    monkeypatch.setattr(MlflowClient, "log_batch", lambda *_: 1 / 0)
    run_job(job_context, "mlflow")
    assert read_mlflow_runs() == [("FINISHED", [])]
    assert caplog.text.count("mlflow logging failed") == 1


def test_wandb_offline_log_has_steps_and_exit_code_of_each_attempt(job_context, tmp_path, request):
    import wandb

    request.addfinalizer(wandb.teardown)
    run_job(job_context, "wandb", 10, UserError())
    run_job(job_context, "wandb")
    wandb.teardown()
    paths = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in paths}) == 1  # the run id
    for path, (step_count, exit_code) in zip(paths, [(10, 1), (40, 0)], strict=True):
        records = list(read_wandb_records(path))
        rows = {
            record.history.step.num: {
                item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item
            }
            for record in records
            if record.HasField("history")
        }
        assert [(step, row["loss"]) for step, row in rows.items()] == EXPECTED_LOSSES[:step_count]
        assert [record.exit.exit_code for record in records if record.HasField("exit")] == [exit_code]
    assert rows[20]["validation_loss/copy"] == 2.0
