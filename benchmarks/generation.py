"""Greedy answers of a briefly trained model, against lm-evaluation-harness and llama.cpp."""

from collections.abc import Iterator
from functools import partial
from os import cpu_count
from pathlib import Path
from statistics import fmean

import pandas as pd

from bench import DTYPE, MINIMAL_VALIDATION, BenchmarkRunner, Measurements, ResultRow
from cpift.execution.launcher import WORKER_ENVIRONMENT

_DTYPE_NAME = str(DTYPE).removeprefix("torch.")
_OUTPUTS = ".cpift/outputs/base.parquet"


def benchmark_generation(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    # The harness's batch sizes are the fastest of the powers of two from 16 to 128.
    kinds = {
        "short": (runner.make_short_tasks(96), 500, 64, 64),
        "gsm8k": ([runner.make_gsm8k_task(64)], runner.long_answers, 256, 128),
    }
    if runner.quick:
        kinds = {"few": (runner.make_short_tasks(32), 100, 64, 64)}
    for label, (tasks, prompts, limit, batch_size) in kinds.items():
        # Each kind has a separate model: one trained on both would give short answers to GSM8K.
        name, model = f"answers-{label}", runner.directory / f"answerer-{label}/backbone"
        if not model.exists():
            runner.run_cpift(
                model.parent.name, MINIMAL_VALIDATION | {"tasks": tasks, "backbone": {"epochs": 1}}, "backbone"
            )
        evaluation = {"max_new_tokens": limit, "max_test_examples": prompts // len(tasks)}
        config = {"model": str(model), "tasks": [task | {"metric": "exact_match"} for task in tasks]}
        config |= {"evaluation": evaluation | {"max_validation_examples": 1}}
        runner.run_cpift(name, config, f"data/{tasks[0]['name']}/test.parquet")
        cpift_result = runner.run_cpift(name, config, _OUTPUTS, fresh=False)["seconds"]
        rows = pd.read_parquet(runner.directory / name / _OUTPUTS).query("split == 'test'")
        request = {"model": str(model), "dtype": _DTYPE_NAME, "limit": limit}
        request |= {"prompts": [f"{prompt}\nAnswer:\n" for prompt in rows["prompt"]]}
        harness = partial(
            runner.run_peer_script, "harness_generate.py", request | {"batch_size": batch_size}, WORKER_ENVIRONMENT
        )
        peers = {"the harness": harness}
        if runner.llama_cpp and not runner.quick:
            peers["llama-server"] = partial(_run_llama_cpp, runner, runner.llama_cpp, request)
        for peer, measure in peers.items():
            measurements = runner.measure_cached(f"{name}-{prompts}-{peer}", measure)
            same = fmean(a == b for a, b in zip(rows["prediction"], measurements["answers"], strict=True))
            peer_result = f"{peer}: {measurements['seconds']:.1f} s, {same:.0%} the same"
            work = f"{len(rows)} answers of {rows['prediction'].str.len().mean():.0f} characters"
            yield ResultRow(work, f"{cpift_result:.1f} s", peer_result, measurements["seconds"] / cpift_result)


def _run_llama_cpp(runner: BenchmarkRunner, source: Path, request: Measurements) -> Measurements:
    """Time llama.cpp's server on `request`. The conversion to GGUF is not timed."""
    file = Path(request["model"]).parent.with_suffix(".gguf")
    if not file.exists():
        converter = runner.install_peer_program("trl", "python"), source / "convert_hf_to_gguf.py"
        kind = {"bfloat16": "bf16", "float32": "f32"}[_DTYPE_NAME]
        runner.time_command([*converter, request["model"], f"--outfile={file}", f"--outtype={kind}"])
    server = {"server": str(source / "build/bin/llama-server"), "file": str(file), "threads": cpu_count()}
    return runner.run_peer_script("llama_generate.py", request | server, {})
