"""Formats paired differences between the scores of two models."""

from cpift.evaluation.intervals import ConfidenceInterval


def format_significance(difference: ConfidenceInterval) -> str:
    return "statistically significant" if difference.is_significant else "not statistically significant"


def format_difference(difference: ConfidenceInterval) -> str:
    interval = f"95% CI {100 * difference.low:+.1f} to {100 * difference.high:+.1f}"
    return f"{100 * difference.value:+.1f} points ({interval}), {format_significance(difference)}"
