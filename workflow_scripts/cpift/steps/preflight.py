"""Check the data, metrics, disk space and GPU memory before any GPU job starts.

The rule `gate` only runs the checks. The rule `check` also prints a summary of the data and of the resource estimates.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.evaluation_job import MetricsConfig
from cpift.config.job_config import JobConfig, unhashed_field, zip_by_task
from cpift.config.metrics import resolve_metrics
from cpift.config.schema import Lora
from cpift.errors import UserError
from cpift.resources.workload import Hardware, Workload
from cpift.utils.files import read_json
from cpift.utils.job_context import JobContext
lazy from cpift.evaluation.scoring import check_metrics
lazy from cpift.report.data_summary import describe_data, describe_data_warnings
lazy from cpift.resources.estimator import ResourceEstimator
lazy from cpift.resources.gpu_devices import detect_unsupported_gpu_vendor
lazy from cpift.resources.length_limits import check_phase_lengths
lazy from cpift.resources.model_dimensions import ModelDimensions
lazy from cpift.resources.preflight import Preflight

log = logging.getLogger(__name__)
_TYPICAL_GPU_FLOPS = 1.2e14  # 40% of an A100's peak
_CPU_MATMUL_UTILIZATION = 0.5


@dataclass(frozen=True, kw_only=True)
class PreflightConfig(JobConfig):
    resource_class = "local"
    describes: bool  # whether to print the data summary and the resource estimates
    root: Path
    model: str
    metrics: MetricsConfig
    hardware: Hardware = unhashed_field()
    jobs: list[Workload] = unhashed_field()  # the jobs that must run
    parallel_trainers: int  # maximum number of training jobs that the DAG allows at once
    device: str
    gpu_model: str | None
    lora: Lora | None
    tracking: list[str]

    @classmethod
    def from_config(cls, config: Config, hardware: Hardware, jobs: list[Workload], describes: bool) -> Self:
        job_counts = Counter(job.rule for job in jobs)
        consolidation_count = job_counts["consolidate"] + job_counts["ablation"]
        return cls(
            describes=describes,
            root=config.output_directory,
            model=config.model,
            metrics=MetricsConfig.from_config(config),
            hardware=hardware,
            jobs=jobs,
            parallel_trainers=job_counts["baseline"]
            + max(1, job_counts["rate_trial"], job_counts["probe"], consolidation_count),
            device=config.device,
            gpu_model=config.resources.gpu_model,
            lora=config.lora,
            tracking=list(config.tracking),
        )

    def get_user_files(self) -> dict[str, list[Path]]:
        return self.metrics.find_metric_files()


def run(
    job_config: PreflightConfig,
    context: JobContext,
    *,
    base: Path,
    summary: Sequence[Path],
    checkpoints: Sequence[Path] = (),
    compared: Sequence[Path] = (),
    benchmarks: Path | None = None,
    retention_data: Path | None = None,
) -> None:
    """Raise UserError if the run cannot succeed.

    Only `base` and `summary` are read. The other inputs make the jobs that import and validate them finish first.
    """
    hardware, tasks = job_config.hardware, job_config.metrics.tasks
    summaries = zip_by_task(sorted(tasks), map(read_json, summary))
    dimensions = ModelDimensions.load(base)
    if job_config.lora:
        from cpift.models.lora.selection import check_adapter

        dimensions = check_adapter(base, job_config.lora).adjust_dimensions(dimensions)
    preflight = Preflight(
        ResourceEstimator(hardware, dimensions, summaries),
        job_config.jobs,
        job_config.root,
        job_config.parallel_trainers,
        job_config.gpu_model,
    )
    metrics = {
        name: ", ".join(resolve_metrics(tasks[name].metrics, summaries[name])) for name in tasks if name in summaries
    }
    if job_config.describes:
        estimates = preflight.describe_run(job_config.model, _estimate_flops(hardware))
        log.info("\n".join([*describe_data(summaries, metrics), "", *estimates]))
    for task, task_summary in summaries.items():
        for warning in describe_data_warnings(task, task_summary):
            log.info(warning)
    if job_config.device == "auto" and not hardware.uses_gpus and (vendor := detect_unsupported_gpu_vendor()):
        log.info(f"this machine's {vendor} GPU is not supported, so the CPU is used. Set `device: cpu` to silence this")
    for tracker in job_config.tracking:
        if not find_spec(tracker):
            raise UserError(
                f"tracking: {tracker} is not installed. Run `pip install {tracker}`, or remove it from `tracking`."
            )
    check_phase_lengths(job_config.jobs, summaries)
    preflight.check_disk()
    preflight.check_memory()
    if hardware.uses_gpus:
        from cpift.models.gpu_check import check_gpus_are_usable

        check_gpus_are_usable(hardware.cluster, job_config.gpu_model)
    check_metrics(tasks.values(), job_config.metrics.get_judge_with_secrets())


def _estimate_flops(hardware: Hardware) -> float:
    """Return the expected training throughput in FLOP/s, of one GPU or else of all CPUs together."""
    if hardware.uses_gpus:
        return _TYPICAL_GPU_FLOPS
    from cpift.models.runtime import measure_matmul_flops

    return _CPU_MATMUL_UTILIZATION * hardware.cpus * measure_matmul_flops()
