"""Helpers that run the workflow through the `snakemake` command, and that read its results."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import load_file

from warm_workers import get_warm_environment

REPOSITORY = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(REPOSITORY / "workflow_scripts")}
WARM_ENVIRONMENT = get_warm_environment()


def build_snakemake_command(directory, config, *arguments):
    (directory / "config.json").write_text(json.dumps(config))
    options = [f"--snakefile={REPOSITORY / 'Snakefile'}", f"--directory={directory}", "--cores=2"]
    return [
        sys.executable,
        "-m",
        "snakemake",
        *map(str, arguments),
        *options,
        "--configfile",
        str(directory / "config.json"),
    ]


def run_snakemake(directory, config, *arguments, succeeds=True, env=None, **options):
    command, env = build_snakemake_command(directory, config, *arguments), env or ENVIRONMENT | WARM_ENVIRONMENT
    process = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900, env=env, **options
    )
    assert (process.returncode == 0) == succeeds, process.stdout[-6000:]
    return process.stdout


def build_targets(config, *targets):
    """Build `targets`, or else the report, from the parent of the output directory. Return the output directory."""
    output_directory = Path(config["output"])
    run_snakemake(output_directory.parent, config, *(output_directory / target for target in targets))
    return output_directory


def parse_job_names(output):
    """Return the names of the jobs that Snakemake's `output` lists as run or planned."""
    return set(re.findall(r"^ +log: .*?logs/(.*)\.log$", output, re.M))


def list_dry_run_jobs(directory, config, *arguments):
    return parse_job_names(run_snakemake(directory, config, *arguments, "--dry-run"))


def filter_training_jobs(jobs):
    return {job for job in jobs if re.search(r"(^|/)(probe-|backbone|consolidate|baseline-|ablation-)", job)}


def read_result_table(output_directory, name):
    return pd.read_parquet(output_directory / f"{name}.parquet")


def count_calibration_tokens(output_directory):
    """Return the cost of calibration as an equivalent number of training tokens."""
    return 2 * read_result_table(output_directory, "fusion").groupby("task")["calibration_tokens"].first().sum()


def count_sampling_tokens(output_directory):
    """Return the cost of the base model's training samples as an equivalent number of training tokens."""
    return read_result_table(output_directory, "retention/train")["input_ids"].map(len).sum()


def get_mtimes(directory):
    """Return the mtime of every file under `directory`, to detect added, modified or removed files."""
    return {path: path.stat().st_mtime_ns for path in Path(directory).rglob("*") if path.is_file()}


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(0.005)
    return value


def load_weights(directory):
    return {name: tensor for file in Path(directory).glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(load_weights(first), load_weights(second), rtol=0, atol=tolerance)


def assert_core_kept(output_directory, task, before, after):
    """Assert that the core of `task` is bit-identical in both models, and that some other weight differs."""
    before, after = load_weights(before), load_weights(after)
    core = pd.read_parquet(output_directory / f"cores/{task}.parquet")
    assert len(core)
    for name, rows in core.groupby("tensor"):
        index = torch.tensor(rows["index"].to_numpy())
        assert torch.equal(before[name].flatten()[index], after[name].flatten()[index]), name
    assert any(not torch.equal(before[name], after[name]) for name in before)
