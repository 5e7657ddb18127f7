"""Runs one trial of a learning rate search."""

from math import ceil, inf
from statistics import fmean

from cpift.evaluation.validation import compute_validation_error
from cpift.training.divergence import DivergenceError
from cpift.training.sampling import Stage
from cpift.training.trainer import Trainer

MIN_TRIAL_STEPS = 8
BATCH_DIVISOR = 4
_SCORED_FRACTION = 0.5  # the last steps of a trial, whose loss is its error


def run_trial(trainer: Trainer, stage: Stage) -> tuple[float, int]:
    """Train on `stage`, and return the error and the number of tokens trained on. A diverged trial's error is infinite.

    If `trainer` has validation data, the error is the validation error. Otherwise it is the mean loss of the last
    steps. In a short trial each row is new to the model, so that is a held-out loss that costs no forward pass.
    """
    try:
        state = trainer.run([stage])
    except DivergenceError:
        return inf, sum(row["tokens"] for row in trainer.state.steps)
    scored_steps = state.steps[-ceil(_SCORED_FRACTION * len(state.steps)) :]
    error = compute_validation_error(state.kept_checks) if state.checks else fmean(row["loss"] for row in scored_steps)
    return error, sum(row["tokens"] for row in state.steps)
