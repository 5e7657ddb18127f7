"""Callbacks for a rule's `threads`, `resources`, `group` and `params`, based on the resource estimator."""

import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil
from pathlib import Path, PurePath
from typing import Any

import cpift
from cpift.cache.job_spec import flatten_paths, get_work_directory
from cpift.checkpoint.manifest import MANIFEST_FILE
from cpift.config import SPLITS, Config
from cpift.config.job_config import JobConfig, ResourceClass
from cpift.execution.oom_retry import count_oom_escalations
from cpift.resources.estimator import RUNTIME_MARGIN_MINUTES, ResourceEstimator, ResourceRequest
from cpift.resources.hardware import parse_gpu_count
from cpift.resources.model_dimensions import ModelDimensions
from cpift.resources.workload import DescribesWorkload, Hardware, Workload
from cpift.snakemake_integration.internals import SnakemakeInternals
from cpift.snakemake_integration.job_graph import Job, JobGraph
from cpift.utils.files import find_files, read_json

# The `shell` of every rule.
RUN_STEP = "exec {params.launch} {input.job_spec:q} --log={log:q}"
BASE_MODEL = ".cpift/base"
TRAINING_JOBS = "training_jobs"  # Each training job uses 1 of this resource, whose limit caps concurrent training.
GROUP_SLOT = "turn"  # A Slurm allocation has 1 of this resource, so the jobs of a group run sequentially.
_PLAIN_TEXT_SUFFIXES = ".jsonl", ".json", ".csv", ".tsv", ".txt"
_MAX_GROUPED_JOB_MINUTES = 5
_GROUP_RUNTIME_MARGIN_MINUTES = 2  # Below RUNTIME_MARGIN_MINUTES, because Snakemake sums the runtimes in a group.


@lru_cache(maxsize=4096)
def _load_cached(load: Callable[[Path], Any], path: Path, _mtime_ns: int) -> Any:
    return load(path)


def _load_or_default(load: Callable[[Path], Any], path: Path, default: Any = None) -> Any:
    """Return `load(path)`, cached until the file changes, or `default` if the file is missing or corrupt."""
    try:
        return _load_cached(load, path, path.stat().st_mtime_ns)
    except FileNotFoundError, NotADirectoryError, ValueError:  # A corrupt input is rebuilt before its job starts.
        return default


def _load_dimensions(manifest_path: Path) -> ModelDimensions:
    return ModelDimensions.load(manifest_path.parent)


@dataclass(eq=False)
class RuleResources:
    """Estimates each job's resources. Snakemake calls the callbacks again once the job's inputs exist and have sizes.

    Snakemake passes the callbacks' arguments by name. `rulename` is the rule's workflow name; see `internals.py`.
    """

    config: Config
    internals: SnakemakeInternals
    job_graph: JobGraph
    get_hardware: Callable[[], Hardware]

    def __post_init__(self) -> None:
        self._workloads: dict[Job, Workload] = {}
        self._group_sizes: dict[Job, int] = {}  # the maximum number of jobs in each job's Slurm allocation

    @property
    def hardware(self) -> Hardware:
        return self.get_hardware()

    def describe_workload(self, job: Job) -> Workload:
        """Return the estimator's input for `job`, derived from its rule's inputs and completed by its job config."""
        config, resource_class = self.config, job.config.resource_class
        inputs, evaluation = [PurePath(path) for path in flatten_paths(job.inputs)], config.evaluation
        workload = Workload(
            title=job.title,
            work=resource_class,
            fp32=config.precision == "fp32",
            tasks={split: sorted({p.parent.name for p in inputs if p.name == f"{split}.parquet"}) for split in SPLITS},
            row_limits={"validation": evaluation.max_validation_examples, "test": evaluation.max_test_examples},
            models_read=2 + len(job.inputs.get("probes", ())),
            source_bytes=self._estimate_source_bytes(job) if resource_class == "data" else 0,
            replaces=all((config.output_directory / path).exists() for path in flatten_paths(job.outputs)),
        )
        if isinstance(job.config, DescribesWorkload):
            return job.config.describe_workload(workload, config)
        return workload

    def _estimate_source_bytes(self, job: Job) -> int:
        """Return the size of the job's source text. Formats other than plain text count three times their size."""
        root = self.config.output_directory
        files = [file for files in job.config.get_user_files().values() for file in files]
        files += [file for path in flatten_paths(job.inputs) if path != BASE_MODEL for file in find_files(root / path)]
        return sum(f.stat().st_size * (1 if f.suffix in _PLAIN_TEXT_SUFFIXES else 3) for f in files if f.exists())

    def _find_job(self, rulename: str, wildcards: Any) -> Job:
        return self.job_graph.find_job(self.internals.declared_names[rulename], wildcards)

    def _estimate_request(self, job: Job, concurrent_job_count: int = 1) -> ResourceRequest:
        root = self.config.output_directory
        # The workloads of data and benchmark jobs are not cached: a download may have finished since the last call.
        cached = self._workloads.get(job)
        if not cached or cached.work == "data" or cached.benchmark_tokens is not None:
            self._workloads[job] = self.describe_workload(job)
        workload = self._workloads[job]
        runs_model = workload.work in ("training", "inference")
        task_names = {task for tasks in workload.tasks.values() for task in tasks if runs_model}
        summaries = {
            task: summary
            for task in task_names
            if (summary := _load_or_default(read_json, root / "data" / task / "summary.json"))
        }
        manifest_path = root / str(job.inputs.get("base", BASE_MODEL)) / MANIFEST_FILE
        dimensions = _load_or_default(_load_dimensions, manifest_path, ModelDimensions())
        oom_escalation_count = count_oom_escalations(get_work_directory(root, job.name)) if workload.training else 0
        estimator = ResourceEstimator(self.hardware, dimensions, summaries)
        request = estimator.estimate_request(workload, concurrent_job_count, oom_escalation_count)
        limits = self.hardware.rule_limits.get(job.rule)
        return replace(request, cpus=min(request.cpus, limits.node_cpus)) if limits and limits.node_cpus else request

    def _get_max_minutes(self, rule: str) -> int:
        limits = self.hardware.rule_limits.get(rule)
        return limits.minutes if limits and limits.minutes else self.hardware.longest_minutes

    def estimate_threads(self, concurrent_job_count: int = 1) -> Callable[[Any, str], int]:
        """Return a `threads` callback. On one machine, it divides the CPUs among `concurrent_job_count` jobs."""
        return lambda wildcards, rulename: (
            self._estimate_request(self._find_job(rulename, wildcards), concurrent_job_count).cpus
        )

    def estimate_gpus(self, wildcards: Any, rulename: str) -> int | None:
        """Return the job's GPU count, or None if it spans nodes: Slurm spreads `gpu` unevenly, so `gres` is used."""
        request = self._estimate_request(self._find_job(rulename, wildcards))
        return request.gpus if request.nodes == 1 else None

    def estimate_memory(self, wildcards: Any, rulename: str, attempt: int) -> int:
        """Return the job's host memory in MiB. Each retry adds 50% of the estimate, up to the memory of a node."""
        job = self._find_job(rulename, wildcards)
        estimated_bytes = self._estimate_request(job).host_bytes
        attempt_bytes = estimated_bytes * (1 + attempt) / 2
        node_bytes = self.hardware.rule_limits.get(job.rule, self.hardware).node_bytes
        return ceil(min(attempt_bytes, max(estimated_bytes, node_bytes or attempt_bytes)) / 2**20)

    def estimate_runtime(self, wildcards: Any, rulename: str, attempt: int) -> int:
        """Return the job's time limit in minutes, doubled on each retry.

        Snakemake sums the runtimes in a group, so a grouped job gets at most its fraction of the partition's limit.
        """
        job = self._find_job(rulename, wildcards)
        minutes, group_size = self._estimate_request(job).minutes, self._group_sizes.get(job, 1)
        minutes += _GROUP_RUNTIME_MARGIN_MINUTES - RUNTIME_MARGIN_MINUTES if group_size > 1 else 0
        return min(minutes << (attempt - 1), self._get_max_minutes(job.rule) // group_size)

    def assign_group(self, rule: str, group: str, max_connected_jobs: int = 1) -> Callable[[Any], str | None]:
        """Return a `group` callback that puts the short cluster jobs of `rule` in `group`, to share one allocation.

        Such jobs would otherwise wait in the queue for longer than they run. Snakemake joins the jobs of a group that
        depend on each other; `max_connected_jobs` is an upper bound on their number.
        """

        def get_group(wildcards: Any) -> str | None:
            job = self.job_graph.find_job(rule, wildcards)
            if job not in self._group_sizes and self.internals.on_cluster:
                max_size = max_connected_jobs * self.internals.get_group_size(group)
                is_short = self._estimate_request(job).minutes <= RUNTIME_MARGIN_MINUTES + _MAX_GROUPED_JOB_MINUTES
                fits_time_limit = _GROUP_RUNTIME_MARGIN_MINUTES * max_size <= self._get_max_minutes(rule)
                self._group_sizes[job] = max_size if is_short and fits_time_limit else 1
            return group if self._group_sizes.get(job, 1) > 1 else None

        return get_group

    def _get_group_slot(self, wildcards: Any, rulename: str) -> int | None:
        return 1 if self._group_sizes.get(self._find_job(rulename, wildcards), 1) > 1 else None

    def build_resources(self, config_class: type[JobConfig]) -> dict[str, Any]:
        """Return a rule's `resources`, except `gpu`, for the step whose job config is a `config_class`."""
        resource_class = config_class.resource_class
        scheduler_resources = {} if resource_class == "local" else self._get_scheduler_resources(resource_class)
        return scheduler_resources | {"mem_mb": self.estimate_memory, "runtime": self.estimate_runtime}

    def _get_scheduler_resources(self, resource_class: ResourceClass) -> dict[str, Any]:
        gpu_model, partition = self.config.resources.gpu_model, self.config.resources.gpu_partition
        runs_model = resource_class in ("training", "inference")
        getters: dict[str, Callable[[ResourceRequest], Any]] = {
            "cpus_per_task": lambda request: request.cpus,
            "nodes": lambda request: request.nodes,
        }
        if runs_model:
            getters["gpu_model"] = lambda request: gpu_model if request.gpus and request.nodes == 1 else None
        if resource_class == "training" and self.config.resources.nodes > 1:
            gres_prefix = f"gpu:{gpu_model}" if gpu_model else "gpu"
            getters["gres"] = lambda request: f"{gres_prefix}:{request.gpus}" if request.gpus else None
            getters |= {"mpi": lambda _: "srun", "tasks": lambda request: request.nodes, "tasks_per_gpu": lambda _: 0}

        def bind_cluster_callback(get_value: Callable[[ResourceRequest], Any]) -> Callable[[Any, str], Any]:
            return lambda wildcards, rulename: (
                get_value(self._estimate_request(self._find_job(rulename, wildcards)))
                if self.internals.on_cluster
                else None
            )

        resources: dict[str, Any] = {name: bind_cluster_callback(getter) for name, getter in getters.items()}
        if partition and runs_model:
            resources["slurm_partition"] = partition  # Not a callback: estimates depend on the partition's limits.
        if resource_class == "training":
            resources[TRAINING_JOBS] = lambda wildcards, rulename: 1
        return resources | {GROUP_SLOT: self._get_group_slot}

    def bind_launch_command(self, config_class: type[JobConfig]) -> Callable[..., str]:
        """Return a `params` callback for the launcher's command line, built from the resources after user overrides.

        The callback takes `input` because Snakemake does not track such params, so a changed command reruns nothing.
        """
        return lambda wildcards, input, threads, resources: self._build_command(config_class, threads, resources)

    def _build_command(self, config_class: type[JobConfig], threads: int, resources: Any) -> str:
        step, resource_class = config_class.__module__.removeprefix("cpift.steps."), config_class.resource_class
        on_cluster, is_training = self.internals.on_cluster, resource_class == "training"
        gpu_count = int(resources.get("gpu") or parse_gpu_count(str(resources.get("gres", ""))))
        if on_cluster and is_training and self.hardware.uses_gpus and self.hardware.nodes > 1 and not gpu_count:
            sys.exit(
                f"gres: a multi-node job requests its GPUs through `gres`, so it cannot be {resources.get('gres')!r}. "
                "Remove the override, or set `resources.nodes: 1`."
            )
        conda_python = ["env", f"PYTHONPATH={Path(cpift.__file__).parents[1]}", "python"]
        command = conda_python if self.internals.uses_conda else [sys.executable]
        command += ["-P", "-m", "cpift.execution.launcher", f"--device={self.config.device}"]
        command += [f"--threads={resources.get('cpus_per_task', threads) if on_cluster else threads}"]
        command += [f"--gpus={ {'training': gpu_count, 'inference': min(1, gpu_count)}.get(resource_class, 0) }"]
        command += [f"--nodes={resources.get('nodes', 1) if is_training else 1}"]
        flags = {"--cluster": on_cluster, "--online": resource_class == "local", "--trains": is_training}
        return shlex.join([*command, *(flag for flag, is_set in flags.items() if is_set), step])
