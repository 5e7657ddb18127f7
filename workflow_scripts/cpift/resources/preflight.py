"""Summarize the resources that a run needs, and check that they are available before any GPU job starts."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from itertools import count
from math import ceil
from pathlib import Path

from cpift.config.schema import Lora
from cpift.errors import UserError
from cpift.resources import constants
from cpift.resources.estimator import ResourceEstimator, ResourceRequest
from cpift.resources.workload import PartitionLimits, Workload
from cpift.utils.formatting import format_count, format_text_table

_MAX_SUGGESTED_NODES, _MIN_SUGGESTED_LENGTH = 16, 256


def _format_gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


class Preflight:
    def __init__(
        self,
        estimator: ResourceEstimator,
        jobs: list[Workload],
        output_directory: Path,
        max_parallel_trainers: int,
        gpu_model: str | None = None,
    ) -> None:
        self._estimator, self._hardware, self._jobs = estimator, estimator.hardware, jobs
        self._output_directory, self._gpu_model = output_directory, gpu_model
        self._max_parallel_trainers = max_parallel_trainers
        self._requests = [(job, estimator.estimate_request(job)) for job in self._jobs]
        # The resume state of interrupted jobs is already included in their estimates, so it counts as free space.
        saved_bytes = sum(file.stat().st_size for file in output_directory.glob(".cpift/work/*/*/resume/*/*"))
        self._free_bytes = shutil.disk_usage(output_directory).free + saved_bytes

    @property
    def _concurrent_trainer_count(self) -> int:
        hardware, max_count = self._hardware, self._max_parallel_trainers
        if not hardware.cluster:
            gpus = min((request.gpus for job, request in self._requests if job.training), default=0)
            max_count = min(
                max_count, hardware.node_gpus // gpus if gpus and hardware.uses_gpus else hardware.cpus // 2
            )
        return max(1, min(max_count, hardware.training_jobs or max_count))

    def _estimate_disk_bytes(self, trainer_count: int) -> tuple[int, int]:
        """Return the disk space for the results, and that for the resume state of `trainer_count` concurrent jobs."""
        new_bytes = sum(request.result_bytes for job, request in self._requests if not job.replaces)
        replacement_bytes = max((request.result_bytes for job, request in self._requests if job.replaces), default=0)
        scratch = sorted((request.scratch_bytes for _, request in self._requests), reverse=True)
        return new_bytes + replacement_bytes, sum(scratch[:trainer_count])

    def check_disk(self) -> None:
        """Raise UserError if the output directory has too little free space."""
        trainer_count = self._concurrent_trainer_count
        results, scratch = self._estimate_disk_bytes(trainer_count)
        if results + scratch <= self._free_bytes:
            return
        feasible_count = next(
            (n for n in range(trainer_count - 1, 0, -1) if sum(self._estimate_disk_bytes(n)) <= self._free_bytes), None
        )
        raise UserError(
            f"the run needs {_format_gb(results + scratch)} of disk under {self._output_directory}, of which "
            f"{_format_gb(scratch)} is resume state, and {_format_gb(self._free_bytes)} are free. "
            "Free some space, or change `output`."
            + (f" It would fit with `resources.training_jobs: {feasible_count}`." if feasible_count else "")
        )

    def check_memory(self) -> None:
        """Raise UserError if a job exceeds the memory of its GPUs or the limits of its Slurm partition."""
        for job, request in self._requests:
            if limits := self._get_limits(job):
                self._check_partition(job, request, limits)
            if request.gpu_bytes > self._estimator.usable_gpu_bytes:
                gpu_count = request.gpus * request.nodes
                source = "assumed; set " * ("gpu_bytes" in self._hardware.assumed_fields) + "`resources.gpu_memory_gb`"
                raise UserError(
                    f"{job.title} needs {_format_gb(request.gpu_bytes)} on each of {gpu_count} GPU(s), and a GPU of "
                    f"{_format_gb(self._hardware.gpu_bytes)} ({source}) has "
                    f"{_format_gb(self._estimator.usable_gpu_bytes)} usable. "
                    f"It would fit with {', or with '.join(self._suggest_fixes(job, gpu_count))}."
                )

    def _get_limits(self, job: Workload) -> PartitionLimits | None:
        return self._hardware.rule_limits.get(job.rule)

    def _check_partition(self, job: Workload, request: ResourceRequest, limits: PartitionLimits) -> None:
        gpu_kind = " ".join(filter(None, (self._gpu_model, "GPU(s)")))
        comparisons = (
            (request.nodes, limits.node_count, "{} node(s)".format),
            (request.gpus, limits.node_gpus, f"{{}} {gpu_kind} on a node".format),
            (request.host_bytes, limits.node_bytes, lambda size: f"{_format_gb(size)} of memory on a node"),
        )
        for required, allowed, describe in comparisons:
            if allowed is not None and required > allowed:
                keys = "`resources.gpu_partition`, `gpu_model`, `gpus` or `nodes`, or " * bool(request.gpus)
                raise UserError(
                    f"{job.title} needs {describe(required)}, and Slurm's partition {limits.partition} offers "
                    f"{describe(allowed)}. Change {keys}`slurm_partition` in the profile. "
                    "`sinfo --format='%P %D %G %m'` lists the partitions."
                )

    def _suggest_fixes(self, job: Workload, gpu_count: int) -> Iterator[str]:
        """Yield config or hardware changes, each of which would make `job` fit in GPU memory."""
        estimator, hardware = self._estimator, self._hardware

        def fits_in_memory(job: Workload, gpu_count: int, gpu_bytes: int = hardware.gpu_bytes) -> bool:
            changed_estimator = replace(estimator, hardware=replace(hardware, gpu_bytes=gpu_bytes))
            return changed_estimator.estimate_gpu_bytes(job, gpu_count) <= constants.get_usable_gpu_bytes(gpu_bytes)

        if training := job.training:
            lora = training.lora
            for candidate in (Lora(), (lora or Lora()).model_copy(update={"quantize": "4bit"}))[bool(lora) :]:
                if fits_in_memory(replace(job, training=replace(training, lora=candidate)), gpu_count):
                    yield (
                        "`lora: {rank: 16}`"
                        if not candidate.quantize
                        else f"`lora: {{rank: {candidate.rank}, quantize: 4bit}}`"
                    )
                    break
            counts = (1 << power for power in range((_MAX_SUGGESTED_NODES * hardware.node_gpus).bit_length()))
            if required_gpus := next((n for n in counts if n > gpu_count and fits_in_memory(job, n)), None):
                nodes = -(-required_gpus // hardware.node_gpus)
                yield f"`resources: {{gpus: {min(required_gpus, hardware.node_gpus)}, nodes: {nodes}}}`"
            halved_lengths = (training.max_length >> shift for shift in range(1, training.max_length.bit_length()))
            feasible_lengths = (
                n
                for n in halved_lengths
                if fits_in_memory(replace(job, training=replace(training, max_length=n)), gpu_count)
            )
            if (length := next(feasible_lengths, 0)) >= _MIN_SUGGESTED_LENGTH:
                yield f"`train.max_length: {length}`"
        elif job.fits:
            yield "`fusion.method: slerp`"
        yield f"GPUs of {next(gb for gb in count(4, 4) if fits_in_memory(job, gpu_count, gb * 10**9))} GB"

    def describe_run(self, model_name: str, flops: float) -> Iterator[str]:
        """Yield the lines of the resource summary. `flops` is the expected FLOP/s of one GPU, or else of all CPUs."""
        hardware = self._hardware
        tokens = sum(map(self._estimator.estimate_training_count, self._jobs))
        hours = sum(
            request.gpus * request.nodes * request.minutes / 60 for _, request in self._requests if request.gpu_bytes
        )
        results, scratch = self._estimate_disk_bytes(self._concurrent_trainer_count)
        gpus = self._describe_gpus() if hardware.uses_gpus else "no GPU"
        location = f"nodes with {gpus}" if hardware.cluster else f"this machine, with {gpus}"
        yield f"model    {model_name}, {self._estimator.model.parameter_count:,} parameters"
        yield f"runs on  {location}" + ("" if hardware.cluster else ". For a cluster, add --profile slurm")
        yield f"jobs     {len(self._jobs)} to run, of which {sum(bool(job.training) for job in self._jobs)} train"
        yield format_text_table(list(self._build_job_rows()))
        yield f"tokens   about {tokens:,.0f} to train on, over all phases and baselines"
        seconds = sum(self._estimator.estimate_expected_seconds(job, flops) for job in self._jobs)
        if hours:
            yield f"time     about {seconds / 3600:,.1f} GPU-hours on A100s; {hours:,.1f} if every job ran to its limit"
        else:
            yield f"time     about {timedelta(minutes=ceil(seconds / 60))} on {format_count(hardware.cpus, 'CPU')}"
        yield (
            f"disk     {_format_gb(results)} of results and up to {_format_gb(scratch)} of resume state; "
            f"{_format_gb(self._free_bytes)} are free"
        )

    def _describe_gpus(self) -> str:
        hardware = self._hardware
        detector = "Slurm" if hardware.cluster else "nvidia-smi"
        count_note = f" (assumed: {detector} did not list any)" * ("node_gpus" in hardware.assumed_fields)
        size_note = " (assumed: set `resources.gpu_memory_gb`)" * ("gpu_bytes" in hardware.assumed_fields)
        return f"{hardware.node_gpus} GPU(s){count_note} of {_format_gb(hardware.gpu_bytes)}{size_note}"

    def _describe_time_limit(self, job: Workload, request: ResourceRequest) -> str:
        """Return the `runtime` of one submission, with the number of submissions if the estimate exceeds that."""
        limits, minutes = self._get_limits(job), request.minutes
        if self._hardware.cluster:
            minutes = min(minutes, (limits and limits.minutes) or self._hardware.longest_minutes)
        submission_count = ceil(request.minutes / minutes)
        return f"{submission_count} × " * (submission_count > 1) + f"{minutes // 60}:{minutes % 60:02}"

    def _build_job_rows(self) -> Iterator[list[str]]:
        """Yield a header and the table rows of training and inference jobs. Equal jobs of one rule share a row."""
        rows: dict[tuple[str, ...], list[str]] = {}
        for job, request in self._requests:
            if job.work in ("training", "inference"):
                gpus = (
                    (str(request.gpus * request.nodes), _format_gb(request.gpu_bytes))
                    if request.gpu_bytes
                    else ("0", "")
                )
                disk = _format_gb(request.result_bytes + request.scratch_bytes)
                values = *gpus, _format_gb(request.host_bytes), disk, self._describe_time_limit(job, request)
                rows.setdefault((job.rule, *values), []).append(job.title)
        yield ["job", "GPUs", "on each", "memory", "disk", "time limit"]
        for (rule, *cells), titles in rows.items():
            yield [f"{rule} ({len(titles)} jobs)" if titles[1:] else titles[0], *cells]
