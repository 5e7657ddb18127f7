"""Aggregates the score tables of several training seeds."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
lazy from scipy import stats  # lazy, because workers block scipy while they import a step

_KEY_COLUMNS = {
    "scores": ["model", "task", "split", "metric"],
    "drift": ["model"],
    "means": ["model", "split"],
    "comparisons": ["model", "versus", "task", "split"],
}


def aggregate_over_seeds(tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Return `tables` with each score table replaced by its mean over the seeds.

    The confidence interval's margin for the sampling of rows and Student's t margin for the seeds add in quadrature.
    """
    combined = dict(tables)
    for name, keys in _KEY_COLUMNS.items():
        seed_tables = [table for path, table in tables.items() if path.rpartition("/")[2] == name]
        if len(seed_tables) > 1:
            groups = pd.concat(seed_tables).groupby(keys, dropna=False, sort=False)
            mean, first_seed = groups[["value", "ci_low", "ci_high"]].mean(), groups.first()
            seed_margin = stats.t.ppf(0.975, len(seed_tables) - 1) * groups["value"].sem()
            lower_margin, upper_margin = (
                np.hypot(mean[bound] - mean["value"], seed_margin) for bound in ("ci_low", "ci_high")
            )
            bounds = {"ci_low": mean["value"] - lower_margin, "ci_high": mean["value"] + upper_margin}
            combined[name] = first_seed.assign(value=mean["value"], **bounds).reset_index()
    return combined
