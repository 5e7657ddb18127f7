"""Times training beside TRL, and generation beside transformers, on a model with random weights. Works offline."""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from cpift.checkpoint.manifest import Manifest
from cpift.config.schema import Lora
from cpift.data.dataset import Example, count_tokens
from cpift.evaluation.generation import GenerationRequest, generate_tokens
from cpift.execution.launcher import WORKER_ENVIRONMENT
from cpift.models.backends.model_modes import generation_mode
from cpift.models.model import LoadedModel
from cpift.models.runtime import Runtime
from cpift.resources.gpu_devices import list_visible_gpus
from cpift.training.sampling import Stage
from cpift.utils.files import read_json, write_json
from random_models import create_random_llama, load_model, make_random_examples, train_model
from trl_settings import SEQUENTIAL_SAMPLING, TUNED, WARM_UP_STEPS, compute_cpift_throughput, compute_trl_throughput

# Dense bf16, from NVIDIA's data sheets. The first name that matches counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100": 989, "H200": 989, "B200": 2250, "A100": 312, "L40S": 362, "4090": 165}
_BATCH_SIZE = 16
# Step count, minimum row length and maximum row length.
_WORKLOADS = {"very short rows": (24, 20, 50), "short rows": (18, 80, 260), "long rows": (10, 600, 1024)}
_PROMPT_TOKENS, _ANSWER_TOKENS, _REQUEST_COUNTS = (60, 140), (20, 200), (32, 256)


def _free_gpu_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _time_trl(
    directory: Path, workloads: Mapping[str, list[Example]], lora: Lora | None, options: Mapping[str, Any]
) -> dict[str, float]:
    """Train on the workloads in turn, in one process. Return each one's tokens per second, or none if TRL fails."""
    rows = [row for workload in workloads.values() for row in workload]
    request = {
        "model": str(directory / "source"),
        "rows": [
            {"input_ids": e.input_ids.tolist(), "labels": np.where(e.loss_mask, e.input_ids, -100).tolist()}
            for e in rows
        ],
        "rates": [1e-4] * (len(rows) // _BATCH_SIZE),
        "options": {
            "per_device_train_batch_size": _BATCH_SIZE,
            "bf16": torch.cuda.is_available(),
            **SEQUENTIAL_SAMPLING,
            **options,
        },
        "lora": lora and {"r": lora.rank, "lora_alpha": lora.alpha, "target_modules": "all-linear"},
        "saves": False,
    }
    write_json(directory / "request.json", request)
    # With several visible GPUs, TRL would use DataParallel.
    one_gpu = ["env", f"CUDA_VISIBLE_DEVICES={(list_visible_gpus() or [''])[0]}", sys.executable]
    script = Path(__file__).parent / "peers/trl_train.py"
    done = subprocess.run(
        [*one_gpu, script, directory / "request.json", directory / "trl.json"], capture_output=True, text=True
    )
    if done.returncode:
        print("TRL failed:", *done.stderr.splitlines()[-1:])
        return {}
    steps = iter(read_json(directory / "trl.json")["steps"])
    return {
        name: compute_trl_throughput({"steps": list(islice(steps, len(rows) // _BATCH_SIZE))})
        for name, rows in workloads.items()
    }


def _group_by_length(rows: list[Example]) -> list[Example]:
    """Sort the timed rows, as TRL's `group_by_length` sorts each 50 batches."""
    untimed_count = WARM_UP_STEPS * _BATCH_SIZE
    return rows[:untimed_count] + sorted(rows[untimed_count:], key=lambda row: -len(row.input_ids))


def _count_flops_per_token(manifest: Manifest, rows: list[Example], lora: Lora | None) -> float:
    """Count training FLOPs without attention. The head runs only on supervised tokens, and LoRA freezes the weights."""
    layers = sum(info.numel for info in manifest.trainable_tensors if info.layer is not None)
    supervised = sum(len(row.target_ids) for row in rows) / count_tokens(rows)
    return (4 if lora else 6) * (layers + supervised * manifest.vocabulary * manifest.hidden_size)


def time_training(directory: Path, runtime: Runtime, lora: Lora | None, peak_tflops: float | None, peers: bool) -> None:
    sizes = _WORKLOADS if runtime.on_gpu else {"long rows": (5, 10, 30)}
    workloads = {name: make_random_examples(steps * _BATCH_SIZE, *lengths) for name, (steps, *lengths) in sizes.items()}
    model = load_model(directory / "base", runtime, lora)
    manifest = model.manifest

    def print_rates(trainer: str, rates: Mapping[str, float]) -> None:
        for name, rate in rates.items():
            tflops = rate * _count_flops_per_token(manifest, workloads[name], lora) / 1e12
            mfu = f", {tflops / peak_tflops:.0%} MFU" if peak_tflops else ""
            print(f"training on {name}, {trainer}: {rate:,.0f} tokens/s{mfu}", flush=True)

    def train_once(model: LoadedModel, rows: list[Example]) -> pd.DataFrame:
        gc.collect()  # frees the previous optimizer
        return train_model(model, Path(tempfile.mkdtemp(dir=directory)), Stage(rows), _BATCH_SIZE)

    print_rates("cpift", {name: compute_cpift_throughput(train_once(model, rows)) for name, rows in workloads.items()})
    model.prepare_training(step_count=10**9, token_count=10**12)
    first_step = train_once(model, make_random_examples(_BATCH_SIZE, *sizes["long rows"][1:]))
    print(f"compiling: {first_step['seconds'][0]:.0f} s")
    print_rates(
        "cpift compiled", {name: compute_cpift_throughput(train_once(model, rows)) for name, rows in workloads.items()}
    )
    del model
    _free_gpu_memory()
    if not peers:
        return
    print_rates("TRL's defaults", _time_trl(directory, workloads, lora, {}))
    tuned = TUNED["grouped"] | SEQUENTIAL_SAMPLING | {"use_liger_kernel": runtime.on_gpu}
    grouped = {name: _group_by_length(rows) for name, rows in workloads.items()}
    if lora:
        tuned |= {"model_init_kwargs": {"dtype": "bfloat16"}}
        # Two passes keep the activations of long rows in memory, which is faster than recomputing them.
        halved = tuned | {"per_device_train_batch_size": _BATCH_SIZE // 2, "gradient_accumulation_steps": 2}
        print_rates("TRL tuned", _time_trl(directory, {"long rows": grouped.pop("long rows")}, lora, halved))
    print_rates("TRL tuned", _time_trl(directory, grouped, lora, tuned))


def _generate_with_transformers(model: LoadedModel, requests: list[GenerationRequest]) -> None:
    """Generate with transformers, in one batch that runs until its longest answer ends."""
    network: Any = model.model_with_loss.model
    prompts = [torch.tensor(request.prompt, device=model.runtime.device) + 1 for request in requests]
    ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
    options = {
        "max_new_tokens": max(request.max_new_tokens for request in requests),
        "eos_token_id": None,
        "pad_token_id": 0,
    }
    with generation_mode(network):
        network.generate(ids, attention_mask=ids > 0, do_sample=False, **options).tolist()


def time_generation(directory: Path, runtime: Runtime) -> None:
    model = load_model(directory / "base", runtime, for_training=False)
    generators: dict[str, Callable[[list[GenerationRequest]], object]] = {
        "cpift": partial(generate_tokens, model, stop_token_ids=()),
        "transformers": partial(_generate_with_transformers, model),
    }
    for count in _REQUEST_COUNTS if runtime.on_gpu else [2]:
        limits = np.random.default_rng(0).integers(*_ANSWER_TOKENS, count).tolist()
        requests = [
            GenerationRequest(e.input_ids.tolist(), n)
            for e, n in zip(make_random_examples(count, *_PROMPT_TOKENS), limits, strict=True)
        ]
        for name, generate in generators.items():
            generate([request._replace(max_new_tokens=5) for request in requests])
            started = time.perf_counter()
            generate(requests)
            print(f"{count} answers, {name}: {time.perf_counter() - started:.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=["tiny", "1B", "7B"], help="7B trains an adapter, and tiny needs no GPU")
    parser.add_argument("--peak-tflops", type=float, help="dense bf16; the default goes by the GPU's name")
    parser.add_argument("--without-trl", action="store_true")
    arguments = parser.parse_args()
    os.environ.update(WORKER_ENVIRONMENT | os.environ | {"HF_HUB_OFFLINE": "1"})
    runtime = Runtime.initialize(arguments.size != "tiny", "auto", min(4, os.cpu_count() or 1))
    device_name = torch.cuda.get_device_name() if runtime.on_gpu else "the CPU"
    peak = arguments.peak_tflops or next((tflops for name, tflops in _PEAK_TFLOPS.items() if name in device_name), None)
    print(
        f"{arguments.size} on {device_name}"
        + (f", of {peak:g} TFLOP/s" if peak else "; give --peak-tflops for the MFU")
    )
    with tempfile.TemporaryDirectory() as name:
        directory = create_random_llama(Path(name), arguments.size, runtime.device).parent
        # Generation is timed before training, which compiles the model.
        time_generation(directory, runtime)
        _free_gpu_memory()
        time_training(directory, runtime, Lora() if arguments.size == "7B" else None, peak, not arguments.without_trl)


if __name__ == "__main__":
    main()
