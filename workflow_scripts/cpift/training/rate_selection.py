"""Selects a learning rate from short trials. It runs on the submit host, so it does not import torch."""

from collections.abc import Sequence
from math import isfinite, log

import numpy as np

# A trial's batches are smaller than the full training's, so its best rate is lower by about this factor.
SHORT_TRIAL_CORRECTION = 1.4


def interpolate_best_rate(rates: Sequence[float], errors: Sequence[float]) -> float:
    """Return the rate for the full training, from short trials at the ascending `rates`.

    It is the minimum of the parabola, in the logarithms of rate and error, through the best trial and its neighbors.
    """
    best = int(np.argmin(errors))
    if not isfinite(errors[best]):
        return rates[0] / 4
    log_rate = log(rates[best])
    if 0 < best < len(rates) - 1:
        # A diverged neighbor counts as twice as bad as the best trial.
        neighbors = np.clip(errors[best - 1 : best + 2], 1e-9, max(1e-9, 2 * errors[best]))
        curvature, slope, _ = np.polyfit(np.log(rates[best - 1 : best + 2]) - log_rate, np.log(neighbors), 2)
        log_rate -= slope / (2 * curvature) if curvature > 1e-9 else 0
    # Round to a quarter of an octave, so that a small edit of the data usually selects the same rate.
    return float(f"{2 ** (round(4 * (log_rate + log(SHORT_TRIAL_CORRECTION)) / log(2)) / 4):.2g}")
