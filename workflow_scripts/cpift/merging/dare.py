"""DARE merging (Yu et al. 2024)."""

import numpy as np

from cpift.checkpoint.manifest import Block
from cpift.checkpoint.safetensors_io import Array
from cpift.merging.task_arithmetic import TaskArithmetic
from cpift.utils.seeding import derive_seed


class Dare(TaskArithmetic):
    """Keeps each element of a task's delta with probability `density`, and rescales it by 1 / `density`."""

    def sample_keep_mask(self, task: str, block: Block) -> Array:
        generator = np.random.default_rng(derive_seed(self.options.seed, "dare", task, block.tensor, block.start))
        return generator.random(block.size, np.float32) < self.options.density

    def compute_weighted_terms(self, block: Block, deltas: dict[str, Array]) -> list[tuple[float, Array]]:
        factor = 1 / len(deltas) / self.options.density
        return [(factor, delta * self.sample_keep_mask(task, block)) for task, delta in deltas.items()]
