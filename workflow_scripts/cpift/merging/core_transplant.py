"""Core transplantation: every fusion method copies each task's core elements from that task's probe."""

from collections.abc import Mapping

import numpy as np

from cpift.checkpoint.manifest import Block
from cpift.checkpoint.safetensors_io import Array
from cpift.cores.selection import CoreMask


class CoreMasks:
    """The core elements of all tasks within one block."""

    def __init__(self, cores: Mapping[str, CoreMask], block: Block) -> None:
        self._offsets = {task: cores[task].get_offsets(block) for task in sorted(cores)}
        self.counts = np.zeros(block.size, np.uint16)  # for each element, the number of cores that contain it
        for offsets in self._offsets.values():
            self.counts[offsets] += 1

    def count_transplanted(self, task: str) -> int:
        return len(self._offsets[task])

    def count_shared(self, task: str) -> int:
        """Return the number of elements in the core of `task` that are also in another task's core."""
        return int(np.count_nonzero(self.counts[self._offsets[task]] > 1))

    def transplant_cores(self, probes: Mapping[str, Array], fused: Array) -> Array:
        """Overwrite the core elements of `fused` in place with the values in `probes`, and return `fused`.

        An element in one core gets that probe's value. An element in several cores gets the mean of those probes.
        """
        shared_offsets = np.unique(
            np.concatenate([offsets[self.counts[offsets] > 1] for offsets in self._offsets.values()])
        )
        sums = np.zeros(len(shared_offsets))
        for task, offsets in self._offsets.items():
            values, is_shared = probes[task][offsets], self.counts[offsets] > 1
            fused[offsets] = values
            sums[np.searchsorted(shared_offsets, offsets[is_shared])] += values[is_shared].astype(np.float64)
        fused[shared_offsets] = sums / self.counts[shared_offsets]
        return fused
