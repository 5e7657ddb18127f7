"""A Snakemake log handler that shows the progress of each phase. Snakemake still writes its usual log file."""

import logging
import os
import sys
import tempfile
import threading
import time
from typing import IO, Any, ClassVar

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent
lazy from rich.console import Console  # Every Snakemake process imports this module, but few need rich.
lazy from rich.live import Live
lazy from rich.progress_bar import ProgressBar
lazy from rich.table import Table
lazy from rich.text import Text

from snakemake_logger_plugin_cpift.progress import ProgressState

_REFRESH_SECONDS, _PIPED_STATUS_INTERVAL_SECONDS, _EVENT_TIMEOUT_SECONDS = 0.5, 120, 2
_MAX_STATUS_LINES = 4


def _is_interactive_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


class LogHandler(LogHandlerBase):
    """Redraws a table on a terminal. Elsewhere, prints a line per finished phase, and a status every two minutes."""

    active_view: ClassVar[LogHandler | None] = None
    # Set by the workflow. A rule whose phase is None is hidden, and an unlisted rule is shown as a separate phase.
    phase_by_rule: ClassVar[dict[str, str | None]] = {}
    writes_to_file = needs_rulegraph = False
    has_filter = has_formatter = True

    @property
    def writes_to_stream(self) -> bool:
        """False for a dry run or verbose output, for which Snakemake's default handler writes to the terminal."""
        settings = self.common_settings
        return not (settings.dryrun or settings.verbose or settings.debug_dag or settings.printshellcmds)

    def __post_init__(self) -> None:
        self._progress: ProgressState | None = None
        self._live: Any = None
        self._notices_file: IO[str] | None = None
        self._hides_warnings = False
        LogHandler.active_view = self if self.writes_to_stream else None
        self._deferred_records: list[logging.LogRecord] = []  # printed by `close`, unless `_hides_warnings` is set
        self._stop_event = threading.Event()
        self._render_thread = threading.Thread(target=self._render_until_stopped, daemon=True)

    def emit(self, record: logging.LogRecord) -> None:
        event, progress, fields = getattr(record, "event", None), self._progress, vars(record)
        if not self.writes_to_stream:
            return
        if event == LogEvent.RUN_INFO:
            self._progress = ProgressState(fields["stats"], self.phase_by_rule)
        elif progress and event == LogEvent.JOB_INFO:
            progress.start_job(fields["jobid"], fields["rule_name"], fields["log"])
            if not self._render_thread.ident:
                self._render_thread.start()
        elif progress and event in (LogEvent.JOB_FINISHED, LogEvent.JOB_ERROR):
            has_failed = event == LogEvent.JOB_ERROR
            finished_phase = progress.finish_job(fields["jobid" if has_failed else "job_id"], has_failed)
            if finished_phase and not _is_interactive_terminal():
                self._print_new_notices()
                self._print_line(f"{progress.elapsed_time}  {finished_phase}: done")
        elif record.levelno >= logging.WARNING or not (event or progress):
            self._deferred_records.append(record)

    def _print_line(self, text: str) -> None:
        if self._live:
            self._live.console.out(text, highlight=False)
        else:
            print(text, file=sys.stderr, flush=True)

    def open_notices_file(self) -> str:
        """Return the path of a temporary file. The view prints every line that a job appends to that file."""
        self._notices_file = self._notices_file or tempfile.NamedTemporaryFile("r", encoding="utf-8")  # noqa: SIM115
        return self._notices_file.name

    def _print_new_notices(self) -> None:
        if self._notices_file and (text := self._notices_file.read()):
            self._print_line(text.rstrip("\n"))

    def _render_until_stopped(self) -> None:
        progress = self._progress
        assert progress
        if _is_interactive_terminal():
            self._live = Live(console=Console(stderr=True), auto_refresh=False, redirect_stdout=False)
            self._live.start()
        last_status_time, is_stopped = time.monotonic(), False
        while not is_stopped:
            is_stopped = self._stop_event.wait(_REFRESH_SECONDS)
            self._print_new_notices()
            is_status_due = time.monotonic() - last_status_time > _PIPED_STATUS_INTERVAL_SECONDS
            if self._live:
                self._live.update(self._build_table(progress), refresh=True)
            elif is_status_due and (status_lines := progress.get_status_lines()):
                last_status_time = time.monotonic()
                self._print_line(f"{progress.elapsed_time}  {'; '.join(status_lines[:_MAX_STATUS_LINES])}")
        if self._live:
            self._live.stop()

    @staticmethod
    def _build_table(progress: ProgressState) -> Any:
        table = Table.grid(padding=(0, 2))
        for phase, total_count in progress.total_counts.items():
            lines, finished_count = progress.get_status_lines(phase), progress.finished_counts[phase]
            if len(lines) > _MAX_STATUS_LINES:
                lines[_MAX_STATUS_LINES:] = [f"and {len(lines) - _MAX_STATUS_LINES} more"]
            bar = ProgressBar(total_count, finished_count, width=16)
            status = Text("\n".join(lines), no_wrap=True, overflow="ellipsis")
            table.add_row(phase, bar, f"{finished_count}/{total_count}", status)
        table.add_row(str(progress.elapsed_time))
        return table

    def stop_rendering(self, hide_warnings: bool) -> None:
        """Stop redrawing, so that later output stays on the screen.

        Set `hide_warnings` to discard Snakemake's warnings and errors, if the caller reports the outcome itself.
        """
        deadline = time.monotonic() + _EVENT_TIMEOUT_SECONDS  # The last jobs' events may still be in Snakemake's queue.
        while self._progress and self._progress.running_jobs and time.monotonic() < deadline:
            time.sleep(0.02)
        self._stop_event.set()
        if self._render_thread.ident:
            self._render_thread.join()
        self._hides_warnings |= hide_warnings

    def close(self) -> None:
        self.stop_rendering(hide_warnings=False)
        records, self._deferred_records = self._deferred_records, []
        for record in () if self._hides_warnings else records:
            if record.levelno >= logging.WARNING or not self._progress:
                print(record.getMessage(), file=sys.stderr)
        super().close()
