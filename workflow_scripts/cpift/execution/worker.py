"""Runs one rank of one job. Its stdout is shown to the user, and its stderr goes only to the job's log."""

import argparse
import atexit
import gc
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from math import inf
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from pydantic import validate_call

from cpift.cache.job_spec import JobSpec, NamedPaths, flatten_paths, get_time_limit_marker
from cpift.cache.table_labels import label_output_tables
from cpift.errors import JobInterrupted, UserError, describe_full_disk_error, summarize_error
from cpift.execution.launcher import ERROR_PREFIX
from cpift.execution.oom_retry import get_oom_marker
from cpift.utils.imports import block_imports
from cpift.utils.job_context import JobContext


@contextmanager
def speed_up_imports() -> Iterator[None]:
    """Suspend garbage collection, which would take a fifth of the import time, and hide unneeded optional packages."""
    gc.disable()
    # transformers imports these packages if they are installed, but language models do not use them.
    with block_imports("scipy", "sklearn"):
        yield
    gc.freeze()
    gc.enable()


def import_step(step_name: str) -> ModuleType:
    """Import the module `step_name` of `cpift.steps`, and resolve its lazy imports."""
    with speed_up_imports():
        module = import_module(f"cpift.steps.{step_name}")
        for name in dir(module):
            getattr(module, name)
    return module


def _resolve_paths(directory: Path, paths: NamedPaths) -> dict[str, Path | list[Path]]:
    return {
        name: directory / p if isinstance(p, str) else [directory / path for path in p] for name, p in paths.items()
    }


def run_step(step_name: str, job_spec: JobSpec, job_context: JobContext) -> None:
    """Call the step's `run` with the job config, `job_context`, and the rule's inputs and outputs as keywords."""
    staging_directory = job_context.scratch_directory / "out"
    for path in flatten_paths(job_spec.outputs):
        (staging_directory / path).parent.mkdir(parents=True, exist_ok=True)
    run = validate_call(import_step(step_name).run)
    run(
        job_spec.settings,
        job_context,
        **_resolve_paths(Path(job_spec.root), job_spec.inputs),
        **_resolve_paths(staging_directory, job_spec.outputs),
    )
    if os.environ.get("RANK", "0") == "0":
        label_output_tables(job_spec, staging_directory)


def _describe_error(error: Exception, job_spec: JobSpec) -> str:
    """Return a one-line message for the user. For an unexpected `error`, also write the traceback to the log."""
    if isinstance(error, UserError | JobInterrupted):
        return str(error)
    with suppress(OSError):  # The log's disk may be full.
        traceback.print_exc()
    full_disk_message = describe_full_disk_error(error, Path(job_spec.root))
    return (
        full_disk_message or f"{type(error).__name__}: {summarize_error(error)} (see the job's log for the traceback)"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step")
    parser.add_argument("job_spec", type=Path)
    parser.add_argument("--scratch-directory", type=Path, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--oom-count", type=int, default=0)
    parser.add_argument("--deadline", type=float, default=inf)
    arguments = parser.parse_args()
    job_spec = JobSpec.load(arguments.job_spec)
    resources = arguments.threads, arguments.cuda, arguments.oom_count, arguments.deadline
    job_context = JobContext(arguments.scratch_directory, *resources, Path(job_spec.root), job_spec.job)
    log = logging.getLogger("cpift")
    log.setLevel(logging.DEBUG)
    log.propagate = False
    user_handler, log_handler = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    user_handler.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    log_handler.addFilter(lambda record: record.levelno < logging.INFO)
    log.handlers = [user_handler, log_handler]
    try:
        run_step(arguments.step, job_spec, job_context)
    except Exception as error:
        message = _describe_error(error, job_spec)
        if isinstance(error, JobInterrupted) and not job_context.stop_requested:
            get_time_limit_marker(job_context.output_directory, job_spec.job).touch()
        if type(error).__name__ == "OutOfMemoryError":  # The launcher retries, or reports the error.
            get_oom_marker(
                job_context.scratch_directory, int(os.environ.get("WORLD_SIZE", 1)), job_context.oom_count
            ).touch()
        else:
            log.error(ERROR_PREFIX + message)
        return 1
    return 0


def run_and_exit() -> NoReturn:
    """Run the job and exit without interpreter shutdown, which takes a second and makes Triton log false leaks."""
    exit_status = main()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # The log's disk may be full.
            stream.flush()
    os._exit(exit_status)


if __name__ == "__main__":
    run_and_exit()
