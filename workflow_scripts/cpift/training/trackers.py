"""Adapters for W&B and MLflow, configured through their clients' settings. A resumed job continues the same run."""

import os
import re
import time
import uuid
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

lazy import wandb
lazy from mlflow import MlflowClient
lazy from mlflow.entities import Metric

from cpift.utils.job_context import JobContext

_PROJECT = "cpift"

Status = Literal["FINISHED", "FAILED", "KILLED"]  # MLflow's names; KILLED is a job that saved and stopped


class ScalarEvent(NamedTuple):
    step: int
    name: str
    value: float


class TrackerRun(Protocol):
    def log_events(self, events: Sequence[ScalarEvent]) -> None: ...

    def finish(self, status: Status) -> None: ...


def _get_run_id_path(job_context: JobContext, tracker: str) -> Path:
    return job_context.scratch_directory / f"{tracker}-run"


def _get_or_create_run_id(job_context: JobContext, tracker: str, create: Callable[[], str]) -> str:
    """Return the job's run id for `tracker`. It is stored beside the checkpoints, and is deleted with them."""
    path = _get_run_id_path(job_context, tracker)
    if not path.exists():
        path.write_text(create())
    return path.read_text()


def forget_tracker_runs(job_context: JobContext) -> None:
    """Delete the stored run ids, so that a job that trains again from step 0 starts new runs."""
    for tracker in TRACKERS:
        _get_run_id_path(job_context, tracker).unlink(missing_ok=True)


class _MlflowRun:
    def __init__(self, job_context: JobContext) -> None:
        self._client = client = MlflowClient()
        self._run_id = run_id = _get_or_create_run_id(job_context, "mlflow", lambda: self._create_run(job_context))
        client.update_run(run_id, status="RUNNING")  # an earlier attempt may have ended it
        keys = client.get_run(run_id).data.metrics
        self._logged = {(metric.step, key) for key in keys for metric in client.get_metric_history(run_id, key)}

    def _create_run(self, job_context: JobContext) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        try:
            experiment_id = self._client.create_experiment(name)
        except Exception:  # the experiment may already exist, or a concurrent job may have just created it
            if not (experiment := self._client.get_experiment_by_name(name)):
                raise
            experiment_id = experiment.experiment_id
        return str(
            self._client.create_run(
                experiment_id, run_name=f"{job_context.output_directory.name}/{job_context.job_name}"
            ).info.run_id
        )

    def log_events(self, events: Sequence[ScalarEvent]) -> None:
        sanitized = ((step, re.sub(r"[^\w/. -]", "_", key), value) for step, key, value in events)
        now = int(1000 * time.time())
        if metrics := [
            Metric(key, value, now, step) for step, key, value in sanitized if (step, key) not in self._logged
        ]:
            self._client.log_batch(self._run_id, metrics)

    def finish(self, status: Status) -> None:
        self._client.set_terminated(self._run_id, status)


class _WandbRun:
    def __init__(self, job_context: JobContext) -> None:
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            group=job_context.output_directory.name,
            name=job_context.job_name,
            id=_get_or_create_run_id(job_context, "wandb", lambda: uuid.uuid4().hex),
            resume="allow",
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._first_new_step = self._run.step

    def log_events(self, events: Sequence[ScalarEvent]) -> None:
        for step, step_events in groupby(events, lambda event: event.step):
            if step >= self._first_new_step:
                self._run.log({event.name: event.value for event in step_events}, step=step)

    def finish(self, status: Status) -> None:
        self._run.finish(exit_code=int(status != "FINISHED"))


TRACKERS: dict[str, Callable[[JobContext], TrackerRun]] = {"mlflow": _MlflowRun, "wandb": _WandbRun}
