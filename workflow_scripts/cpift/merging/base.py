"""The inputs of all merge methods, and the base class of the element-wise ones."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple, Self

import numpy as np

from cpift.checkpoint.lora_adapter import open_checkpoint
from cpift.checkpoint.manifest import Block, Manifest
from cpift.checkpoint.safetensors_io import Array, Checkpoint, get_fp32_dtypes, write_checkpoint
from cpift.config.job_config import zip_by_task
from cpift.config.merge_job import MergeConfig, MergeOptions
from cpift.config.methods import MERGE_METHODS
from cpift.cores import kernels
from cpift.cores.selection import CoreMask
from cpift.utils.parquet import Row

_SUM_CHUNK_SIZE = 1 << 15  # elements; small enough for the accumulator to stay in the CPU cache


@dataclass(frozen=True)
class MergeInputs:
    """The checkpoints to merge and the core masks, with `probes` and `cores` keyed by task."""

    manifest: Manifest
    backbone: Checkpoint
    probes: Mapping[str, Checkpoint]
    cores: Mapping[str, CoreMask]
    threads: int = 1

    @classmethod
    def from_paths(
        cls,
        merge_config: MergeConfig,
        base: Path,
        backbone: Path,
        probes: Sequence[Path],
        cores: Sequence[Path],
        threads: int,
    ) -> Self:
        manifest = Manifest.load(base)
        origin = base if merge_config.probed_from_base else backbone
        probe_checkpoints = zip_by_task(
            merge_config.probed, (open_checkpoint(directory, manifest, origin) for directory in probes)
        )
        core_masks = zip_by_task(merge_config.with_cores, (CoreMask(table, manifest) for table in cores))
        return cls(manifest, Checkpoint(backbone, manifest), probe_checkpoints, core_masks, threads)

    def get_output_dtypes(self, for_training: bool) -> dict[str, str]:
        """Return the merged checkpoint's dtype overrides by tensor name: fp32 if `for_training`, else none.

        Rounding would lose small updates, so only a model that is not trained further gets the base model's dtypes.
        """
        return get_fp32_dtypes(self.manifest) if for_training else {}


class LinearizedBlock(NamedTuple):
    """A merged block approximated as a(ω) · `start` + b(ω) · `slope`, accurately enough to select the scale ω."""

    start: Array
    slope: Array
    fixed_offsets: Array  # the elements that equal `start` for every ω


class MergeMethod(ABC):
    """An element-wise merge, which computes the merged weights one block at a time for any scale ω."""

    def __init__(self, inputs: MergeInputs, options: MergeOptions) -> None:
        self.inputs, self.options = inputs, options

    @abstractmethod
    def merge_block(self, block: Block, omega: float) -> Array:
        """Return the merged fp32 values of `block` at the scale `omega`."""

    @abstractmethod
    def linearize_block(self, block: Block) -> LinearizedBlock:
        """Return a linear approximation of the merged `block`, for the scale search.

        The search calls this once for every block before its first call to `compute_slope_factors`.
        """

    def compute_slope_factors(self, tensor: str, omega: float) -> tuple[float, float]:
        """Return the coefficients of `start` and `slope` for the LinearizedBlocks of `tensor` at the scale `omega`."""
        return 1, omega

    @property
    def max_scale(self) -> float:
        """The upper bound of the search for ω. At ω = N for N tasks, each task's delta is added in full."""
        return len(self.inputs.probes)

    def build_table(self, omega: float) -> list[Row]:
        """Return the rows of fusion.parquet. A baseline merge has none."""
        return []

    def save_checkpoint(self, directory: Path, base: Path, omega: float, for_training: bool) -> None:
        """Write the merge at the scale `omega` to `directory`, with the config and tokenizer of `base`."""
        inputs, dtypes = self.inputs, self.inputs.get_output_dtypes(for_training)
        write_checkpoint(
            directory, base, inputs.manifest, dtypes, partial(self.merge_block, omega=omega), inputs.threads
        )


def create_merge_method(merge_config: MergeConfig, inputs: MergeInputs) -> MergeMethod:
    method_class: type[MergeMethod] = resolve_name(MERGE_METHODS[merge_config.method].implementation)
    return method_class(inputs, merge_config.options)


def compute_weighted_sum(terms: Iterable[tuple[float, Array]], size: int) -> Array:
    """Return Σ factor · values over the (factor, values) pairs in `terms`, accumulated in float64 and cast to fp32."""
    operands = [(factor, kernels.to_kernel_operand(values)) for factor, values in terms]
    result = np.empty(size, np.float32)
    for start in range(0, size, _SUM_CHUNK_SIZE):
        chunk = slice(start, start + _SUM_CHUNK_SIZE)
        total = np.zeros(len(result[chunk]))
        for factor, values in operands:
            kernels.add_scaled(total, values[chunk], factor)
        result[chunk] = total
    return result
