"""SLERP fusion: transplant the cores, and interpolate all other elements spherically.

For each tensor, b and t are the vectors of non-core elements in the backbone and in a probe, and Ω is their angle.
"""

import math
from collections import deque
from collections.abc import Iterable
from itertools import product
from threading import Lock
from typing import NamedTuple

import numpy as np

from cpift.checkpoint.manifest import Block
from cpift.checkpoint.safetensors_io import Array
from cpift.config.merge_job import MergeOptions
from cpift.cores import kernels
from cpift.cores.selection import describe_non_finite_tensor
from cpift.errors import UserError
from cpift.merging.base import LinearizedBlock, MergeInputs, MergeMethod, compute_weighted_sum
from cpift.merging.core_transplant import CoreMasks
from cpift.utils.parallel import map_in_threads
from cpift.utils.parquet import Row


def compute_angle(backbone_squared_norm: float, dot_product: float, probe_squared_norm: float) -> float:
    """Return the angle in radians between the backbone and probe vectors, or 0 if either vector is zero."""
    if not (backbone_squared_norm and probe_squared_norm):
        return 0.0
    cosine = dot_product / math.sqrt(backbone_squared_norm) / math.sqrt(probe_squared_norm)
    return math.acos(max(-1.0, min(1.0, cosine)))


def compute_slerp_coefficients(angle: float, omega: float, epsilon: float) -> tuple[float, float]:
    """Return α and β in SLERP(b, t, ω) = α·b + β·t. Interpolation is linear if sin(`angle`) < `epsilon`."""
    if math.sin(angle) < epsilon:
        return 1 - omega, omega
    return math.sin((1 - omega) * angle) / math.sin(angle), math.sin(omega * angle) / math.sin(angle)


class _Statistics(NamedTuple):
    """One task's dot products over the non-core elements of a block or tensor, and its core element counts."""

    backbone_squared_norm: float
    dot_product: float
    probe_squared_norm: float
    core_count: int
    shared_count: int


def _sum_statistics(parts: Iterable[_Statistics]) -> _Statistics:
    return _Statistics(*map(sum, zip(_Statistics(0, 0, 0, 0, 0), *parts, strict=True)))


class Slerp(MergeMethod):
    """Merges N probes tᵢ into the backbone b as b + Σ wᵢ·(SLERP(b, tᵢ, ω) − b), where the task weights wᵢ sum to 1.

    A tensor's angles are computed just before it is merged, so that the second read hits the page cache.
    """

    def __init__(self, inputs: MergeInputs, options: MergeOptions) -> None:
        super().__init__(inputs, options)
        self._backbone, self._cores, self._tasks = inputs.backbone, inputs.cores, sorted(inputs.cores)
        # A task inherited through `extends` has no probe. Its weight is 0, and its core comes from the backbone.
        self._probes = {task: inputs.probes.get(task, inputs.backbone) for task in self._tasks}
        raw_weights = {task: options.weights.get(task, 1.0) if task in inputs.probes else 0 for task in self._tasks}
        self._task_weights = {task: weight / sum(raw_weights.values()) for task, weight in raw_weights.items()}
        self._block_statistics: dict[Block, dict[str, _Statistics]] = {}
        self._tensor_statistics: dict[str, dict[str, _Statistics]] = {}
        self._tensor_locks = {info.name: Lock() for info in inputs.manifest.trainable_tensors}

    def _read_and_measure_block(self, block: Block) -> tuple[Array, dict[str, Array], CoreMasks]:
        """Store each task's statistics for `block`. Return the block's backbone values, probe values and masks."""
        core_masks, backbone = CoreMasks(self._cores, block), self._backbone.read_block(block)
        probes, statistics = {task: probe.read_block(block) for task, probe in self._probes.items()}, {}
        for task, values in probes.items():
            dot_products = kernels.compute_dot_products(
                kernels.to_kernel_operand(backbone), kernels.to_kernel_operand(values), core_masks.counts
            )
            if not all(map(math.isfinite, dot_products)):
                model = self._probes[task] if math.isfinite(dot_products[0]) else self._backbone
                raise UserError(describe_non_finite_tensor(block.tensor, model.directory))
            statistics[task] = _Statistics(
                *dot_products, core_masks.count_transplanted(task), core_masks.count_shared(task)
            )
        self._block_statistics[block] = statistics
        return backbone, probes, core_masks

    def _get_tensor_statistics(self, tensor: str) -> dict[str, _Statistics]:
        with self._tensor_locks[tensor]:
            if tensor not in self._tensor_statistics:
                blocks = list(self.inputs.manifest.tensors[tensor].iter_blocks())
                if unmeasured := [block for block in blocks if block not in self._block_statistics]:
                    deque(
                        map_in_threads(
                            self._read_and_measure_block, unmeasured, min(self.inputs.threads, len(unmeasured))
                        ),
                        maxlen=0,
                    )
                self._tensor_statistics[tensor] = {
                    task: _sum_statistics(self._block_statistics[block][task] for block in blocks)
                    for task in self._tasks
                }
        return self._tensor_statistics[tensor]

    def _compute_task_angle(self, tensor: str, task: str) -> float:
        return compute_angle(*self._get_tensor_statistics(tensor)[task][:3])

    def linearize_block(self, block: Block) -> LinearizedBlock:
        """Return the backbone with the cores transplanted as `start`, and the weighted mean delta as `slope`.

        All tasks thus share one coefficient β. Their exact coefficients differ by about (ωΩ)² / 6.
        """
        backbone, probes, core_masks = self._read_and_measure_block(block)
        slope = compute_weighted_sum(
            [(-1.0, backbone), *((weight, probes[task]) for task, weight in self._task_weights.items())], block.size
        )
        start = core_masks.transplant_cores(probes, backbone.astype(np.float32))
        return LinearizedBlock(start, slope, np.flatnonzero(core_masks.counts).astype(np.int32))

    def compute_slope_factors(self, tensor: str, omega: float) -> tuple[float, float]:
        coefficients = [self._compute_task_coefficients(tensor, task, omega) for task in self._task_weights]
        alpha, beta = np.dot(list(self._task_weights.values()), coefficients).tolist()
        return alpha + beta, beta

    def _compute_task_coefficients(self, tensor: str, task: str, omega: float) -> tuple[float, float]:
        return compute_slerp_coefficients(self._compute_task_angle(tensor, task), omega, self.options.epsilon)

    def merge_block(self, block: Block, omega: float) -> Array:
        """Return b + Σ wᵢ·(SLERP(b, tᵢ, ω) − b) for `block`, with the cores transplanted."""
        probes = {task: self._probes[task].read_block(block) for task in self._tasks}
        backbone_factor, terms = 1.0, []
        for task, weight in self._task_weights.items():
            alpha, beta = self._compute_task_coefficients(block.tensor, task, omega)
            backbone_factor += weight * (alpha - 1)
            terms.append((weight * beta, probes[task]))
        fused = compute_weighted_sum([(backbone_factor, self._backbone.read_block(block)), *terms], block.size)
        return CoreMasks(self._cores, block).transplant_cores(probes, fused)

    def build_table(self, omega: float) -> list[Row]:
        rows = []
        for tensor, task in product((info.name for info in self.inputs.manifest.trainable_tensors), self._tasks):
            statistics = self._get_tensor_statistics(tensor)[task]
            alpha, beta = self._compute_task_coefficients(tensor, task, omega)
            rows.append(
                {
                    "tensor": tensor,
                    "task": task,
                    "omega": float(omega),
                    "weight": self._task_weights[task],
                    "angle": self._compute_task_angle(tensor, task),
                    "backbone_coefficient": float(alpha),
                    "probe_coefficient": float(beta),
                    "transplanted": statistics.core_count,
                    "contested": statistics.shared_count,
                }
            )
        return rows
