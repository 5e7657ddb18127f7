"""Times each feature's addition to a finished run, through `cpift run` and through `snakemake`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bench import TINY_MODEL, BenchmarkRunner, ResultRow, make_short_task
from cpift.utils.files import remove_path

_RUN = "features"
# Training rows and held-out rows of each task.
_SIZES = {"small": (32, 8), "large": (320, 80)}


def _time_each_feature(runner: BenchmarkRunner, rows: int, held_out: int) -> dict[str, float]:
    """Return the seconds per feature. Config changes accumulate, so that each run builds only its feature's jobs."""
    first, second, added = (
        make_short_task(runner.data_directory, name, rows)
        for name in ("restaurant8k_slots", "cogs_logic", "banking77_intent")
    )
    evaluation = {"max_validation_examples": held_out, "max_test_examples": held_out, "max_new_tokens": 16}
    config: dict[str, Any] = {"model": TINY_MODEL, "evaluation": evaluation}
    changes: dict[str, tuple[dict[str, Any], str]] = {
        "check": ({"tasks": [first, second], "backbone": {"kind": "base"}}, "check"),
        "calibrated, to the report": ({}, "report.html"),
        "a task's weight and system": ({"tasks": [first, second | {"weight": 3, "system": "Be brief."}]}, "final"),
        "an exported adapter": ({}, "adapter"),
        "an outside model": ({"compare": [{"name": "other", "model": TINY_MODEL}]}, "report.html"),
        "extends": ({"extends": _RUN, "tasks": [added], "backbone": {}, "compare": []}, "final"),
        "regression": ({"fusion": {"method": "regression"}}, "fused"),
        "a second seed": ({"seed": [0, 1]}, "report.html"),
        "LoRA": ({"lora": True, "seed": 0, "fusion": {}}, "final"),
        "QLoRA": ({"lora": {"quantize": "4bit"}}, "final"),
    }
    remove_path(runner.directory / _RUN)
    seconds = {}
    for feature, (change, target) in changes.items():
        if feature == "extends":
            measurements = runner.run_cpift("extension", config | change, target)
        else:
            config |= change
            measurements = runner.run_cpift(_RUN, config, target, fresh=False)
        seconds[feature] = measurements["seconds"]
    return seconds


def benchmark_features(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    for size, counts in _SIZES.items():
        with_cli, plain = (
            _time_each_feature(replace(runner, plain_snakemake=plain), *counts) for plain in (False, True)
        )
        for feature, seconds in with_cli.items():
            yield ResultRow(f"{feature}, {size}", f"{seconds:.1f} s", f"snakemake: {plain[feature]:.1f} s")
