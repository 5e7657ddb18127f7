"""Logs training progress, throughput and remaining time."""

import logging
import time
from datetime import timedelta

log = logging.getLogger(__name__)
_LOG_INTERVAL_SECONDS = 10


class ProgressLog:
    """Logs lines instead of a progress bar, because the output goes to log files and interleaves with other jobs'."""

    def __init__(self, remaining_tokens: int) -> None:
        self._remaining_tokens = remaining_tokens
        self._start_time = self._next_log_time = time.monotonic()
        self._timed_tokens, self._is_warmed_up = 0, False

    def log_step(self, step: int, step_count: int, loss: float, token_count: int) -> None:
        now = time.monotonic()
        self._timed_tokens, self._remaining_tokens = (
            self._timed_tokens + token_count,
            max(0, self._remaining_tokens - token_count),
        )
        if now >= self._next_log_time or step == step_count:
            self._next_log_time = now + _LOG_INTERVAL_SECONDS
            tokens_per_second = self._timed_tokens / (now - self._start_time)
            time_left = timedelta(seconds=round(self._remaining_tokens / tokens_per_second))
            log.info(f"step {step}/{step_count}  loss {loss:.3f}  {tokens_per_second:,.0f} tokens/s  {time_left} left")
        if not self._is_warmed_up:  # exclude the first step from the throughput: it may spend a minute compiling
            self._start_time, self._timed_tokens, self._is_warmed_up = now, 0, True
