"""Time-based checkpoint triggers: a maximum interval, and the approach of the job's deadline."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cpift.resources import constants

_CHECKPOINT_BYTES_PER_PARAMETER = 12  # an fp32 weight and two fp32 moments
_MARGIN_SECONDS, _MARGIN_FACTOR = 30, 2


class CheckpointTriggers(NamedTuple):
    out_of_time: bool  # another step might leave too little time to save before the deadline
    overdue: bool  # the last save is more than MAX_SECONDS_BETWEEN_SAVES ago


class CheckpointTimer:
    """Tracks step and save durations, so that training can save before `deadline` instead of on a signal.

    A scheduler's termination signal leaves about 30 seconds, and saving a large model takes minutes.
    """

    def __init__(self, deadline: float, parameter_count: int) -> None:
        self._deadline, self._save_seconds = (
            deadline,
            _CHECKPOINT_BYTES_PER_PARAMETER * parameter_count / constants.DISK_BYTES_PER_SECOND,
        )
        self._last_save_time = self._last_step_time = time.time()
        self._max_step_seconds = 0.0  # includes any validation between steps

    def record_step(self) -> CheckpointTriggers:
        """Record that a training step has finished, and return which checkpoint triggers now apply."""
        now = time.time()
        self._max_step_seconds, self._last_step_time = max(self._max_step_seconds, now - self._last_step_time), now
        required_seconds = _MARGIN_SECONDS + _MARGIN_FACTOR * (self._max_step_seconds + self._save_seconds)
        return CheckpointTriggers(
            now + required_seconds > self._deadline, now - self._last_save_time > constants.MAX_SECONDS_BETWEEN_SAVES
        )

    @contextmanager
    def time_checkpoint(self) -> Iterator[None]:
        """Measure the duration of the save in the `with` block, as the estimate for the next save."""
        start_time = time.time()
        yield
        self._last_save_time = self._last_step_time = time.time()
        self._save_seconds = self._last_save_time - start_time
