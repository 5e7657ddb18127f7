"""Training speed, and the whole pipeline, against TRL's SFTTrainer on the same tokens."""

import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from bench import DTYPE, MINIMAL_VALIDATION, BenchmarkRunner, Measurements, ResultRow
from cpift.checkpoint.manifest import Manifest
from cpift.config import parse_config
from cpift.data.dataset import read_examples
from cpift.execution.launcher import WORKER_ENVIRONMENT
from cpift.snakemake_integration.rule_resources import BASE_MODEL
from cpift.training.sampling import sample_mixture
from trl_settings import SEQUENTIAL_SAMPLING, TUNED, compute_cpift_throughput, compute_trl_throughput

_ONE_EPOCH = MINIMAL_VALIDATION | {
    "retention": False,
    "backbone": {"learning_rate": 3e-4, "epochs": 1, "balance": 0, "skip_learnt": False, "loss_over": "tokens"},
}


def _run_trl(
    runner: BenchmarkRunner, name: str, config: Mapping[str, Any], options: Mapping[str, Any], tuned: bool
) -> Measurements:
    """Train with TRL on the same batches and learning rates as the backbone in the output directory `name`."""
    root, parsed = runner.directory / name, parse_config({"model": "-", **config})
    settings = parsed.get_hyperparameters("backbone")
    data = {
        task: read_examples(root / f"data/{task}/train.parquet", settings.max_length)
        for task in parsed.train_task_names
    }
    examples = sample_mixture(data, parsed.train_task_names, 1, parsed.seed)
    steps, peak = (
        -(-len(examples) // settings.batch_size),
        settings.peak_learning_rate,
    )
    request = {
        "model": str(root / BASE_MODEL),
        "rows": [
            {"input_ids": e.input_ids.tolist(), "labels": np.where(e.loss_mask, e.input_ids, -100).tolist()}
            for e in examples
        ],
        "rates": [peak * settings.get_schedule_factor(step, steps) for step in range(1, steps + 1)],
        "options": {"per_device_train_batch_size": settings.batch_size, "bf16": torch.bfloat16 == DTYPE, **options},
        "lora": parsed.lora
        and {"r": parsed.lora.rank, "lora_alpha": parsed.lora.alpha, "target_modules": "all-linear"},
    }
    return runner.run_peer_script("trl_train.py", request, WORKER_ENVIRONMENT if tuned else {})


def _measure_matmul_flops() -> float:
    """Return the highest FLOP/s of several large matrix products."""
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix, seconds = torch.randn(size, size, dtype=DTYPE, device=device), []
    for _ in range(30):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def _count_flops_per_token(runner: BenchmarkRunner, name: str) -> float:
    """Count 6 FLOPs per weight and token in the layers, and per supervised token in the head. Attention is excluded."""
    manifest = Manifest.load(runner.directory / name / BASE_MODEL)
    tables = (runner.directory / name).glob("data/*/train.parquet")
    supervised = np.concatenate([mask for table in tables for mask in pd.read_parquet(table)["loss_mask"]]).mean()
    layers = sum(info.numel for info in manifest.trainable_tensors if info.layer is not None)
    return float(6 * (layers + supervised * manifest.vocabulary * manifest.hidden_size))


def benchmark_training(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    configs: dict[str, dict[str, Any]] = {
        "short": _ONE_EPOCH | {"tasks": runner.make_short_tasks(20 if runner.quick else 48)}
    }
    if not runner.quick:
        configs["gsm8k"] = _ONE_EPOCH | {"tasks": [runner.make_gsm8k_task(64)], "train": {"batch_size": 8}}
    settings = {"grouped": TUNED["grouped"]} if runner.quick else {"defaults": SEQUENTIAL_SAMPLING, **TUNED}
    for name, config in configs.items():
        runner.run_cpift(name, config, "backbone")
        steps = pd.read_parquet(runner.directory / name / "training/backbone.parquet")
        cpift_result = compute_cpift_throughput(steps)
        for label, options in settings.items():
            measurements = runner.measure_cached(
                f"{name}-{label}", partial(_run_trl, runner, name, config, options, label in TUNED)
            )
            peer_result = compute_trl_throughput(measurements)
            yield ResultRow(
                f"training, {name}",
                f"{cpift_result:.0f} tokens/s",
                f"TRL {label}: {peer_result:.0f}",
                cpift_result / peer_result,
            )
            if label == "defaults":
                gaps = (steps["loss"] / [step["loss"] for step in measurements["steps"]] - 1).abs()
                yield ResultRow("  a step's loss, against TRL's", f"{gaps.mean():.2%} off, at most {gaps.max():.2%}")
        used, limit = cpift_result * _count_flops_per_token(runner, name), _measure_matmul_flops()
        yield ResultRow("  GFLOP/s", f"{used / 1e9:.0f}", f"matmul: {limit / 1e9:.0f}", used / limit)


def benchmark_low_rank(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    full = _ONE_EPOCH | {"tasks": runner.make_short_tasks(48)}
    rates, adapted = [], full | {"lora": True}
    for name, config in {"full": full, "lora": adapted}.items():
        runner.run_cpift(name, config, "backbone")
        rates.append(compute_cpift_throughput(pd.read_parquet(runner.directory / name / "training/backbone.parquet")))
    peer_result = compute_trl_throughput(
        runner.measure_cached("lora", partial(_run_trl, runner, "lora", adapted, SEQUENTIAL_SAMPLING, tuned=False))
    )
    for label, rate in {"full training": rates[0], "TRL defaults": peer_result}.items():
        yield ResultRow("training, LoRA", f"{rates[1]:.0f} tokens/s", f"{label}: {rate:.0f}", rates[1] / rate)


def benchmark_freezing(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Time a staged backbone's second stage with and without the first task's core frozen."""
    config = {
        "tasks": runner.make_short_tasks(480)[:2],
        "probe": {"epochs": 0.1},
        "backbone": {"kind": "staged"},
        "core": {"percent": 5},
        "cluster": {"threshold": 1},
        "evaluation": {"max_validation_examples": 8},
        "baselines": ["no_freezing"],
    }
    tables = [f"{branch}training/backbone.parquet" for branch in ("", ".cpift/ablations/no_freezing/")]
    rates = []
    for table in tables:
        runner.run_cpift("freezing", config, table, fresh=table == tables[0])
        rates.append(
            compute_cpift_throughput(pd.read_parquet(runner.directory / "freezing" / table).query("stage == 2"))
        )
    yield ResultRow("training, 5% frozen", f"{rates[0]:.0f} tokens/s", f"unfrozen: {rates[1]:.0f}", rates[0] / rates[1])


def benchmark_pipeline(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    config = {"tasks": runner.make_short_tasks(512)}
    cpift_result = runner.run_cpift("pipeline", config, "final")["seconds"]
    peer_result = runner.measure_cached("pipeline", partial(_run_trl, runner, "pipeline", config, {}, tuned=False))[
        "seconds"
    ]
    yield ResultRow(
        "the pipeline up to final/",
        f"{cpift_result:.0f} s",
        f"a TRL epoch: {peer_result:.0f} s",
        peer_result / cpift_result,
    )
