"""Builders for tests that run a Trainer."""

import pandas as pd

from cpift.config.phase_defaults import Hyperparameters
from cpift.cores.selection import CoreMask
from cpift.training.checkpointing import CheckpointManager
from cpift.training.trainer import Trainer
from tiny import make_random_examples

EXAMPLES = make_random_examples([9, 20, 5, 14] * 6)


def make_trainer(model, directory, rate=0.01, save_every=100, loss_over="tokens", **options):
    """Return a Trainer with batch size 4 that writes its checkpoints to `directory`."""
    hyperparameters = Hyperparameters(
        rate, 1, 1, 4, 1024, weight_decay=0.1, warmup=0.2, max_grad_norm=0.5, loss_over=loss_over
    )
    return Trainer(model, hyperparameters, CheckpointManager(directory, model.runtime), 0, save_every, **options)


def make_checkerboard_core(model, path):
    """Write a core with every even-indexed element of `model` to `path`. Return it as the core of task "first"."""
    rows = [(info.name, index) for info in model.manifest.trainable_tensors for index in range(0, info.numel, 2)]
    pd.DataFrame(rows, columns=["tensor", "index"]).to_parquet(path)
    return {"first": CoreMask(path, model.manifest)}
