"""Corrections to Snakemake's Slurm plugins, applied at run time so that any profile with `executor: slurm` has them.

They replace undocumented functions, so pyproject.toml allows only the plugin releases that the tests run on.
"""

import asyncio
import os
import shlex
import subprocess
import time
from collections.abc import AsyncIterator, Callable
from functools import cached_property
from math import inf
from types import SimpleNamespace
from typing import Any

import snakemake_executor_plugin_slurm as slurm_plugin
import snakemake_executor_plugin_slurm_jobstep as jobstep_plugin
from snakemake_executor_plugin_slurm.job_status_query import get_min_job_age
from snakemake_executor_plugin_slurm.submit_string import get_submit_command
from snakemake_executor_plugin_slurm.utils import delete_slurm_environment

from cpift.resources.slurm import query_slurm
from cpift.resources.slurm_limits import Destination, find_time_limit

# Slurm's commands need these variables to reach the cluster, but the plugins delete every SLURM_* variable.
_CONFIG_VARIABLES = "SLURM_CONF", "SLURM_CONF_SERVER"
_SHUTDOWN_POLL_SECONDS = 0.25


def patch_slurm_plugins() -> None:
    """Replace the plugins' functions. Call it before Snakemake creates its executor, also inside a cluster job."""
    slurm_plugin.get_submit_command = format_submit_command
    slurm_plugin.set_gres_string = format_gres_options
    slurm_plugin.delete_slurm_environment = _delete_job_variables
    jobstep_plugin.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _start_job_step})


def _get_config_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _CONFIG_VARIABLES if name in os.environ}


def _delete_job_variables() -> None:
    config_variables = _get_config_variables()
    delete_slurm_environment()
    os.environ.update(config_variables)


def _start_job_step(command: str, env: dict[str, str], **options: Any) -> subprocess.Popen[Any]:
    return subprocess.Popen(command, env=env | _get_config_variables(), **options)


def format_submit_command(job: Any, params: dict[str, str], settings: Any = None, **options: Any) -> str:
    """Return the plugin's sbatch command, with `runtime` reduced to the limit of the job's partition and QOS.

    cpift's estimates respect that limit, but a user's `runtime` override or a group's total runtime may exceed it.
    """
    command: str = get_submit_command(job, params, settings=settings, **options)
    # The plugin passes the partition and account that it selected as options such as " -p gpu".
    partition, account = ("".join(shlex.split(params[name])[1:]) for name in ("partition", "account"))
    resources = dict(job.resources.items()) | {"slurm_partition": partition, "slurm_account": account}
    limit = find_time_limit(Destination.from_resources(resources, settings))
    runtime: Any = resources.get("runtime")
    return command.replace(f" -t {runtime} ", f" -t {int(limit)} ", 1) if runtime and runtime > limit else command


def format_gres_options(job: Any) -> str:
    """Return sbatch's `--gres` and `--gpus` options. The plugin's version rejects GPU types that contain hyphens."""
    gres, model = job.resources.get("gres"), job.resources.get("gpu_model")
    count = job.resources.get("gpu", 1 if model else 0)
    options = [f"--gres={gres}"] if gres else []
    options += [f"--gpus={model}:{count}" if model else f"--gpus={count}"] if count else []
    return "".join(f" {shlex.quote(option)}" for option in options)


class ResumingExecutor(slurm_plugin.Executor):
    """The plugin's executor, extended to handle jobs that Slurm preempted or purged, or that exceed one time limit."""

    # One callback per instance of cpift in the workflow. Each takes a job's rule name and wildcards, and returns
    # whether that job has just saved a checkpoint and stopped before its time limit.
    marker_consumers: list[Callable[[str, dict[str, str]], bool]]

    @classmethod
    def install(cls, executor: Any, consume_time_limit_marker: Callable[[str, dict[str, str]], bool]) -> None:
        """Convert Snakemake's `executor` to this class and register the callback. Ignore other plugins' executors."""
        if type(executor) is slurm_plugin.Executor:
            executor.marker_consumers = []
            executor._preemption_warning = True  # suppresses the plugin's claim that Slurm will resume the job
            executor.__class__ = cls
        if isinstance(executor, cls):
            executor.marker_consumers.append(consume_time_limit_marker)

    @cached_property
    def _reported_ids(self) -> set[str]:
        return set()

    @cached_property
    def _max_poll_seconds(self) -> float:
        """Half of MinJobAge, after which Slurm purges a finished job (never if 0). The plugin backs off to 180 s."""
        return float(get_min_job_age() or inf) / 2

    def run_job_pre(self, job: Any) -> None:
        """Remove the job's earlier outputs before it is queued, so that they are not mistaken for a purged job's."""
        super().run_job_pre(job)
        self.workflow.async_run(job.remove_existing_output())

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        """Yield the jobs that are still queued or running, and report or resubmit the others.

        The plugin would wait forever for a preempted or a purged job, and drops all jobs when its query fails.
        """
        async for _ in super().check_active_jobs(active_jobs):
            pass
        unreported = [job_info for job_info in active_jobs if job_info.external_jobid not in self._reported_ids]
        states = self._query_states() if unreported else None
        for job_info in unreported:
            if states is not None and job_info.external_jobid not in states:
                self._report_purged_job_from_outputs(job_info)
            elif states and states[job_info.external_jobid] == "PREEMPTED":  # a requeued job is PENDING instead
                self._resubmit_job(job_info, "was preempted")
            else:
                yield job_info
                continue
            self.next_seconds_between_status_checks = self.workflow.executor_settings.init_seconds_before_status_checks

    async def sleep(self) -> None:
        """Wait until the next status check is due, or until shutdown."""
        deadline = time.monotonic() + min(self.next_seconds_between_status_checks, self._max_poll_seconds)
        while self.wait and time.monotonic() < deadline:
            await asyncio.sleep(_SHUTDOWN_POLL_SECONDS)

    def _get_job_filter_options(self) -> list[str]:
        """Return the options by which squeue and scancel select this run's jobs."""
        return [f"--name={self.run_uuid}", *(["--clusters=all"] if self._submitted_job_clusters else [])]

    def _query_states(self) -> dict[str, str] | None:
        """Return the state of each job of this run that Slurm has not purged, by id; None if the query fails."""
        options = "--all", "--array", "--noheader", "--states=all", "--format=%i|%T"
        output = query_slurm("squeue", *options, *self._get_job_filter_options())
        return None if output is None else dict(line.split("|") for line in output.splitlines() if "|" in line)

    def _report_purged_job_from_outputs(self, job_info: Any) -> None:
        if all(map(os.path.exists, job_info.job.output)):
            self.report_job_success(job_info)
        else:
            message = f"Slurm no longer lists job {job_info.external_jobid}, and its outputs are missing. Run again. "
            self.report_job_error(job_info, msg=message)

    def _resubmit_job(self, job_info: Any, cause: str) -> None:
        """Submit the job again with the same resources. This does not count against `retries`."""
        self.logger.info(f"SLURM job {job_info.external_jobid} {cause}; submitting it again.")
        self._job_submission_executor.submit(self.run_job, job_info.job)

    def report_job_success(self, job_info: Any) -> None:
        self._reported_ids.add(job_info.external_jobid)
        super().report_job_success(job_info)

    def report_job_error(self, job_info: Any, msg: str | None = None, **details: Any) -> None:
        """Report the failure, unless the job has no retry left and stopped only because of its time limit."""
        self._reported_ids.add(job_info.external_jobid)
        job = job_info.job
        has_progressed = not job.is_group() and any(
            consume(job.rule.name, job.wildcards_dict) for consume in self.marker_consumers
        )
        if has_progressed and job.attempt > job.restart_times:
            self._resubmit_job(job_info, "saved a checkpoint before its time limit")
        else:
            super().report_job_error(job_info, msg, **details)

    def cancel(self) -> None:
        """Cancel this run's jobs by name. The plugin's list of ids omits jobs during submission or polling."""
        self._job_submission_executor.shutdown(cancel_futures=True)
        query_slurm("scancel", *self._get_job_filter_options())
        self.shutdown()
