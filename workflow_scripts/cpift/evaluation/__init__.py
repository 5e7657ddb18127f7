"""Predictions on held-out data, metrics and confidence intervals."""
