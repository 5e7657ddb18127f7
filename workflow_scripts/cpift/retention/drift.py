"""Drift: a model's mean KL divergence per token from the base model, on the base model's held-out samples."""

from collections.abc import Mapping

import numpy as np

from cpift.evaluation.intervals import BOOTSTRAP_SAMPLE_COUNT
from cpift.utils.parquet import Row
from cpift.utils.seeding import derive_seed


def summarize_drift(kl_sums: Mapping[str, np.ndarray], token_counts: np.ndarray, seed: int) -> list[Row]:
    """Return the rows of drift.parquet from each model's summed KL divergence on each sample.

    The 95% interval is a Bayesian bootstrap over samples. Rounding can make an estimate slightly negative, so all are
    clipped at zero.
    """
    generator = np.random.default_rng(derive_seed(seed, "drift"))
    random_weights = generator.standard_exponential((BOOTSTRAP_SAMPLE_COUNT, len(token_counts)))
    rows = []
    for model, sums in kl_sums.items():
        low, high = np.quantile(random_weights @ sums / (random_weights @ token_counts), (0.025, 0.975))
        estimates = {"value": sums.sum() / token_counts.sum(), "ci_low": low, "ci_high": high}
        rows.append(
            {"model": model, **{name: float(np.maximum(0, value)) for name, value in estimates.items()}, "n": len(sums)}
        )
    return rows
