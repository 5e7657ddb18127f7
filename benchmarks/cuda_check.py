"""Checks the CUDA path against the CPU's, on one GPU and under FSDP2. Works offline."""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file

from cpift.checkpoint.manifest import Manifest
from cpift.checkpoint.safetensors_io import get_fp32_dtypes
from cpift.cores.selection import CoreMask
from cpift.data.dataset import Example
from cpift.errors import JobInterrupted, UserError
from cpift.evaluation.generation import GenerationRequest, generate_tokens
from cpift.execution.launcher import WORKER_ENVIRONMENT
from cpift.models.model import LoadedModel
from cpift.models.runtime import Runtime
from cpift.training.sampling import Stage
from random_models import create_random_llama, load_model, make_random_examples, train_model


def create_tiny_model(directory: Path) -> None:
    """Create a tiny Llama, and a core that contains its even-indexed elements."""
    manifest = Manifest.load(create_random_llama(directory, "tiny"))
    rows = [(info.name, index) for info in manifest.trainable_tensors for index in range(0, info.numel, 2)]
    pd.DataFrame(rows, columns=["tensor", "index"]).to_parquet(directory / "core.parquet")


def save_and_flatten_weights(model: LoadedModel, directory: Path) -> torch.Tensor:
    """Save `model` and return its weights as one vector, whose even indices are the core."""
    model.save_checkpoint(directory, get_fp32_dtypes(model.manifest))
    return torch.cat([values.flatten() for _, values in sorted(load_file(directory / "model.safetensors").items())])


def check_training(model_directory: Path, directory: Path, runtime: Runtime) -> dict[str, bool]:
    base, stage, calls = model_directory / "base", Stage(make_random_examples(48, 5, 200), ["even"]), itertools.count(1)
    reference, model, interrupted, resumed, compiled = (
        load_model(base, r) for r in (Runtime(torch.device("cpu"), torch.float32), *[runtime] * 4)
    )
    cores, start = (
        {"even": CoreMask(model_directory / "core.parquet", model.manifest)},
        save_and_flatten_weights(model, directory / "start"),
    )
    expected = train_model(reference, directory / f"reference-{runtime.rank}", stage, 8, cores=cores)
    actual = train_model(model, directory / "unbroken", stage, 8, cores=cores)
    compiled.prepare_training(step_count=10**9, token_count=10**12)
    actual_compiled = train_model(compiled, directory / "compiled", stage, 8, cores=cores)
    with suppress(JobInterrupted):
        train_model(interrupted, directory / "broken", stage, 8, cores=cores, stop_requested=lambda: next(calls) == 3)
    attempts = train_model(resumed, directory / "broken", stage, 8, cores=cores)["attempt"].tolist()
    trained, columns = save_and_flatten_weights(model, directory / "trained"), ["loss", "grad_norm"]
    # Some CUDA kernels are nondeterministic, so the resumed weights' error is compared with the size of the update.
    training_distance, resume_distance = (
        float((trained - other).abs().sum())
        for other in (start, save_and_flatten_weights(resumed, directory / "resumed"))
    )
    tolerance = 1e-3 if runtime.dtype == torch.float32 else 3e-2
    return {
        "loss and gradient": np.allclose(actual[columns], expected[columns], rtol=tolerance),
        "compiled loss and gradient": np.allclose(actual_compiled[columns], expected[columns], rtol=tolerance),
        "freezing": training_distance > 0 and torch.equal(trained[::2], start[::2]),
        "resume": attempts == [1, 1, 1, 2, 2, 2] and resume_distance <= 0.02 * training_distance,
    }


@torch.no_grad()
def check_inference(model_directory: Path, runtime: Runtime) -> dict[str, bool]:
    reference, model = (
        load_model(model_directory / "base", r) for r in (Runtime(torch.device("cpu"), torch.float32), runtime)
    )
    rows = make_random_examples(8, 5, 200)
    first_examples = rows[0], Example(rows[0].input_ids + 1, rows[0].loss_mask)
    second_losses = [
        model.model_with_loss([first_example, rows[1]]).losses[len(first_example.target_ids) :].cpu()
        for first_example in first_examples
    ]
    requests = [GenerationRequest(example.input_ids.tolist(), 4) for example in rows]
    matches = [a == b for a, b in zip(*(generate_tokens(m, requests, [0]) for m in (reference, model)), strict=True)]
    return {
        "packing isolation": model.backend.name != "padded" and torch.equal(*second_losses),
        "generation": sum(matches) >= (8 if runtime.dtype == torch.float32 else 5),
    }


def run_checks(model_directory: Path, cuda: bool) -> bool:
    passed = True
    for precision in ("fp32", "bf16"):
        runtime = Runtime.initialize(cuda, precision, 1)
        mode = f"FSDP2 on {runtime.world_size} rank(s)" if runtime.is_distributed else "alone"
        results = check_training(model_directory, model_directory / f"{mode} {precision}", runtime)
        results |= {} if runtime.is_distributed else check_inference(model_directory, runtime)
        for name, is_ok in results.items() if runtime.rank == 0 else ():
            print(f"{runtime.device.type}, {mode}, {precision}, {name}: {'ok' if is_ok else 'FAILED'}", flush=True)
        passed &= all(results.values())
    return passed


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try the script itself, without a GPU")
    parser.add_argument("--rank-of", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    cuda = not arguments.cpu
    if arguments.rank_of:
        return run_checks(arguments.rank_of, cuda)
    os.environ.update(WORKER_ENVIRONMENT | os.environ | {"HF_HUB_OFFLINE": "1"})
    with tempfile.TemporaryDirectory() as directory:
        create_tiny_model(model_directory := Path(directory) / "small")
        passed = run_checks(model_directory, cuda)
        ranks = min(2, torch.cuda.device_count()) if cuda else 2
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        passed &= not subprocess.run([sys.executable, *torchrun, *sys.argv, f"--rank-of={model_directory}"]).returncode
    return passed


if __name__ == "__main__":
    try:
        sys.exit(not main())
    except UserError as error:
        sys.exit(str(error))
