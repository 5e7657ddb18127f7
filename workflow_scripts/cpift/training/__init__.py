"""The training loop that all phases and baselines share, with its data sampling, checkpointing and logging."""
