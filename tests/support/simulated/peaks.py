"""Compares what jobs request with their peak memory on the simulated device, at real sizes.

PYTHONPATH=tests/support python -m simulated.peaks [--models Mistral-7B] [--lengths 512] [--cards 8] [--gb 80]
"""

import argparse
import gc
import json
import os
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from cpift.checkpoint.manifest import Manifest
from cpift.checkpoint.safetensors_io import Checkpoint, get_fp32_dtypes
from cpift.config.phase_defaults import Hyperparameters
from cpift.config.schema import Lora
from cpift.data.dataset import Example
from cpift.errors import JobInterrupted
from cpift.evaluation.generation import GenerationRequest, generate_tokens
from cpift.evaluation.validation import compute_validation_metrics
from cpift.merging.base import MergeInputs
from cpift.merging.layerwise.calibrated import CalibratedMerge
from cpift.models.backends.flash_decoding import FlashDecodeState
from cpift.models.backends.padded_decoding import PaddedDecodeState
from cpift.models.lora.model import LoraModel
from cpift.models.model import LoadedModel
from cpift.models.runtime import Runtime
from cpift.resources import constants
from cpift.resources.estimator import GPU_PROCESS_BYTES, ResourceEstimator
from cpift.resources.memory import plan_inference
from cpift.resources.model_dimensions import ModelDimensions
from cpift.resources.workload import Hardware, TrainingWorkload, Workload
from cpift.training.checkpointing import CheckpointManager
from cpift.training.lora_trainer import LoraTrainer
from cpift.training.sampling import Stage
from cpift.training.trainer import Trainer, ValidationPlan
from cpift.utils.job_context import JobContext
from simulated import device, meta_tensors
from simulated.shapes import SHAPES, create_sparse_base_model

BATCH, ROWS, FROZEN_FRACTION = 16, 1000, 0.04  # the last stage of five tasks
_MOVING_WEIGHTS = (
    (LoadedModel, "load_weights"),
    (LoadedModel, "save_checkpoint"),
    (CheckpointManager, "_save_or_load"),
    (Trainer, "_begin_stage"),
    (LoraModel, "freeze_elements"),
)
_FIT_MOVING_WEIGHTS = ((CalibratedMerge, "write_checkpoint"),)


def build_estimator(base, length, gpu_count, gb):
    nodes = -(-gpu_count // 8)
    unlimited = {"node_bytes": None, "longest_minutes": 1440, "training_jobs": None}
    gpus = {"uses_gpus": True, "asked_gpus": gpu_count // nodes, "node_gpus": 8, "gpu_bytes": gb * 10**9}
    counts = {"kept": ROWS, "tokens": ROWS * length, "supervised_tokens": ROWS * length, "longest": length}
    summary = {"splits": dict.fromkeys(("train", "validation", "test"), counts)}
    return ResourceEstimator(
        Hardware(cluster=True, cpus=1, nodes=nodes, **gpus, **unlimited), ModelDimensions.load(base), {"a": summary}
    )


def make_examples(count, length):
    """Return the worst case for memory: every token is supervised, and no rows share a prefix."""
    return [Example(np.full(length, row), np.ones(length, bool)) for row in range(count)]


@contextmanager
def measure_peaks(request, ranks, gb, moving_weights=_MOVING_WEIGHTS):
    """Yield a runtime, and a dict that receives the requested and peak memory. Process overhead counts as estimated."""
    host, result = device.MemoryTracker(), {}
    gc.collect()
    device.gpu.memory.pop_peak()
    with ExitStack() as stack:
        stack.enter_context(meta_tensors.mock_disk_io())
        for owner, name in moving_weights:
            stack.enter_context(
                patch.object(owner, name, meta_tensors.track_host_memory(getattr(owner, name), host, FROZEN_FRACTION))
            )
        if ranks > 1:
            torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
            stack.callback(torch.distributed.destroy_process_group)
        usable = constants.get_usable_gpu_bytes(gb * 10**9)
        yield Runtime(torch.device(device.NAME, 0), torch.bfloat16, 0, ranks, usable_gpu_bytes=usable), result
    result["gpu"] = request.gpu_bytes, device.gpu.memory.pop_peak()
    result["host"] = request.host_bytes, request.gpus * (GPU_PROCESS_BYTES + host.peak)


def open_model(base, runtime, for_training, lora=None):
    model = LoraModel(base, runtime, lora) if lora else LoadedModel(base, runtime, for_training)
    model.load_weights(Checkpoint(base, model.manifest).read_block)
    return model


def _get_frozen_offsets(block):
    return np.zeros(int(FROZEN_FRACTION * block.size), np.int32)


def measure_training_peaks(base, length, gpu_count, gb, lora):
    """Measure two micro-batches, validation, checkpointing and saving. Return None if `check` would reject the job."""
    estimator = build_estimator(base, length, gpu_count, gb)
    options = {"repeats_small_task": False, "save_every_steps": 1, "keeps_best": True, "passes": {"a": 1}}
    training = TrainingWorkload(batch_size=BATCH, max_length=length, frozen_share=FROZEN_FRACTION, lora=lora, **options)
    request = estimator.estimate_request(Workload(title="", work="training", training=training, tasks={"train": ["a"]}))
    if request.gpu_bytes > estimator.usable_gpu_bytes:
        return None
    with measure_peaks(request, gpu_count, gb) as (runtime, result), tempfile.TemporaryDirectory() as directory:
        model, checkpoint_manager = open_model(base, runtime, True, lora), CheckpointManager(Path(directory), runtime)
        get_all_microbatches = model.get_local_microbatches
        model.get_local_microbatches = lambda *arguments: get_all_microbatches(*arguments)[
            :2
        ]  # later passes hold no more than the second
        core = SimpleNamespace(
            size=int(FROZEN_FRACTION * model.manifest.parameter_count),
            get_offsets=_get_frozen_offsets if lora else lambda _: np.empty(0, int),
        )
        checks = ValidationPlan({"a": make_examples(gpu_count * 4096 // length, length)})
        trainer = (LoraTrainer if lora else Trainer)(
            model, Hyperparameters(1e-5, 1, 1, BATCH, length, 0.1, 0, 1), checkpoint_manager, 0, 1, {"a": core}, checks
        )
        with suppress(JobInterrupted):
            trainer.run([Stage(make_examples(BATCH, length), ["a"])])
        checkpoint_manager.load_checkpoint(
            checkpoint_manager.find_latest_checkpoint()[0], trainer._get_checkpoint_tensors()
        )
        model.save_checkpoint(Path(directory) / "model", get_fp32_dtypes(model.manifest))
        result["plan"] = trainer.memory_plan[:3]
    return result


def measure_generation_peaks(base, length, gb):
    estimator = build_estimator(base, length, 1, gb)
    request = estimator.estimate_request(
        Workload(title="", work="inference", tasks={"test": ["a"]}, row_limits={"test": ROWS})
    )
    if request.gpu_bytes > estimator.usable_gpu_bytes:
        return None
    with measure_peaks(request, 1, gb) as (runtime, result):
        model, plan = (
            open_model(base, runtime, False),
            plan_inference(estimator.model, 2, length, ROWS, estimator.usable_gpu_bytes),
        )
        compute_validation_metrics(model, {"a": make_examples(4096 // length, length)})
        # One full batch. The cache has room for whole answers from the start, and most rows end early.
        requests = [GenerationRequest([5] * (length // 2 + 1), length // 2 - 1)] * (plan.kv_cache_tokens // length)
        tokens = iter([[7] * len(requests), [7] * len(requests), [7, 7, 1, 7] * len(requests), [1] * len(requests)])
        with _script_next_tokens(tokens):
            generate_tokens(model, requests, [1])
    return result


@contextmanager
def _script_next_tokens(tokens):
    """Make each decoding step run as usual, but return the next list of `tokens`."""

    def wrap_step(method):
        return lambda *arguments: next(tokens)[: len(method(*arguments))]

    with ExitStack() as stack:
        for owner, name in product((PaddedDecodeState, FlashDecodeState), ("prefill", "decode_step")):
            stack.enter_context(patch.object(owner, name, wrap_step(getattr(owner, name))))
        yield


def measure_merge_peaks(base, length, gb):
    """Measure the GPU peak of calibrated fusion, on two layers (the peak is per layer) and two batches per task."""
    estimator, tasks = build_estimator(base, length, 1, gb), ["a", "b"]
    request = estimator.estimate_request(Workload(title="", work="inference", fits=True, models_read=2 + len(tasks)))
    if request.gpu_bytes > estimator.usable_gpu_bytes:
        return None
    with (
        measure_peaks(request, 1, gb, _FIT_MOVING_WEIGHTS) as (runtime, result),
        tempfile.TemporaryDirectory() as directory,
    ):
        manifest, core = Manifest.load(base), SimpleNamespace(get_offsets=lambda _: np.empty(0, int))
        models = Checkpoint(base, manifest)
        sources = MergeInputs(manifest, models, dict.fromkeys(tasks, models), dict.fromkeys(tasks, core))
        with meta_tensors.mock_layerwise_solver(runtime):
            merge = CalibratedMerge(
                sources,
                base,
                dict.fromkeys(tasks, make_examples(8192 // length, length)),
                {},
                JobContext(Path(directory)),
                "auto",
            )
            merge.write_checkpoint(Path(directory) / "fused", for_training=True)
    return {"gpu": result["gpu"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 1024, 2048, 4096])
    parser.add_argument("--cards", nargs="+", type=int, default=[1, 2, 4, 8, 16])
    parser.add_argument("--gb", nargs="+", type=int, default=[24, 40, 80])
    parser.add_argument("--lora", choices=["bf16", "4bit"])
    parser.add_argument("--fit", action="store_true", help="also calibrated fusion of five tasks")
    arguments = parser.parse_args()
    lora = arguments.lora and Lora(quantize="4bit" if arguments.lora == "4bit" else None)
    os.environ["HF_HUB_OFFLINE"] = "1"
    device.install(capacity=np.inf, meta_dispatch=meta_tensors.run_on_meta)
    with tempfile.TemporaryDirectory() as directory:
        base_of = cache(
            lambda name, **changes: create_sparse_base_model(Path(tempfile.mkdtemp(dir=directory)), name, **changes)
        )
        for name, length, gpu_count, gb in product(arguments.models, arguments.lengths, arguments.cards, arguments.gb):
            case = {"model": name, "length": length, "cards": gpu_count, "gb": gb}
            jobs = {"training": measure_training_peaks(base_of(name), length, gpu_count, gb, lora)}
            jobs |= {"generation": measure_generation_peaks(base_of(name), length, gb)} if gpu_count == 1 else {}
            jobs |= (
                {"fit": measure_merge_peaks(base_of(name, num_hidden_layers=2), length, gb)} if arguments.fit else {}
            )
            for job, peaks in jobs.items():
                print(json.dumps(case | {"job": job} | (peaks or {"refused": True})), flush=True)


if __name__ == "__main__":
    main()
