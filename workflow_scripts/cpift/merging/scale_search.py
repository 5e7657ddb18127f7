"""An in-memory approximation of a merge, so that the search for the scale ω reads each probe only once."""

import ml_dtypes

from cpift.checkpoint.manifest import Block
from cpift.checkpoint.safetensors_io import Array
from cpift.merging.base import LinearizedBlock, MergeMethod, compute_weighted_sum
from cpift.utils.parallel import map_in_threads


class ScaleSearchCache:
    """Caches every LinearizedBlock of a merge method, and evaluates them at any scale."""

    def __init__(self, method: MergeMethod) -> None:
        def linearize_in_bf16(block: Block) -> tuple[Block, LinearizedBlock]:
            linearized = method.linearize_block(block)
            # Stored separately from `start`, a bf16 slope keeps three significant digits even where it is tiny relative
            # to the weight.
            return block, linearized._replace(slope=linearized.slope.astype(ml_dtypes.bfloat16))

        self._method = method
        self._linearized_blocks = dict(
            map_in_threads(linearize_in_bf16, method.inputs.manifest.iter_blocks(), method.inputs.threads)
        )

    def merge_block(self, block: Block, omega: float) -> Array:
        start, slope, fixed_offsets = self._linearized_blocks[block]
        terms = zip(self._method.compute_slope_factors(block.tensor, omega), (start, slope), strict=True)
        values = compute_weighted_sum(terms, block.size)
        values[fixed_offsets] = start[fixed_offsets]
        return values
