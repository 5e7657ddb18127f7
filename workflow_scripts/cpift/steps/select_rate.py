"""Select a learning rate from the trials of one search."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Self

lazy import pyarrow as pa

from cpift.config import Config
from cpift.config.job_config import JobConfig
from cpift.config.rate_search import TRIAL_RATE_FACTORS, get_swept_rates
from cpift.errors import UserError
from cpift.utils.files import write_json
from cpift.utils.job_context import JobContext
lazy from cpift.training.rate_selection import interpolate_best_rate
lazy from cpift.utils.parquet import read_rows, write_table

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SelectRateConfig(JobConfig):
    resource_class = "local"
    search: str
    is_sweep: bool

    @classmethod
    def from_config(cls, config: Config, task: str) -> Self:
        return cls(search=task, is_sweep=bool(get_swept_rates(config)))


def run(job_config: SelectRateConfig, context: JobContext, *, trials: Sequence[Path], table: Path, rate: Path) -> None:
    """Write the trials to `table`, and only the selected rate to `rate`, so that an unchanged rate retrains nothing."""
    rows = sorted((row for trial in trials for row in read_rows(trial)), key=lambda row: row["learning_rate"])
    rates, errors = [row["learning_rate"] for row in rows], [row["error"] for row in rows]
    if None in errors:
        selected_rate = rates[0] / TRIAL_RATE_FACTORS[0]
        log.info(f"too few rows for trials, so the learning rate is {selected_rate:.2g}, from the model's size")
    elif not job_config.is_sweep:
        selected_rate = interpolate_best_rate(rates, errors)
        log.info(f"learning rate {selected_rate:.2g}")
    elif isfinite(min(errors)):
        selected_rate = rates[errors.index(min(errors))]
        log.info(f"learning rate {selected_rate:.2g}")
    else:
        raise UserError("training diverged at every rate in `train.learning_rate`. List lower rates, or set `auto`")
    schema = pa.schema(
        {"task": pa.string(), "learning_rate": pa.float64(), "error": pa.float64(), "tokens": pa.int64()}
        | {"chosen_rate": pa.float64()}
    )
    write_table(table, [row | {"task": job_config.search, "chosen_rate": selected_rate} for row in rows], schema)
    write_json(rate, selected_rate)
