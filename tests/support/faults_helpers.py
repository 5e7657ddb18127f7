"""Kills a training job, for tests of resuming."""

import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from cpift.cache.job_spec import get_work_directory
from running import (
    ENVIRONMENT,
    WARM_ENVIRONMENT,
    build_snakemake_command,
    wait_until,
)

# The command lines of the clients, and of the processes that the warm servers fork for them, hold one of these.
_JOB_ARGUMENTS = {"cpift.execution.launcher", "cpift.execution.worker", "torch.distributed.run", "launcher", "worker"}


def kill_after_a_save(config, job, target, step):
    """Build `target`, and SIGKILL the launchers and workers once `job` has a checkpoint at or after `step`."""
    output_directory = Path(config["output"])
    command = build_snakemake_command(output_directory.parent, config, output_directory / target)
    with subprocess.Popen(command, env=ENVIRONMENT | WARM_ENVIRONMENT, stderr=subprocess.DEVNULL) as run:
        wait_until(
            lambda: any(
                int(p.name[5:]) >= step for p in get_work_directory(output_directory, job).glob("*/resume/step-*")
            ),
            300,
        )
        processes = list_job_processes(output_directory.parent)
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):  # No process may react to the death of another.
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal_number)
    assert run.returncode == 1


def list_job_processes(working_directory):
    """Return the launchers and workers in `working_directory`. Forked ones are not Snakemake's descendants."""
    return [
        process
        for process in psutil.process_iter(["cwd", "cmdline"])
        if process.info["cwd"] == str(working_directory) and _JOB_ARGUMENTS.intersection(process.info["cmdline"] or ())
    ]
