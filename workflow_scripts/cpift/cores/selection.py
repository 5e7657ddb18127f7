"""Selects a task's core: the exact top-k elements of |Δ| over the whole model, without sorting all elements."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from math import ceil
from pathlib import Path
from threading import Lock
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cpift.checkpoint.lora_adapter import open_checkpoint
from cpift.checkpoint.manifest import Block, Manifest
from cpift.checkpoint.safetensors_io import Array, Checkpoint
from cpift.cores import kernels
from cpift.errors import UserError
from cpift.utils.parallel import map_in_threads
from cpift.utils.parquet import Row, add_format_version, open_table

CORE_SCHEMA = pa.schema({"tensor": pa.string(), "index": pa.int64(), "delta": pa.float32()})
DELTA_SCHEMA = pa.schema(
    {"tensor": pa.string(), "layer": pa.int64(), "module": pa.string(), "numel": pa.int64()}
    | dict.fromkeys(("l2", "mean_abs", "max_abs"), pa.float64())
    | {"core_count": pa.int64(), "core_l2": pa.float64()}
)
# Non-negative floats sort like their bit patterns. Radix selection takes two passes: 15 high bits, then 16 low bits.
_MAX_MAGNITUDE_BITS, _LOW_BITS = (1 << 31) - 1, 16
_HIGH_BIN_COUNT = 1 << (31 - _LOW_BITS)
_SAMPLE_FRACTION, _MAX_SAMPLE_SIZE = 1 / 64, 1 << 21
_KEPT_CANDIDATES = 1 << 24  # the maximum number cached, at 8 bytes each; other blocks are rescanned on demand

CorePart = tuple[Block, Array, Array]  # a block, the offsets of its selected elements, and Δ at those offsets


def compute_core_size(percent: float, parameter_count: int) -> int:
    """Return ⌊percent · parameter_count / 100⌋ in exact decimal arithmetic: as a float, 0.29 is below 0.29."""
    return int(Fraction(str(percent)) * parameter_count / 100)


def describe_non_finite_tensor(tensor: str, location: Path | str) -> str:
    """Return the error message for a `tensor` with a NaN or an infinity in the checkpoint at `location`."""
    return f"{tensor} holds a NaN or an infinity in {location}. Retrain or replace that checkpoint."


@dataclass(frozen=True)
class Cutoff:
    """The top k: all elements whose |Δ| bit pattern exceeds `bits`, and the first `tie_count` that equal it."""

    bits: int
    tie_count: int

    @property
    def magnitude(self) -> np.float32:
        return np.uint32(self.bits).view(np.float32)


class Delta:
    """The difference Δ = probe − origin in fp32, with top-k selection by magnitude.

    A random sample gives a threshold slightly below the top-k cutoff, and one pass collects the candidates: the
    elements at or above that threshold. Two histograms of their bit patterns then give the exact cutoff. A threshold
    that yields too few candidates is lowered, so the sample affects only the speed.
    """

    def __init__(self, manifest: Manifest, origin: Checkpoint, probe: Checkpoint, threads: int) -> None:
        self._manifest, self._origin, self._probe, self._threads = manifest, origin, probe, threads

    @classmethod
    def from_checkpoints(cls, base: Path, origin: Path, probe: Path, threads: int) -> Self:
        manifest = Manifest.load(base)
        return cls(manifest, Checkpoint(origin, manifest), open_checkpoint(probe, manifest, origin), threads)

    @property
    def parameter_count(self) -> int:
        return self._manifest.parameter_count

    def _scan_block(self, block: Block, threshold: int) -> tuple[Array, Array, Array]:
        origin, probe = (kernels.to_kernel_operand(model.read_block(block)) for model in (self._origin, self._probe))
        return kernels.scan_delta(origin, probe, threshold)

    def _estimate_thresholds(self, size: int) -> list[int]:
        """Return decreasing thresholds, as bit patterns, that are likely to admit at least `size` candidates.

        The last threshold is 1, the smallest positive float, because an unchanged element is never in a core.
        """
        generator, core_fraction = np.random.default_rng(0), size / self._manifest.parameter_count
        sample_fraction = min(_SAMPLE_FRACTION, _MAX_SAMPLE_SIZE / self._manifest.parameter_count)
        sample_blocks = []
        for block in self._manifest.iter_blocks():
            length = ceil(block.size * sample_fraction)
            start = block.start + int(generator.integers(block.size - length + 1))
            sample_blocks.append(Block(block.tensor, start, start + length))
        sample = np.sort(
            np.concatenate(
                [_get_magnitude_bits(self._scan_block(sample_block, 0)[1]) for sample_block in sample_blocks]
            )
        )[::-1]
        ranks = (int(margin * core_fraction * len(sample)) for margin in (1.25, 4))
        return [*dict.fromkeys([*(max(1, int(sample[rank])) for rank in ranks if rank < len(sample)), 1])]

    def _build_histogram(self, threshold: int) -> Array:
        """Scan all blocks, and return a histogram of the high bits of the candidates at or above `threshold`.

        Also stores each tensor's moments, and caches the candidates that fit in memory.
        """
        self._threshold = threshold
        self._cached_candidates: dict[Block, tuple[Array, Array]] = {}
        self._moments = {info.name: np.zeros(3) for info in self._manifest.trainable_tensors}
        histogram, remaining_capacity = np.zeros(_HIGH_BIN_COUNT, np.int64), _KEPT_CANDIDATES
        scans = map_in_threads(
            lambda block: (block, *self._scan_block(block, threshold)), self._manifest.iter_blocks(), self._threads
        )
        for block, offsets, deltas, moments in scans:
            if not np.isfinite(moments).all():
                directories = f"{self._probe.directory} or {self._origin.directory}"
                raise UserError(describe_non_finite_tensor(block.tensor, directories))
            totals = self._moments[block.tensor]
            totals[:] = totals[0] + moments[0], totals[1] + moments[1], max(totals[2], moments[2])
            histogram += np.bincount(_get_magnitude_bits(deltas) >> _LOW_BITS, minlength=_HIGH_BIN_COUNT)
            if (remaining_capacity := remaining_capacity - len(offsets)) >= 0:
                self._cached_candidates[block] = offsets, deltas
        return histogram

    def _iter_candidates(self) -> Iterator[CorePart]:
        def get_candidates(block: Block) -> CorePart:
            return block, *(self._cached_candidates.get(block) or self._scan_block(block, self._threshold)[:2])

        return map_in_threads(get_candidates, self._manifest.iter_blocks(), self._threads)

    def find_cutoff(self, size: int) -> Cutoff:
        """Return the cutoff that selects the `size` elements of largest |Δ|, or all changed elements if fewer."""
        if not size:
            self._build_histogram(_MAX_MAGNITUDE_BITS)
            return Cutoff(_MAX_MAGNITUDE_BITS, 0)
        histogram = next(
            (
                attempt
                for attempt in map(self._build_histogram, self._estimate_thresholds(size))
                if attempt.sum() >= size
            ),
            None,
        )
        if histogram is None:
            return Cutoff(0, 0)
        high_bits, rank_in_bin = _find_bin_of_kth_largest(histogram, size)
        counts = np.zeros(1 << _LOW_BITS, np.int64)
        for bits in (_get_magnitude_bits(deltas) for _, _, deltas in self._iter_candidates()):
            np.add.at(counts, bits[bits >> _LOW_BITS == high_bits] % len(counts), 1)
        low_bits, tie_count = _find_bin_of_kth_largest(counts, rank_in_bin)
        return Cutoff((high_bits << _LOW_BITS) + low_bits, tie_count)

    def select_largest(self, size: int) -> Iterator[CorePart]:
        """Yield the `size` elements of largest |Δ| in (tensor, index) order, or all changed elements if fewer."""
        cutoff = self.find_cutoff(size)
        remaining_ties = cutoff.tie_count
        for block, offsets, deltas in self._iter_candidates():
            is_selected = _get_magnitude_bits(deltas) > cutoff.bits
            tied = np.flatnonzero(_get_magnitude_bits(deltas) == cutoff.bits)[:remaining_ties]
            is_selected[tied], remaining_ties = True, remaining_ties - len(tied)
            indices = np.flatnonzero(is_selected)
            yield block, offsets[indices].astype(np.int64), deltas[indices]

    def select_random(self, size: int, seed: int) -> Iterator[CorePart]:
        """Yield `size` elements sampled uniformly without replacement, for the random-core ablation."""
        self._build_histogram(_MAX_MAGNITUDE_BITS)
        generator, remaining = np.random.default_rng(seed), self._manifest.parameter_count
        for block in self._manifest.iter_blocks():
            # A clipped binomial keeps the total exact. NumPy's hypergeometric sampler is limited to 10^9 elements.
            binomial_count = generator.binomial(size, block.size / remaining)
            remaining -= block.size
            count = int(np.clip(binomial_count, size - remaining, block.size))
            size -= count
            offsets = np.sort(generator.choice(block.size, count, replace=False))
            origin, probe = (
                model.read_block(block)[offsets].astype(np.float32) for model in (self._origin, self._probe)
            )
            yield block, offsets, probe - origin

    def write_core(self, path: Path, parts: Iterable[CorePart], task: str = "") -> list[Row]:
        """Write `parts` to the Parquet file `path`, one row group per block. Return the rows of the delta table.

        The `task` column is written here, because adding it after the job would copy a large table.
        """
        counts: Counter[str] = Counter()
        squares: defaultdict[str, float] = defaultdict(float)
        # `tensor` and `task` are dictionary-encoded for speed. With store_schema=False they read back as strings.
        name_type = pa.dictionary(pa.int32(), pa.string())
        schema = CORE_SCHEMA.set(0, pa.field("tensor", name_type)).append(pa.field("task", name_type))
        with pq.ParquetWriter(
            path,
            schema,
            store_schema=False,
            compression="none",
            use_dictionary=["tensor", "task"],
            column_encoding={"index": "DELTA_BINARY_PACKED"},
            write_statistics=["tensor", "index"],
        ) as writer:
            writer.add_key_value_metadata(add_format_version(schema).metadata)
            for block, offsets, deltas in parts:
                if len(offsets):
                    zeros = np.zeros(len(offsets), np.int32)
                    names, tasks = (pa.DictionaryArray.from_arrays(zeros, [name]) for name in (block.tensor, task))
                    writer.write_batch(pa.record_batch([names, offsets + block.start, deltas, tasks], schema=schema))
                    counts[block.tensor] += len(offsets)
                    squares[block.tensor] += np.square(deltas, dtype=np.float64).sum()
        return [
            {
                "tensor": info.name,
                "layer": info.layer,
                "module": info.module,
                "numel": info.numel,
                "l2": self._moments[info.name][1] ** 0.5,
                "mean_abs": self._moments[info.name][0] / max(info.numel, 1),
                "max_abs": self._moments[info.name][2],
                "core_count": counts[info.name],
                "core_l2": squares[info.name] ** 0.5,
            }
            for info in self._manifest.trainable_tensors
        ]


def _get_magnitude_bits(deltas: Array) -> Array:
    return np.abs(deltas).view(np.uint32)


def _find_bin_of_kth_largest(counts: Array, rank: int) -> tuple[int, int]:
    """Return the bin of the histogram `counts` with the `rank`-th largest element, and its rank within that bin."""
    cumulative_from_top = np.cumsum(counts[::-1])
    position = int(np.searchsorted(cumulative_from_top, rank))
    bin_index = len(counts) - 1 - position
    return bin_index, int(rank - cumulative_from_top[position] + counts[bin_index])


class CoreMask:
    """Reads a core's Parquet table one block at a time, using row group statistics to skip the rest of the file."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self._file = file = open_table(path)
        self._read_lock = Lock()  # a ParquetFile is not thread-safe
        self.size: int = file.metadata.num_rows
        self._row_groups: defaultdict[str, list[tuple[int, int, int, bool]]] = defaultdict(list)
        for group in range(file.num_row_groups if self.size else 0):
            for name, min_index, max_index, is_multi_tensor in _read_index_ranges(file, group):
                info = manifest.tensors.get(name)
                if not (info and info.trainable and min_index >= 0 and max_index < info.numel):
                    raise UserError(
                        f"{path}: {name}[{min_index if min_index < 0 else max_index}] is not a trainable parameter "
                        "of the model. Use a core table computed for this model, or delete the file to recompute it."
                    )
                self._row_groups[name].append((group, min_index, max_index, is_multi_tensor))

    def get_offsets(self, block: Block) -> Array:
        """Return the offsets of the core elements in `block`, relative to `block.start`."""
        parts: list[Array] = [np.empty(0, np.int64)]
        for group, min_index, max_index, is_multi_tensor in self._row_groups.get(block.tensor, ()):
            if min_index < block.stop and max_index >= block.start:
                columns = ["index", "tensor"] if is_multi_tensor else ["index"]
                with self._read_lock:
                    rows = self._file.read_row_group(group, columns, use_threads=False)
                rows = rows.filter(pc.field("tensor") == block.tensor) if is_multi_tensor else rows
                index = np.concatenate([np.from_dlpack(chunk) for chunk in rows["index"].chunks])
                parts.append(index[(index >= block.start) & (index < block.stop)] - block.start)
        return np.concatenate(parts)


def _read_index_ranges(file: pq.ParquetFile, group: int) -> list[tuple[str, int, int, bool]]:
    """Return (name, min index, max index, whether the group may hold other tensors) for each tensor in a row group."""
    columns = file.metadata.row_group(group)
    names, indices = (columns.column(file.schema.names.index(name)).statistics for name in ("tensor", "index"))
    if names and indices and names.min == names.max:
        return [(names.min, indices.min, indices.max, False)]
    spans = file.read_row_group(group).group_by("tensor").aggregate([("index", "min"), ("index", "max")])
    return [(span["tensor"], span["index_min"], span["index_max"], True) for span in spans.to_pylist()]
