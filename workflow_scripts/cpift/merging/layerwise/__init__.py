"""Merge methods that fit each linear layer by ridge regression: `calibrated` with data, `regression` without."""
