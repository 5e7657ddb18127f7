"""Streams a job's training and validation metrics to TensorBoard and to experiment trackers."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from queue import SimpleQueue

from tensorboard.summary import Writer

from cpift.errors import JobInterrupted, summarize_error
from cpift.training.trackers import TRACKERS, ScalarEvent, Status
from cpift.utils.job_context import JobContext
from cpift.utils.parquet import Row

log = logging.getLogger(__name__)

_STALL_TIMEOUT_SECONDS = 20  # the maximum wait for one tracker call at the end of a job
_MAX_BATCH_SIZE = 1000  # MLflow's limit for one request

LogMetrics = Callable[[Sequence[Row], Sequence[Row]], None]  # called with all step rows and validation rows so far


def _build_scalar_events(step_rows: Sequence[Row], validation_rows: Sequence[Row]) -> list[ScalarEvent]:
    events = [
        ScalarEvent(row["step"], name, row[name])
        for row in step_rows
        for name in ("loss", "learning_rate", "grad_norm")
    ]
    events += [
        ScalarEvent(row["step"], f"training_loss/{task}", loss)
        for row in step_rows
        for task, loss in row["task_losses"].items()
    ]
    for name in ("loss", "token_accuracy"):
        events += [ScalarEvent(row["step"], f"validation_{name}/{row['task']}", row[name]) for row in validation_rows]
    return sorted(events)


class _AsyncTracker:
    """Sends events to one tracker from a background thread, so that the tracker cannot fail or slow down training."""

    def __init__(self, name: str, job_context: JobContext) -> None:
        self._name, self.queue = name, SimpleQueue[list[ScalarEvent] | Status]()
        self._last_progress_time, self._has_failed = time.monotonic(), False
        self._thread = threading.Thread(target=self._forward_events, args=[job_context], daemon=True)
        self._thread.start()

    def _forward_events(self, job_context: JobContext) -> None:
        with self._warn_on_error():
            run, status = TRACKERS[self._name](job_context), None
            while status is None:
                self._last_progress_time = time.monotonic()
                events, status = self._drain_queue()
                for batch in batched(events, _MAX_BATCH_SIZE, strict=False):
                    if not self._has_failed:
                        with self._warn_on_error():  # the run still gets its final status
                            run.log_events(batch)
                    self._last_progress_time = time.monotonic()
            run.finish(status)

    def _drain_queue(self) -> tuple[list[ScalarEvent], Status | None]:
        """Wait for an item, then return all queued events, and the job's status if it has ended."""
        events: list[ScalarEvent] = []
        while isinstance(item := self.queue.get(), list):
            events += item
            if self.queue.empty():
                return events, None
        return events, item

    @contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        """Suppress any exception, and log the first one."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                reason = re.sub(r"//\S*@", "//", summarize_error(error))[:200]  # a URL may hold a password
                log.warning(f"{self._name} logging failed and is disabled for the rest of this job: {reason}")
            self._has_failed = True

    def finish(self, status: Status) -> None:
        """Wait until the queued events and `status` are sent, unless the tracker stalls."""
        self._last_progress_time = time.monotonic()
        self.queue.put(status)
        while self._thread.is_alive():
            if (timeout := self._last_progress_time + _STALL_TIMEOUT_SECONDS - time.monotonic()) <= 0:
                log.warning(f"{self._name} timed out after {_STALL_TIMEOUT_SECONDS} s; some metrics were not sent")
                return
            self._thread.join(timeout)


@contextmanager
def open_metrics_logger(job_context: JobContext, trackers: Sequence[str]) -> Iterator[LogMetrics]:
    """Yield a function that logs the rows added since its last call to TensorBoard and to `trackers`.

    Existing TensorBoard files are deleted: a resumed job's first call passes its whole history, which would otherwise
    duplicate steps.
    """
    directory = job_context.output_directory / "tensorboard" / job_context.job_name
    for event_file in directory.glob("events.out.tfevents.*"):
        event_file.unlink()
    writer = Writer(str(directory))
    async_trackers = [_AsyncTracker(name, job_context) for name in trackers]
    logged_counts = [0, 0]  # of step rows and of validation rows

    def log_metrics(step_rows: Sequence[Row], validation_rows: Sequence[Row]) -> None:
        events = _build_scalar_events(step_rows[logged_counts[0] :], validation_rows[logged_counts[1] :])
        logged_counts[:] = len(step_rows), len(validation_rows)
        for step, name, value in events:
            writer.add_scalar(name, value, step)
        writer.flush()
        for tracker in async_trackers:
            tracker.queue.put(events)

    status: Status = "FAILED"
    try:
        yield log_metrics
        status = "FINISHED"
    except JobInterrupted, KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        for tracker in async_trackers:
            tracker.finish(status)
        writer.close()
