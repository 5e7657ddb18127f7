"""Task arithmetic and plain weight averaging."""

import numpy as np

from cpift.checkpoint.manifest import Block
from cpift.checkpoint.safetensors_io import Array
from cpift.merging.base import LinearizedBlock, MergeMethod, compute_weighted_sum


class TaskArithmetic(MergeMethod):
    """Merges as origin + ω · mean(probe − origin). At ω = 1 this is the average of the probes."""

    def merge_block(self, block: Block, omega: float) -> Array:
        origin, terms = self._read_origin_and_terms(block)
        return compute_weighted_sum([(1.0, origin), *((omega * factor, delta) for factor, delta in terms)], block.size)

    def linearize_block(self, block: Block) -> LinearizedBlock:
        origin, terms = self._read_origin_and_terms(block)
        return LinearizedBlock(origin, compute_weighted_sum(terms, block.size), np.empty(0, np.int32))

    def _read_origin_and_terms(self, block: Block) -> tuple[Array, list[tuple[float, Array]]]:
        origin = self.inputs.backbone.read_block(block).astype(np.float32)
        deltas = {
            task: probe.read_block(block).astype(np.float32) - origin for task, probe in self.inputs.probes.items()
        }
        return origin, self.compute_weighted_terms(block, deltas)

    def compute_weighted_terms(self, block: Block, deltas: dict[str, Array]) -> list[tuple[float, Array]]:
        """Return the (factor, array) pairs whose weighted sum is the merged delta. Subclasses override this."""
        return [(1 / len(deltas), delta) for delta in deltas.values()]
