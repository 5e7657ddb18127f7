"""A torchrun script: a job diverges, is retried, is interrupted, and resumes despite a corrupt checkpoint shard."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from cpift.config import parse_config
from cpift.config.phase_defaults import Hyperparameters
from cpift.errors import JobInterrupted
from cpift.models.factory import allocate_training_model
from cpift.steps.probe import ProbeConfig
from cpift.training.fine_tuning import fine_tune
from cpift.training.sampling import Stage
from cpift.training.trainer import ValidationPlan
from cpift.utils.job_context import JobContext
from tiny import make_random_examples


def raise_interrupt(stage):
    raise JobInterrupted


def main(base, directory):
    rows = make_random_examples([9, 20, 5, 14] * 6)
    config_keys = {"backbone": {"kind": "base"}, "precision": "fp32", "train": {"batch_size": 4, "save_every_steps": 2}}
    job_config = ProbeConfig.from_config(
        parse_config({"model": "m", "tasks": [{"name": "a", "train": "a"}], **config_keys}), "a"
    )

    def run_job(name, learning_rate, **options):
        Hyperparameters.peak_learning_rate = property(
            lambda hyperparameters: learning_rate if hyperparameters.rate_factor == 1 else 0.01
        )
        job_context = JobContext(directory / f"{name}-scratch", output_directory=directory, job_name=name)
        model = allocate_training_model(base, job_config, job_context)
        options |= {"steps": directory / f"{name}.parquet", "validation": ValidationPlan({"a": rows[:1]})}
        fine_tune(model, base, [Stage(rows)], job_config, job_context, **options)
        model.save_checkpoint(directory / name, {})

    with suppress(JobInterrupted):
        run_job("retried", 5, after_stage=raise_interrupt)
    if os.environ["RANK"] == "0":
        shard = directory / "retried-scratch/resume/step-000000006/__1_0.distcp"
        shard.write_bytes(bytes(shard.stat().st_size))
    run_job("retried", 5)
    run_job("uninterrupted", 0.01)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
