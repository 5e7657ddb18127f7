"""The best of mergekit's merges of a suite's probes, tuned on the rows that cpift validates on. Run scores.py first."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from bench import BenchmarkRunner
from cpift.checkpoint.manifest import Block
from cpift.checkpoint.safetensors_io import Array, Checkpoint, get_fp32_dtypes, write_checkpoint
from cpift.config.job_config import ComputeConfig, ValidationSubset
from cpift.evaluation.search import search_scale
from cpift.evaluation.validation import compute_validation_error, compute_validation_metrics, load_validation_data
from cpift.merging.base import compute_weighted_sum
from cpift.models.factory import allocate_inference_model
from cpift.utils.files import copy_result, remove_path, write_json
from cpift.utils.job_context import JobContext
from suites import SUITES, build_suite_config

# Each method's parameters, and the largest scale to try. mergekit divides by the weights for all but the first two.
CANDIDATES: list[tuple[str, dict[str, Any], float]] = [
    ("task_arithmetic", {}, 1),
    ("dare_ties", {"density": 0.5}, 1),
    ("ties", {"density": 0.2}, 2),
    ("ties", {"density": 0.5}, 2),
    ("sce", {"select_topk": 0.5}, 3),
]


def read_scaled_block(base: Checkpoint, merged: Checkpoint, scale: float, block: Block) -> Array:
    """Scale the merged model's delta, as mergekit's `lambda` does, without merging again."""
    return compute_weighted_sum([(1 - scale, base.read_block(block)), (scale, merged.read_block(block))], block.size)


def tune_mergekit(runner: BenchmarkRunner, run: Path, tasks: list[str], sample: ValidationSubset, target: Path) -> None:
    base = run / ".cpift/base"
    model = allocate_inference_model(base, ComputeConfig("auto", cpu_kernels=True), JobContext(runner.directory))
    data = load_validation_data({task: run / f"data/{task}/validation.parquet" for task in tasks}, sample)
    recipe, merged, best_error = target.with_suffix(".yaml"), target.with_suffix(".merged"), float("inf")
    for method, parameters, max_scale in CANDIDATES:
        sources = [{"model": str(run / "probes" / task), "parameters": {"weight": 1}} for task in tasks]
        merge_config = {"merge_method": method, "base_model": str(base), "models": sources, "parameters": parameters}
        write_json(recipe, merge_config | {"dtype": "float32"})
        remove_path(merged)
        command = [runner.install_peer_program("mergekit", "mergekit-yaml"), recipe, merged, "--random-seed=0"]
        runner.time_command(command, {"OMP_NUM_THREADS": "1"})
        read = partial(read_scaled_block, Checkpoint(base, model.manifest), Checkpoint(merged, model.manifest))

        def compute_error(scale: float, read: Any = read) -> float:
            if not scale:  # the base model
                return float("inf")
            model.load_weights(partial(read, scale))
            return compute_validation_error(compute_validation_metrics(model, data))

        errors = search_scale(compute_error, max_scale)
        best = min(errors, key=errors.__getitem__)
        print(method, parameters, f"scale {best:g}: validation error {errors[best]:.3f}", flush=True)
        if errors[best] < best_error:
            best_error = errors[best]
            remove_path(target)
            write_checkpoint(target, base, model.manifest, get_fp32_dtypes(model.manifest), partial(read, best), 1)
    remove_path(merged)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="that of scores.py")
    parser.add_argument("data", type=Path)
    parser.add_argument("suite", choices=SUITES)
    arguments = parser.parse_args()
    runner, suite = BenchmarkRunner(arguments.directory.absolute(), arguments.data.absolute()), arguments.suite
    config, best = build_suite_config(suite, runner.data_directory), runner.directory / f"{suite}-0-mergekit-model"
    sample = ValidationSubset(0, config.get("evaluation", {}).get("max_validation_examples", 200))
    tune_mergekit(
        runner, runner.directory / f"{suite}-0-independent", [task["name"] for task in config["tasks"]], sample, best
    )
    # As the base model of a run, it is scored on the same rows as every other model.
    runner.run_cpift(f"{suite}-0-mergekit", config | {"model": str(best)}, ".cpift/outputs/base.parquet", "--cores=1")
    answers_directory = runner.directory / "answers" / suite / "mergekit/0"
    answers_directory.mkdir(parents=True, exist_ok=True)
    copy_result(
        runner.directory / f"{suite}-0-mergekit/.cpift/outputs/base.parquet", answers_directory / "base.parquet"
    )


if __name__ == "__main__":
    main()
