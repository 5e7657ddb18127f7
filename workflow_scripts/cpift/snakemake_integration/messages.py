"""The terminal messages before and after a run, and control of the live view."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from cpift.cache.invalidation import RerunReason
from cpift.config.training_job import TrainingJobConfig
from cpift.execution import NOTICES_VARIABLE
from cpift.execution.launcher import ERRORS_FILE
from cpift.snakemake_integration.job_graph import Job
from cpift.utils.formatting import escape_unprintable
from snakemake_logger_plugin_cpift import LogHandler

_MAX_REASONS_PER_JOB = 3


def _print_paragraph(*lines: str) -> None:
    print("", *lines, "", sep="\n", file=sys.stderr, flush=True)


def print_rerun_reasons(reasons_by_job: Mapping[Job, Sequence[RerunReason]], heading: Sequence[str]) -> None:
    """Print which jobs will train and why each job is stale. Print nothing if no job has run before."""
    if all(reason.is_first_run for reasons in reasons_by_job.values() for reason in reasons):
        return
    training_titles = [job.title for job in reasons_by_job if isinstance(job.config, TrainingJobConfig)]
    lines = []
    for job, reasons in reasons_by_job.items():
        texts = [reason.text for reason in reasons if not reason.is_first_run] or [reasons[0].text]
        if len(texts) > _MAX_REASONS_PER_JOB:
            texts[_MAX_REASONS_PER_JOB:] = [f"and {len(texts) - _MAX_REASONS_PER_JOB} more"]
        lines.append(f"  {job.title}: {escape_unprintable('; '.join(texts))}")
    _print_paragraph(
        *heading,
        f"Will train: {', '.join(training_titles) or 'nothing'}.",
        "These jobs are stale. A stale job is skipped if its settings and rebuilt inputs are unchanged.",
        *lines,
    )


def print_backup_notice(backup_directory: Path) -> None:
    _print_paragraph(f"Results without cache metadata were moved to {backup_directory}.")


def print_removed_outputs(output_directory: Path, paths: Sequence[str]) -> None:
    """Print the obsolete results that were removed, except the internal ones in `.cpift/`."""
    if public_paths := [path for path in paths if not path.startswith(".cpift/")]:
        path_list = escape_unprintable(", ".join(public_paths))
        _print_paragraph(f"Removed from {output_directory}, because this config does not produce them: {path_list}.")


def print_summaries(summary_paths: Sequence[Path], modified_since: float) -> None:
    """Print each file in `summary_paths` that was written after the Unix time `modified_since`."""
    for path in summary_paths:
        if path.exists() and path.stat().st_mtime >= modified_since:
            _print_paragraph(path.read_text(encoding="utf-8").rstrip())


def print_errors(output_directory: Path, heading: Sequence[str]) -> None:
    """Repeat the failed jobs' error messages, so that they appear after Snakemake's long failure report."""
    errors_path = output_directory / ERRORS_FILE
    stop_live_view(hide_warnings=errors_path.exists())
    if errors_path.exists():
        errors = dict.fromkeys(errors_path.read_text(encoding="utf-8").splitlines())
        _print_paragraph(*heading, *errors, f"Each job has a log in {output_directory / 'logs'}.")


def register_phases(file_by_rule: Mapping[str, Path], hidden_rules: Iterable[str]) -> None:
    """Group the rules in the live view into phases, each named after the file that defines its rules."""
    LogHandler.phase_by_rule |= {rule: file.stem for rule, file in file_by_rule.items()} | dict.fromkeys(hidden_rules)


def redirect_job_output_to_logs() -> None:
    """If the live view is active, make jobs write only to their logs, except for notices from input checks."""
    if view := LogHandler.active_view:
        os.environ[NOTICES_VARIABLE] = view.open_notices_file()


def stop_live_view(hide_warnings: bool) -> None:
    if view := LogHandler.active_view:
        view.stop_rendering(hide_warnings)
