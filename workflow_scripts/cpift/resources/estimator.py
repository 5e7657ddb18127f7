"""Estimate each job's CPUs, GPUs, memory, disk and runtime. Rules request these amounts, and `check` prints them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from cpift.config.phase_defaults import SHORT_ANSWER_TOKENS, UNLIMITED_LENGTH, compute_small_task_repeats
from cpift.resources import constants, memory
from cpift.resources.memory import InferencePlan, TrainingMemoryInputs
from cpift.resources.model_dimensions import ModelDimensions
from cpift.resources.workload import Hardware, Workload

Summaries = Mapping[str, Mapping[str, Any]]  # `summary.json` of each task that has been preprocessed

# Deliberately low throughputs: finishing early costs nothing, but a job that times out must queue again.
_GPU_FLOPS, _CPU_FLOPS = 5e13, 2e10
_GENERATION_SLOWDOWN = 10
_LAYERWISE_SLOWDOWN = 3  # a layer-wise merge computes its Gram matrices in fp32
_MAX_SOLVER_STEPS = 100  # each step costs about a forward pass of hidden_size tokens
_SVD_STEPS = 15  # for adapter export; each step costs about a forward pass of `export.rank` tokens
_SCALE_SEARCH_POINTS = 7
_SOURCE_BYTES_PER_SECOND = 2e5
_TYPICAL_GENERATION_SLOWDOWN, _TYPICAL_SOLVER_STEPS, _TYPICAL_DISK_BYTES_PER_SECOND, _STARTUP_SECONDS = 2, 30, 1e9, 3
PROCESS_BYTES = 3 * constants.GIB // 2
GPU_PROCESS_BYTES = 3 * constants.GIB  # includes the CUDA libraries and the compiler
_TOKEN_BYTES = 16
_MIN_MULTITHREADED_PARAMETERS = 5_000_000
_CLUSTER_CPUS = 4
_ASSUMED_LENGTH = 1024  # for `max_length: auto`, until the data has been preprocessed
RUNTIME_MARGIN_MINUTES = 10  # added to every request, to allow for a slow startup


@dataclass(frozen=True)
class ResourceRequest:
    cpus: int
    gpus: int  # per node
    nodes: int
    gpu_bytes: int  # peak memory per GPU; 0 for a CPU job
    host_bytes: int  # per node
    minutes: int  # total runtime, which may exceed the time limit of one submission
    result_bytes: int
    scratch_bytes: int  # temporary disk space, freed when the job ends


@dataclass(frozen=True)
class ResourceEstimator:
    hardware: Hardware
    model: ModelDimensions
    summaries: Summaries

    def estimate_request(
        self, job: Workload, concurrent_job_count: int = 1, oom_escalation_count: int = 0
    ) -> ResourceRequest:
        """Return the resources to request for `job`.

        `concurrent_job_count` jobs share the local CPUs. `oom_escalation_count` is the number of times that the job ran
        out of GPU memory even with its smallest micro-batches; each time doubles its GPUs.
        """
        nodes = self.hardware.nodes if job.training else 1
        gpus = self._choose_gpu_count(job, oom_escalation_count)
        used_gpus = gpus * self.hardware.uses_gpus
        host_bytes = self._estimate_host_bytes(job, gpus, nodes)
        cpus = self._choose_cpu_count(job, used_gpus, host_bytes, concurrent_job_count)
        seconds = self._estimate_max_seconds(job, nodes * (used_gpus * _GPU_FLOPS or cpus * _CPU_FLOPS))
        result_bytes = self.model.parameter_count * (
            job.result_bytes + job.result_copies * self.model.stored_element_bytes
        )
        result_bytes += 4 * job.result_rank * self.model.layer_matrix_dim_sum * self.model.layer_count
        gpu_bytes = self.estimate_gpu_bytes(job, gpus * nodes) if used_gpus else 0
        scratch_bytes, minutes = self._estimate_scratch_bytes(job, seconds), ceil(RUNTIME_MARGIN_MINUTES + seconds / 60)
        return ResourceRequest(cpus, gpus, nodes, gpu_bytes, host_bytes, minutes, int(result_bytes), scratch_bytes)

    @property
    def usable_gpu_bytes(self) -> int:
        return constants.get_usable_gpu_bytes(self.hardware.gpu_bytes)

    def _choose_gpu_count(self, job: Workload, oom_escalation_count: int) -> int:
        hardware = self.hardware
        if job.work not in ("training", "inference"):
            return 0
        if hardware.asked_gpus is not None:
            return hardware.asked_gpus if job.training else min(1, hardware.asked_gpus)
        if not (hardware.uses_gpus and job.training):
            return int(hardware.uses_gpus)
        counts = [1 << power for power in range(hardware.node_gpus.bit_length())]
        sufficient_counts = (
            gpus for gpus in counts if self.estimate_gpu_bytes(job, gpus * hardware.nodes) <= self.usable_gpu_bytes
        )
        # Only out-of-memory errors add GPUs. After any other failure, a larger request would just queue for longer.
        return min(hardware.node_gpus, next(sufficient_counts, hardware.node_gpus) << oom_escalation_count)

    def estimate_gpu_bytes(self, job: Workload, world_size: int) -> int:
        if job.training:
            return memory.plan_training(
                self.model, self._build_training_memory_inputs(job, world_size), self.usable_gpu_bytes
            ).peak_bytes
        if job.fits:
            return memory.estimate_layerwise_merge_bytes(
                self.model, memory.count_resident_probes(self.model, job.models_read, self.usable_gpu_bytes)
            )
        return self._plan_inference(job).peak_bytes

    def _get_element_bytes(self, job: Workload) -> int:
        return 4 if job.fp32 or self.model.needs_fp32 else 2

    def _build_training_memory_inputs(self, job: Workload, world_size: int) -> TrainingMemoryInputs:
        assert job.training
        counts, limit = self._get_split_counts(job, "train"), job.training.max_length
        default_length = _ASSUMED_LENGTH if limit == UNLIMITED_LENGTH else limit
        max_length = min(limit, max((stats["longest"] for stats in counts), default=default_length))
        mean_length = (
            sum(stats["tokens"] for stats in counts) / max(1, sum(stats["kept"] for stats in counts)) or max_length
        )
        frozen_element_count = int(job.training.frozen_share * self.model.parameter_count)
        return TrainingMemoryInputs(
            world_size,
            self._get_element_bytes(job),
            job.training.batch_size,
            max_length,
            mean_length,
            frozen_element_count,
            job.training.lora,
        )

    def _plan_inference(self, job: Workload) -> InferencePlan:
        counts = [
            (stats, limit) for split, limit in job.row_limits.items() for stats in self._get_split_counts(job, split)
        ]
        max_length = max((stats["longest"] for stats, _ in counts), default=1)
        generation_count = (
            0 if job.searches else sum(min(stats.get("turns", stats["kept"]), limit) for stats, limit in counts)
        )
        if job.retention:
            generation_count = 2 * job.retention.examples
            max_length = self._count_sampled_tokens(job) // job.retention.examples
        return memory.plan_inference(
            self.model, self._get_element_bytes(job), max_length, generation_count, self.usable_gpu_bytes
        )

    def _choose_cpu_count(self, job: Workload, used_gpus: int, host_bytes: int, concurrent_job_count: int) -> int:
        hardware, resource_class = self.hardware, job.work
        if hardware.cluster:
            return 1 if resource_class == "local" else _CLUSTER_CPUS * max(1, used_gpus)
        if used_gpus:  # leave enough CPUs for the jobs on the other GPUs
            return max(1, min(4, hardware.cpus // hardware.node_gpus) * used_gpus)
        if resource_class == "local" or self.model.parameter_count < _MIN_MULTITHREADED_PARAMETERS:
            return 1
        # Concurrent jobs use the CPUs more efficiently than the threads of one job do.
        if resource_class == "training" and hardware.node_bytes:
            concurrent_job_count = min(concurrent_job_count, hardware.node_bytes // host_bytes)
        # Model jobs get at least two threads: a second thread is nearly as efficient as a second job, and helps when
        # the job runs alone.
        min_cpus = min(hardware.cpus, 2) if resource_class in ("training", "inference") else 1
        return max(min_cpus, hardware.cpus // max(1, concurrent_job_count))

    def _estimate_host_bytes(self, job: Workload, gpus: int, nodes: int) -> int:
        model, world_size, used_gpus = self.model, max(1, gpus), gpus and self.hardware.uses_gpus
        if job.work not in ("training", "inference"):
            export_bytes = (
                3 * 4 * model.max_tensor_numel + 8 * job.result_rank * model.layer_matrix_dim_sum * model.layer_count
            )
            return PROCESS_BYTES + _TOKEN_BYTES * job.source_bytes + job.exports * export_bytes
        # Weights and checkpoints are transferred one tensor at a time, and two consecutive tensors are in memory at
        # once.
        data_bytes = (
            5 if job.fits or (job.training and not job.training.lora) else 1 + self._get_element_bytes(job)
        ) * model.top_two_tensor_numel
        data_bytes += _TOKEN_BYTES * sum(stats["tokens"] for stats in self._get_split_counts(job, "train"))
        data_bytes += memory.estimate_scale_search_bytes(model) if job.searches else 0
        data_bytes += memory.estimate_hidden_state_bytes(model, self._count_calibration_tokens(job))
        if job.fits:
            reused_bytes = memory.estimate_reused_activation_bytes(model, self._count_calibration_tokens(job))
            data_bytes += 0 if used_gpus else min(reused_bytes, constants.CPU_WORKING_BYTES)
            # The estimate is doubled on a CPU, whose allocator does not release freed memory.
            return (
                GPU_PROCESS_BYTES + data_bytes + (0 if used_gpus else 2 * memory.estimate_layerwise_merge_bytes(model))
            )
        if used_gpus:
            offloaded_parameters = (
                0 if job.training else self._plan_inference(job).offloaded_layer_count * model.layer_parameters
            )
            return world_size * (GPU_PROCESS_BYTES + data_bytes + offloaded_parameters * self._get_element_bytes(job))
        state_bytes, working_bytes = 4 * model.parameter_count, constants.get_cpu_working_bytes(model.parameter_count)
        if job.training:
            load = self._build_training_memory_inputs(job, world_size * nodes)
            state_bytes, working_bytes = (
                memory.estimate_training_state_bytes(model, load),
                max(working_bytes, self._get_activation_bytes(load)),
            )
        weight_copy_bytes = min(constants.MAX_CPU_WEIGHT_COPY_BYTES, 4 * model.parameter_count)
        return world_size * (PROCESS_BYTES + data_bytes + state_bytes + working_bytes + weight_copy_bytes)

    def _get_activation_bytes(self, load: TrainingMemoryInputs) -> int:
        """Return the memory that the longest example adds to the smallest training plan in fp32, as on a CPU."""
        longest, empty = (replace(load, element_bytes=4, max_length=length) for length in (load.max_length, 0))
        return (
            memory.plan_training(self.model, longest, 0).peak_bytes
            - memory.plan_training(self.model, empty, 0).peak_bytes
        )

    def _estimate_forward_tokens(self, job: Workload, is_worst_case: bool) -> float:
        """Return the job's total compute, as an equivalent number of tokens in forward passes."""
        held_out_tokens = (job.benchmark_tokens or 0) + sum(
            _estimate_sample_tokens(stats, limit)
            for split, limit in job.row_limits.items()
            for stats in self._get_split_counts(job, split)
        )
        passes_per_token = (
            _SCALE_SEARCH_POINTS
            if job.searches
            else _GENERATION_SLOWDOWN
            if is_worst_case
            else _TYPICAL_GENERATION_SLOWDOWN
        )
        calibration_tokens = (
            3
            * constants.CALIBRATION_COST
            * self._count_calibration_tokens(job)
            * (_LAYERWISE_SLOWDOWN if is_worst_case else 1)
        )
        solver_tokens = (
            job.fits * (_MAX_SOLVER_STEPS if is_worst_case else _TYPICAL_SOLVER_STEPS) * self.model.hidden_size
        )
        return (
            (held_out_tokens + (not job.fits) * self._count_sampled_tokens(job)) * passes_per_token
            + 3 * self.estimate_training_count(job)
            + calibration_tokens
            + solver_tokens
            + job.exports * _SVD_STEPS * job.result_rank
        )

    def _estimate_max_seconds(self, job: Workload, flops: float) -> float:
        if job.work == "data":
            return job.source_bytes / _SOURCE_BYTES_PER_SECOND
        # Disk traffic, in fp32 copies of the model. Training writes several checkpoints, and other jobs read each input
        # up to three times.
        transferred_model_count = 12 if job.training else 3 * job.models_read
        return self.model.parameter_count * (
            4 * transferred_model_count / constants.DISK_BYTES_PER_SECOND
            + 2 * self._estimate_forward_tokens(job, True) / flops
        )

    def estimate_expected_seconds(self, job: Workload, flops: float) -> float:
        """Return the typical runtime of `job` at `flops` FLOP/s. The requested runtime is a worst case instead."""
        if job.work not in ("training", "inference"):
            return 0 if self.hardware.uses_gpus else _STARTUP_SECONDS / 3
        load_seconds_per_parameter = 4 * job.models_read / _TYPICAL_DISK_BYTES_PER_SECOND
        return _STARTUP_SECONDS + self.model.parameter_count * (
            load_seconds_per_parameter + 2 * self._estimate_forward_tokens(job, False) / flops
        )

    def _estimate_scratch_bytes(self, job: Workload, seconds: float) -> int:
        if not job.training:
            return 4 * self.model.parameter_count * job.fits  # a layer-wise merge saves each layer, to resume from
        steps = self.estimate_training_count(job, "kept") / job.training.batch_size
        saves = steps // job.training.save_every_steps + seconds // constants.MAX_SECONDS_BETWEEN_SAVES
        # A training checkpoint holds the weights and two AdamW moments. Every job saves one if it is interrupted.
        return int(
            self.model.count_trainable_parameters(job.training.lora)
            * (12 * min(2, 1 + saves) + 8 * job.training.keeps_best)
        )

    def estimate_training_count(self, job: Workload, unit: str = "tokens") -> float:
        """Return the number of tokens that `job` trains on, or the number of rows if `unit` is "kept"."""
        if not job.training:
            return 0
        total = 0.0
        for task, epochs in job.training.passes.items():
            counts = self.summaries[task]["splits"]["train"] if task in self.summaries else None
            if counts and counts["kept"]:
                has_short_answers = counts["supervised_tokens"] <= SHORT_ANSWER_TOKENS * counts["kept"]
                repeats = (
                    compute_small_task_repeats(counts["kept"])
                    if has_short_answers and job.training.repeats_small_task
                    else 1
                )
                total += epochs * repeats * counts[unit]
        return total

    def _count_calibration_tokens(self, job: Workload) -> int:
        if not (sample := job.calibration):
            return 0
        token_counts = (_estimate_sample_tokens(counts, sample.rows) for counts in self._get_split_counts(job, "train"))
        return self._count_sampled_tokens(job) + sum(
            min(tokens, sample.most_tokens or tokens) for tokens in token_counts
        )

    def _count_sampled_tokens(self, job: Workload) -> int:
        """Return an upper bound on the tokens in the base model's training samples, including their prompts."""
        if not job.retention:
            return 0
        return job.retention.examples * 2 * job.retention.resolve_max_new_tokens(self.model.hidden_size)

    def _get_split_counts(self, job: Workload, split: str) -> list[Mapping[str, int]]:
        """Return the row and token counts of `split` for each of the job's tasks that has been preprocessed."""
        return [self.summaries[task]["splits"][split] for task in job.tasks.get(split, ()) if task in self.summaries]


def _estimate_sample_tokens(counts: Mapping[str, int], row_count: int) -> int:
    """Return the expected number of tokens in a sample of `row_count` rows from a table with these `counts`."""
    return counts["tokens"] * min(counts["kept"], row_count) // max(counts["kept"], 1)
