"""Adds a `task` or `job` column to the tables that are one file per task or job, so that a glob can read them all."""

import re
from pathlib import Path

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from cpift.cache.hashing import compute_file_hash
from cpift.cache.job_spec import JobSpec, flatten_paths
from cpift.cache.metadata import OutputMetadata
from cpift.migrations import matches_unlabeled_table

_PREFIX_PATTERN = r"(?:seeds/[^/]+/)?(?:sweeps/[^/]+/)?"
_PATH_PATTERNS = {
    "task": re.compile(rf"{_PREFIX_PATTERN}(?:data/([^/]+)/[^/]+|(?:cores|deltas)/([^/]+))\.parquet"),
    "job": re.compile(rf"{_PREFIX_PATTERN}(?:training|validation)/([^/]+)\.parquet"),
}


def label_output_tables(job_spec: JobSpec, staging_directory: Path) -> None:
    """Add the column to each of the job's outputs in `staging_directory` whose path names a task or job."""
    for path in flatten_paths(job_spec.outputs):
        for column, pattern in _PATH_PATTERNS.items():
            if (match := pattern.fullmatch(path)) and _needs_column(staging_directory, job_spec, path, column):
                _append_constant_column(staging_directory / path, column, match[match.lastindex or 0])


def _needs_column(staging_directory: Path, job_spec: JobSpec, path: str, column: str) -> bool:
    table = staging_directory / path
    if column in pq.read_schema(table).names:
        return False
    metadata = OutputMetadata.load_if_exists(Path(job_spec.root), path)
    return not (
        metadata and matches_unlabeled_table(compute_file_hash(table), (f.hash for f in metadata.files.values()))
    )


def _append_constant_column(path: Path, column: str, value: str) -> None:
    """Rewrite the table at `path` one row group at a time, with `value` in every row of the new `column`."""
    labeled_path = path.with_name(f".{path.name}.labeled")
    with pq.ParquetFile(path) as source:
        schema = source.schema_arrow.append(pa.field(column, pa.string()))
        with pq.ParquetWriter(labeled_path, schema) as writer:
            for rows in map(source.read_row_group, range(source.num_row_groups)):
                writer.write_table(rows.append_column(column, pa.repeat(value, len(rows))), max(1, len(rows)))
    labeled_path.replace(path)
