"""Pairwise overlap of the tasks' cores."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pyarrow as pa

from cpift.checkpoint.manifest import Block, Manifest
from cpift.checkpoint.safetensors_io import Array
from cpift.cores.selection import CoreMask
from cpift.utils.parallel import map_in_threads
from cpift.utils.parquet import Row

OVERLAP_SCHEMA = pa.schema(
    {"task_a": pa.string(), "task_b": pa.string(), "jaccard": pa.float64(), "chance": pa.float64()}
)


def compute_overlaps(manifest: Manifest, cores: Mapping[str, CoreMask], threads: int) -> list[Row]:
    """Return a row per task pair with the Jaccard overlap of their cores, and that of random cores of equal sizes."""
    tasks = sorted(cores)

    def count_intersections(block: Block) -> Array:
        offsets = [cores[task].get_offsets(block) for task in tasks]
        intersections = np.zeros((len(tasks), len(tasks)), np.int64)
        for a in range(len(tasks) - 1):
            in_core_a = np.zeros(block.size, bool)
            in_core_a[offsets[a]] = True
            intersections[a, a + 1 :] = [np.count_nonzero(in_core_a[other]) for other in offsets[a + 1 :]]
        return intersections

    intersections = sum(
        map_in_threads(count_intersections, manifest.iter_blocks(), threads),
        np.zeros((len(tasks), len(tasks)), np.int64),
    )
    rows = []
    for (a, task_a), (b, task_b) in combinations(enumerate(tasks), 2):
        size_a, size_b = cores[task_a].size, cores[task_b].size
        jaccard, chance = (
            intersection / (size_a + size_b - intersection) if intersection else 0.0
            for intersection in (int(intersections[a, b]), size_a * size_b / manifest.parameter_count)
        )
        rows.append({"task_a": task_a, "task_b": task_b, "jaccard": jaccard, "chance": chance})
    return rows
