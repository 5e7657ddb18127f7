"""Grid search for the scale of a merge."""

from collections.abc import Callable


def search_scale(compute_error: Callable[[float], float], max_scale: float) -> dict[float, float]:
    """Return the error by scale, in ascending order of scale.

    The search evaluates five evenly spaced scales from 0 to `max_scale`, then half a step on each side of the best.
    """
    step = max_scale / 4
    errors = {index * step: compute_error(index * step) for index in range(5)}
    best_scale = min(errors, key=errors.__getitem__)
    errors |= {
        scale: compute_error(scale) for scale in (best_scale - step / 2, best_scale + step / 2) if 0 < scale < max_scale
    }
    return dict(sorted(errors.items()))
