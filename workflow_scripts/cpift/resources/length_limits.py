"""Determine the maximum example length of a task's token tables, and check each phase's `max_length`."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cpift.config import SPLITS
from cpift.config.phase_defaults import UNLIMITED_LENGTH, MaxLength, get_length_bound
from cpift.data.lengths import MAX_LOST_FRACTION, LengthPolicy
from cpift.errors import UserError
from cpift.resources.estimator import ResourceEstimator, Summaries
from cpift.resources.model_dimensions import ModelDimensions
from cpift.resources.workload import Hardware, Workload

_LENGTH_STEP = 256  # memory-based length limits are multiples of this


def resolve_max_length(
    max_length: MaxLength, max_positions: int | None, memory_length: int
) -> tuple[int, LengthPolicy]:
    """Return the token limit and its policy. An explicit `max_length` is not lowered to `memory_length`."""
    is_explicit, limit = max_length != "auto", get_length_bound(max_length)
    policy = LengthPolicy("config", is_explicit)
    if max_positions and max_positions <= limit:
        limit, policy = max_positions, LengthPolicy("model", is_explicit)
    if not is_explicit and memory_length < limit:
        limit, policy = memory_length, LengthPolicy("memory", is_explicit)
    return limit, policy


def find_memory_length_limit(hardware: Hardware, model: ModelDimensions, jobs: Sequence[Workload]) -> int:
    """Return the longest example, in tokens, with which each of `jobs` fits in the memory of `hardware`.

    Return UNLIMITED_LENGTH if even short examples do not fit: length is not the cause, and preflight reports the error.
    """

    def exceeds_memory(length: int) -> bool:
        counts = {"kept": 1, "longest": length, "tokens": length, "supervised_tokens": length}
        estimator = ResourceEstimator(hardware, model, {"": {"splits": dict.fromkeys(SPLITS, counts)}})
        requests = [estimator.estimate_request(replace(job, tasks={split: [""] for split in SPLITS})) for job in jobs]
        if hardware.uses_gpus:
            return any(request.gpu_bytes > estimator.usable_gpu_bytes for request in requests)
        return any(request.host_bytes > (hardware.node_bytes or request.host_bytes) for request in requests)

    lengths = range(_LENGTH_STEP, UNLIMITED_LENGTH + 1, _LENGTH_STEP)
    return _LENGTH_STEP * bisect_left(lengths, True, key=exceeds_memory) or UNLIMITED_LENGTH


def check_phase_lengths(jobs: Iterable[Workload], summaries: Summaries) -> None:
    """Raise UserError if a training job's `max_length` would drop too many rows of a task's table."""
    for job in jobs:
        if not job.training:
            continue
        for task in job.training.passes:
            required_length = summaries.get(task, {}).get("required_length", 0)
            if job.training.max_length < required_length:
                raise UserError(
                    f"{job.title}: `max_length: {job.training.max_length}` would drop over {MAX_LOST_FRACTION:.0%} "
                    f"of the training rows of task {task!r}. Raise it to at least {required_length}, or remove it."
                )
