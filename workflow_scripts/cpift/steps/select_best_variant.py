"""Copy the results of the sweep variant with the lowest validation error to the top of the output directory."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.job_config import JobConfig, config_field
from cpift.config.sweep import Variant, Variants
from cpift.utils.files import copy_result
from cpift.utils.job_context import JobContext
lazy from cpift.training.consolidation_result import ConsolidationResult
lazy from cpift.utils.parquet import read_rows, write_table

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SelectBestVariantConfig(JobConfig):
    resource_class = "local"
    variants: list[Variant] = config_field("the sweep")
    directories: list[str] = config_field("folders")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        variants = Variants(config)
        return cls(
            variants=variants.all,
            directories=[f"{variants.get_prefix('final', variant)}final" for variant in variants.all],
        )


def run(
    job_config: SelectBestVariantConfig,
    context: JobContext,
    *,
    finals: Sequence[Path],
    fusions: Sequence[Path],
    candidates: Sequence[Path],
    table: Path,
    chosen: Sequence[Path],
) -> None:
    """Write a row per variant to `table`, and copy the best variant's files to `chosen`.

    `candidates` is a flattened list: for each variant in turn, one path per entry of `chosen`.
    """
    results = [ConsolidationResult.load(final) for final in finals]
    # Variants that fell back to the backbone have the same `final_error`, so `error` breaks the tie.
    best_index = min(range(len(results)), key=lambda index: (results[index].final_error, results[index].error))
    rows = [
        asdict(variant)
        | {"omega": read_rows(fusion)[0].get("omega"), "clusters": len(result.stages)}
        | {"error": result.error, "loss": result.loss}
        | {"folder": directory, "chosen": directory == job_config.directories[best_index]}
        for variant, directory, fusion, result in zip(
            job_config.variants, job_config.directories, fusions, results, strict=True
        )
    ]
    write_table(table, rows)
    log.info(f"best on validation data: {job_config.directories[best_index]}")
    for source, target in zip(candidates[best_index * len(chosen) :], chosen, strict=False):
        copy_result(source, target)
