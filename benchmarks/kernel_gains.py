"""Measures each CPU kernel's speedup of a training step over torch's operators, with AVX-512 and with AVX2."""

import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional

from bench import DTYPE, BenchmarkRunner, ResultRow
from cpift.checkpoint.safetensors_io import Checkpoint
from cpift.data.dataset import Example
from cpift.execution.launcher import WORKER_ENVIRONMENT
from cpift.models.matmul import ONEDNN_IS_FASTER
from cpift.models.model import LoadedModel
from cpift.models.runtime import Runtime
from cpift.snakemake_integration.rule_resources import BASE_MODEL
from cpift.training.adamw import FusedAdamW
from cpift.training.optimizer import Optimizer
from cpift.utils.files import read_json, write_json

_AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
_AVX2 |= {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
_CPU, _ROUNDS = "cpift.models.backends.cpu", 3
_TORCH_REPLACEMENTS: dict[str, tuple[str, Any]] = {
    "RMSNorm": (f"{_CPU}.norm.RMSNorm.apply", lambda x, w, epsilon: functional.rms_norm(x, w.shape, w, epsilon)),
}
if ONEDNN_IS_FASTER:
    _TORCH_REPLACEMENTS["products"] = f"{_CPU}.linear.matmul_transposed", functional.linear


def _time_kernel_ablations(base: Path, dtype: torch.dtype) -> dict[str, float]:
    """Return the median step time without each kernel. The variants are interleaved to even out machine noise."""
    generator = np.random.default_rng(0)
    batch = [Example(generator.integers(0, 40000, n), np.arange(n) > 0.7 * n) for n in generator.integers(20, 60, 16)]
    models = [LoadedModel(base, Runtime(torch.device("cpu"), dtype, cpu_kernels=on), True) for on in (True, False)]
    for model in models:
        model.load_weights(Checkpoint(base, model.manifest).read_block)
        model.model_with_loss.train()
    cpift_result, without_kernels = ((model, Optimizer(model)) for model in models)
    with patch("cpift.training.optimizer.NumbaAdamW", FusedAdamW):
        variants = {
            "none": cpift_result,
            "all": without_kernels,
            "AdamW": (models[0], Optimizer(models[0])),
        } | dict.fromkeys(_TORCH_REPLACEMENTS, cpift_result)
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(1 + _ROUNDS):
        for name, (model, optimizer) in variants.items():
            with patch(*_TORCH_REPLACEMENTS[name]) if name in _TORCH_REPLACEMENTS else nullcontext():
                started = time.perf_counter()
                model.model_with_loss(batch).losses.mean().backward()
                optimizer.step(1, 1e-6, 0, 1)
                seconds[name].append(time.perf_counter() - started)
    return {name: median(timings[1:]) for name, timings in seconds.items()}


def benchmark_kernels(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    runner.run_cpift("kernels", {"tasks": runner.make_short_tasks(1)}, BASE_MODEL)
    base, answer = runner.directory / "kernels" / BASE_MODEL, runner.directory / "answer.json"
    avx512_variants = [("AVX-512", "bfloat16", {}), ("AVX-512", "float32", {})] if torch.bfloat16 == DTYPE else []
    for label, dtype, limits in [*avx512_variants, ("AVX2", "float32", _AVX2)]:
        runner.time_command([sys.executable, __file__, base, dtype, answer], WORKER_ENVIRONMENT | limits)
        seconds = read_json(answer)
        cpift_result = seconds.pop("none")
        for name, peer_result in seconds.items():
            yield ResultRow(
                f"a step, {label}, {dtype}",
                f"{cpift_result:.2f} s",
                f"without {name}: {peer_result:.2f} s",
                peer_result / cpift_result,
            )


if __name__ == "__main__":
    write_json(Path(sys.argv[3]), _time_kernel_ablations(Path(sys.argv[1]), getattr(torch, sys.argv[2])))
