"""Runs one job: locks its GPUs, starts its workers, and commits their outputs."""

# While the live progress view is active, holds the path of a file whose lines the view displays.
NOTICES_VARIABLE = "CPIFT_NOTICES"
