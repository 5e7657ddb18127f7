"""Delta tables, cores, overlap and fusion of synthetic bf16 checkpoints, against mergekit's TIES."""

import shutil
from collections.abc import Iterator
from functools import cache, partial
from os import cpu_count, devnull
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer

from bench import MODEL, BenchmarkRunner, Measurements, ResultRow
from cpift.checkpoint.manifest import BLOCK_ELEMENTS, Block, Manifest, TensorInfo
from cpift.checkpoint.safetensors_io import Array, write_checkpoint
from cpift.models.meta_init import build_meta_model
from cpift.utils.files import remove_path, write_json
from cpift.utils.seeding import derive_seed

# Hidden size, intermediate size and layer count. The first shape is SmolLM2-360M's.
_SHAPES = {"360M": (960, 2560, 32), "1B": (1536, 4096, 38), "3B": (2688, 7168, 38)}


@cache
def _get_noise_pool() -> Array:
    return np.random.default_rng(0).standard_normal(8 * BLOCK_ELEMENTS, np.float32)


def _generate_block(task: int, block: Block) -> Array:
    """Return synthetic weights, sliced from one pool of noise because drawing billions of numbers is slow."""

    def get_noise(*seed: object) -> Array:
        return _get_noise_pool()[derive_seed(*seed, block) % (7 * BLOCK_ELEMENTS) :][: block.size]

    return (0.02 * get_noise("base") + (0.001 * get_noise(task) if task else 0)).astype(ml_dtypes.bfloat16)


def _make_models(directory: Path, size: str, tasks: int) -> list[str]:
    """Write the base model and one checkpoint per task, and return their paths."""
    seed, (hidden, inner, layers) = directory / "seed", _SHAPES[size]
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": hidden // 192}
    shape = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    AutoConfig.from_pretrained(MODEL, **shape, **heads).save_pretrained(seed)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(seed)
    parameters = build_meta_model(seed, torch.bfloat16, False).named_parameters()
    manifest = Manifest({name: TensorInfo(name, list(p.shape), "BF16") for name, p in parameters})
    models = [directory / f"model{task}" for task in range(tasks + 1)]
    for task, model in enumerate(models):
        if not model.exists():
            write_checkpoint(model, seed, manifest, {}, partial(_generate_block, task), cpu_count() or 1)
    return list(map(str, models))


def _warm_page_cache(models: list[str]) -> None:
    for file in (file for model in models for file in Path(model).iterdir()):
        with file.open("rb") as source, open(devnull, "wb") as sink:
            shutil.copyfileobj(source, sink)


def _run_cpift_merge(runner: BenchmarkRunner, models: list[str]) -> Measurements:
    _warm_page_cache(models)
    tasks = [{"name": Path(model).name, "checkpoint": model} for model in models[1:]]
    config = {"model": models[0], "tasks": tasks, "fusion": {"omega": 1}}
    return runner.run_cpift("merging", config, "fused", "overlap.parquet")


def _run_mergekit(runner: BenchmarkRunner, models: list[str]) -> Measurements:
    _warm_page_cache(models)
    recipe, merged = runner.directory / "ties.yaml", runner.directory / "ties"
    sources = [{"model": model, "parameters": {"density": 0.01, "weight": 1}} for model in models[1:]]
    dtypes = {"dtype": "float32", "out_dtype": "bfloat16"}
    write_json(recipe, {"merge_method": "ties", "base_model": models[0], "models": sources, **dtypes})
    measurements = runner.time_command([runner.install_peer_program("mergekit", "mergekit-yaml"), recipe, merged])
    remove_path(merged)
    return measurements


def benchmark_merging(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    tasks = 2 if runner.quick else 5
    models = _make_models(runner.directory / "models-360M", "360M", tasks)
    cpift_result, peer_result = (
        _run_cpift_merge(runner, models),
        runner.measure_cached("merging", partial(_run_mergekit, runner, models)),
    )
    for work, key, scale, unit in (
        (f"merging {tasks} of 360M", "seconds", 1, "s"),
        ("  memory", "peak_bytes", 1e6, "MB"),
    ):
        shown = [f"{measurements[key] / scale:.1f} {unit}" for measurements in (cpift_result, peer_result)]
        yield ResultRow(work, shown[0], f"mergekit: {shown[1]}", peer_result[key] / cpift_result[key])


def benchmark_merging_sizes(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Time merges of two checkpoints per size, so that all inputs fit in the page cache of a 24 GB machine."""
    for size in _SHAPES:
        measurements = _run_cpift_merge(runner, _make_models(runner.directory / "models", size, tasks=2))
        yield ResultRow(
            f"merging two of {size}", f"{measurements['seconds']:.1f} s, {measurements['peak_bytes'] / 1e6:.0f} MB"
        )
        for directory in ("models", "merging"):
            remove_path(runner.directory / directory)
