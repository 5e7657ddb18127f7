"""TIES merging (Yadav et al. 2023)."""

import numpy as np

from cpift.checkpoint.manifest import Block
from cpift.checkpoint.safetensors_io import Array
from cpift.config.merge_job import MergeOptions
from cpift.cores.selection import Delta, compute_core_size
from cpift.merging.base import MergeInputs, compute_weighted_sum
from cpift.merging.task_arithmetic import TaskArithmetic


class Ties(TaskArithmetic):
    """Trims each delta to its largest elements, elects each element's sign, and averages the deltas that agree.

    Trimming keeps the fraction `density`, and all elements that tie with the smallest one kept. The elected sign is
    that of the sum of the trimmed deltas.
    """

    def __init__(self, inputs: MergeInputs, options: MergeOptions) -> None:
        super().__init__(inputs, options)
        keep_count = compute_core_size(options.density, 100 * inputs.manifest.parameter_count)
        self._cutoffs = {
            task: Delta(inputs.manifest, inputs.backbone, probe, inputs.threads).find_cutoff(keep_count)
            for task, probe in inputs.probes.items()
        }

    @property
    def max_scale(self) -> float:
        """The upper bound of the search for ω.

        The mean is only over the tasks that kept an element, so each delta is added in full well below ω = N.
        """
        return 2

    def compute_weighted_terms(self, block: Block, deltas: dict[str, Array]) -> list[tuple[float, Array]]:
        trimmed = [delta * (np.abs(delta) >= self._cutoffs[task].magnitude) for task, delta in deltas.items()]
        elected_sign = np.sign(compute_weighted_sum([(1.0, delta) for delta in trimmed], block.size))
        total, agreeing_counts = np.zeros(block.size, np.float32), np.zeros(block.size, np.float32)
        for delta in trimmed:
            agrees = delta * elected_sign > 0
            total += delta * agrees
            agreeing_counts += agrees
        return [(1.0, total / np.maximum(agreeing_counts, 1))]
