"""Times whole runs and single rules, mostly on small data so that fixed costs dominate."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import pandas as pd

from bench import TINY_MODEL, BenchmarkRunner, ResultRow

_SMALL_EVALUATION = {"evaluation": {"max_validation_examples": 8, "max_test_examples": 8, "max_new_tokens": 8}}


def _time_by_rule(runner: BenchmarkRunner, name: str, config: dict[str, Any], *targets: str) -> Iterator[ResultRow]:
    yield ResultRow(name, f"{runner.run_cpift(name, config, *targets)['seconds']:.0f} s")
    jobs = defaultdict(list)
    for path in sorted((runner.directory / name / "timings").glob("*.tsv")):
        jobs[path.stem.partition("-")[0]].append(path)
    for rule, paths in jobs.items():
        timings = pd.concat(pd.read_csv(path, sep="\t", na_values="-") for path in paths)
        yield ResultRow(f"  {rule}, {len(paths)}", f"{timings['s'].mean():.1f} s, {timings['max_rss'].max():.0f} MB")


def _build_tiny_config(runner: BenchmarkRunner, tasks: int, rows: int) -> dict[str, Any]:
    named = [
        task | {"name": f"task{number}"} for number, task in zip(range(tasks), cycle(runner.make_short_tasks(rows)))
    ]
    return _SMALL_EVALUATION | {"model": TINY_MODEL, "tasks": named}


def benchmark_many_tasks(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    importing = [sys.executable, "-c", "import torch; from transformers import GPTNeoXForCausalLM"]
    unit = min(runner.time_command(importing)["seconds"] for _ in range(3))
    yield ResultRow("importing torch and a model", f"{unit:.1f} s")
    yield from _time_by_rule(
        runner, "many_tasks", _build_tiny_config(runner, 5 if runner.quick else 20, 32), "report.html"
    )


def benchmark_calibration(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Time calibrated fusion against the training of its probes, on the balanced suite."""
    tasks = runner.make_short_tasks(32)[:2] if runner.quick else runner.make_short_tasks(512)
    config = {"tasks": tasks, "backbone": {"kind": "base"}}
    config |= {"evaluation": {"max_validation_examples": runner.scale_row_count(100)}}
    probes = [f"probes/{task['name']}" for task in tasks]
    trained = runner.run_cpift("calibration", config, *probes)["seconds"]
    runner.run_cpift("calibration", config, "fused", fresh=False)
    fitted = pd.read_csv(runner.directory / "calibration/timings/fuse.tsv", sep="\t")["s"][0]
    yield ResultRow("calibrated fusion", f"{fitted:.0f} s", f"its probes: {trained:.0f} s", trained / fitted)


def benchmark_scaling(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Time a whole run, then runs with ten times the tasks, rows or prompt length."""
    baseline_config, file = _build_tiny_config(runner, 2, 32), runner.directory / "long.jsonl"
    lines = (runner.data_directory / "short/clinc_finance_intent/train.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines[:640]]
    joined = (rows[at] | {"prompt": " ".join(row["prompt"] for row in rows[at : at + 10])} for at in range(0, 640, 10))
    file.write_text("".join(json.dumps(row) + "\n" for row in joined), encoding="utf-8")
    longer = baseline_config | {
        "tasks": [{"name": name, "train": str(file), "max_examples": 32} for name in ("a", "b")]
    }
    configs = {
        "usual": baseline_config,
        "tasks": _build_tiny_config(runner, 20, 32),
        "rows": _build_tiny_config(runner, 2, 320),
        "length": longer,
    }
    for name, config in configs.items():
        measurements = runner.run_cpift("scaling", config, "report.html")
        yield ResultRow(
            f"scaling, {name}", f"{measurements['seconds']:.0f} s, {measurements['peak_bytes'] / 1e6:.0f} MB"
        )
