"""Tests of the CUDA code path on the simulated GPU, which is installed in a separate process."""

import gc
import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers.models.llama import modeling_llama

from cpift.checkpoint.safetensors_io import Checkpoint
from cpift.data.dataset import Example
from cpift.errors import UserError
from cpift.evaluation.generation import GenerationRequest, generate_tokens
from cpift.models.backends import compiling
from cpift.models.model import LoadedModel
from cpift.models.runtime import Runtime
from cpift.training.sampling import Stage
from lora_helpers import load_lora_model, train_lora
from running import ENVIRONMENT, WARM_ENVIRONMENT
from simulated import device
from tiny import FAMILIES, UNPACKABLE_FAMILIES, add_shared_prefixes, make_random_examples
from training_helpers import make_checkerboard_core, make_trainer

pytestmark = pytest.mark.xdist_group("simulated")
EXAMPLES = add_shared_prefixes(make_random_examples([9, 20, 5, 14, 7, 11, 16, 6, 24]))
EXAMPLES[-4:-2] = EXAMPLES[0], EXAMPLES[0]  # a row that has no token of its own


def _install():
    torch.set_num_threads(1)
    device.install()


@pytest.fixture(scope="module")
def simulate():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _install) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def open_model(base, cuda, precision="bf16"):
    model = LoadedModel(base, Runtime.initialize(cuda, precision, 1, cpu_kernels=False), for_training=True)
    model.load_weights(Checkpoint(base, model.manifest).read_block)
    return model


def train_and_generate(base, directory, precision, cuda):
    model, waits = open_model(base, cuda, precision), []
    before = {name: weight.cpu().clone() for name, weight in model.weights.items()}
    device.gpu.calls.clear()
    cores = make_checkerboard_core(model, directory / "core.parquet")
    run = make_trainer(
        model, directory / str(cuda), cores=cores, stop_requested=lambda: bool(waits.append(device.gpu.waits))
    )
    steps = run.run([Stage(EXAMPLES, ["first"])]).steps
    kept = np.concatenate([(weight.cpu() == before[name]).flatten()[::2] for name, weight in model.weights.items()])
    return {
        "steps": [row[key] for row in steps for key in ("loss", "grad_norm")],
        "kept": kept.all(),
        "waits": np.diff(waits).max(),
        "flash": device.gpu.calls["torch_attn::_varlen_attn_backward"] > 0,
        "answers": generate_tokens(
            model, [GenerationRequest(e.input_ids.tolist(), 2 + n) for n, e in enumerate(EXAMPLES[:6])], [1]
        ),
    }


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_gpu_training_and_generation_match_cpu(simulate, imported_model, tmp_path, family, precision):
    cpu, gpu = (
        simulate(train_and_generate, imported_model(family), tmp_path, precision, cuda) for cuda in (False, True)
    )
    assert gpu["steps"] == pytest.approx(cpu["steps"], rel=1e-4 if precision == "fp32" else 0.04)
    assert gpu["kept"]
    assert gpu["answers"] == cpu["answers"] or precision == "bf16"
    # Gemma caps its scores, and GPT-2 drops some out.
    assert gpu["flash"] == (precision == "bf16" and family not in {*UNPACKABLE_FAMILIES, "gemma2", "gpt2"})
    assert gpu["waits"] == 1 or family in {*UNPACKABLE_FAMILIES, "mixtral"}  # routing reads which experts are used


def train_an_adapter(base, directory, quantize, cuda):
    model, waits = (
        load_lora_model(base, runtime=Runtime.initialize(cuda, "bf16", 1, cpu_kernels=False), quantize=quantize),
        [],
    )
    options = {
        "cores": make_checkerboard_core(model, directory / "core.parquet"),
        "stop_requested": lambda: bool(waits.append(device.gpu.waits)),
    }
    state = train_lora(model, directory / str(cuda), [Stage(EXAMPLES), Stage(EXAMPLES, ["first"])], **options)
    return [row["loss"] for row in state.steps], waits[-1] - waits[-2]


@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_gpu_lora_training_matches_cpu(simulate, imported_model, tmp_path, quantize):
    (cpu, _), (gpu, waits) = (
        simulate(train_an_adapter, imported_model(), tmp_path, quantize, cuda) for cuda in (False, True)
    )
    assert (gpu, waits) == (pytest.approx(cpu, rel=0.01), 1)


def generate_with_oom_count(base, cuda, shortages):
    gc.collect()
    before = device.gpu.memory.live
    model = LoadedModel(base, Runtime.initialize(cuda, "fp32", 1, oom_count=shortages))
    model.load_weights(Checkpoint(base, model.manifest).read_block)
    return generate_tokens(
        model, [GenerationRequest(e.input_ids.tolist(), 5) for e in EXAMPLES[:4]], [1]
    ), device.gpu.memory.live - before


def test_cpu_offloading_does_not_change_generation(simulate, imported_model):
    (cpu, _), (resident, resident_bytes), (offloaded, offloaded_bytes) = (
        simulate(generate_with_oom_count, imported_model(), *case) for case in ((False, 0), (True, 0), (True, 3))
    )
    assert cpu == resident == offloaded
    assert offloaded_bytes < 0.7 * resident_bytes


def open_with_faulty_flash(base, fault):
    reference_kernel = device.kernels.varlen_attention
    faults = {
        "crash": lambda **_: 1 / 0,
        "leak": lambda **kwargs: reference_kernel(**kwargs | {"value": kwargs["value"].flip(0)}),
    }
    with patch.dict(device.kernels.BY_NAME, {"torch_attn::_varlen_attn": faults[fault]}):
        open_model(base, cuda=True)


@pytest.mark.parametrize("fault", ["crash", "leak"])
def test_a_faulty_gpu_kernel_error_names_the_config_key(simulate, imported_model, fault):
    with pytest.raises(UserError, match="`gpu_kernels: false`"):
        simulate(open_with_faulty_flash, imported_model(), fault)


@patch("torch.accelerator.is_available", lambda: False)  # or the compiler would trace the simulated streams
def compile_and_count(base, whole_layers, uses_lora):
    """On the CPU, since the simulated device has no compiler. The flash kernel is the simulated one."""
    graphs = []
    backend = partial(
        lambda compile, *kwargs: graphs.append(1) or compile(*kwargs), torch._dynamo.lookup_backend("aot_eager")
    )
    torch.compiler.reset()
    precision = "bf16" if whole_layers else "fp32"
    runtime = Runtime.initialize(False, precision, 1, cpu_kernels=False)
    plain, fused = (
        load_lora_model(base, runtime=runtime) if uses_lora else open_model(base, False, precision) for _ in range(2)
    )
    for model in (plain, fused):
        model.backend.use_flash = True
        if uses_lora:
            model.reinitialize_adapter(0)
    fused.backend.request_compilation()
    fused.model_with_loss.model.activation_checkpointing_enable()
    counts = []
    compile_counting = partial(compiling.compile_dynamic, backend=backend, fullgraph=True)
    # Compiling replaces the modeling module's RoPE function, which must not reach the next case.
    with (
        patch.object(compiling, "compile_dynamic", compile_counting),
        patch.object(modeling_llama, "apply_rotary_pos_emb", modeling_llama.apply_rotary_pos_emb),
    ):
        for examples in (make_random_examples([9, 20]), EXAMPLES, make_random_examples([41])):
            for model, stance in ((plain, "force_eager"), (fused, "default")):
                with torch.compiler.set_stance(stance), device.kernels.flash_on_cpu():
                    model.model_with_loss.train()(examples).losses.sum().backward()
            counts.append(len(graphs))
    expected, actual = (torch.cat([p.grad.flatten().float() for p in m.parameters.values()]) for m in (plain, fused))
    return counts, float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("whole_layers", "uses_lora", "graph_count"),
    [(False, False, 4), (True, False, 2), (True, True, 2)],  # the loss, and a layer or its norm, MLP and rotation
)
def test_compiled_code_gives_the_same_gradients_and_new_lengths_compile_nothing(
    simulate, imported_model, whole_layers, uses_lora, graph_count
):
    counts, error = simulate(compile_and_count, imported_model("llama"), whole_layers, uses_lora)
    assert counts == [graph_count] * 3
    assert error < (0.01 if whole_layers else 1e-6)


@torch.no_grad()
def generate_and_score(base):
    """Return the shares of generated tokens that teacher forcing agrees with, and the device's call counts."""
    model = open_model(base, cuda=True)
    examples = [*EXAMPLES, *make_random_examples(range(3, 30))]  # 36 rows, so that the batch shrinks from 64 to 32
    requests = [GenerationRequest(example.input_ids.tolist(), 4 + index % 6) for index, example in enumerate(examples)]
    device.gpu.calls.clear()
    answers, calls = generate_tokens(model, requests, []), device.gpu.calls.copy()
    assert list(map(len, answers)) == [request.max_new_tokens for request in requests]
    sequences = [np.array(request.prompt + answer) for request, answer in zip(requests, answers, strict=True)]
    answered = [Example(ids, np.arange(len(ids)) >= len(r.prompt)) for ids, r in zip(sequences, requests, strict=True)]
    return np.mean(model.model_with_loss(answered).argmax_ids.cpu().numpy() == np.concatenate(answers)), calls


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_neox", "mixtral", "gemma2"])
def test_decoding_agrees_with_teacher_forcing_and_replays_graphs_where_it_can(simulate, imported_model, family):
    agreement, calls = simulate(generate_and_score, imported_model(family))
    assert agreement > 0.97  # bf16 may break a near tie either way
    assert bool(calls["torch_attn::_varlen_attn"]) == (family != "gemma2")
    assert calls["replay"] == (0 if family == "gemma2" else 6)  # 8 steps, less a warm-up for each size


def generate_with_faulty_cache(base):
    def ignore_key_counts(*, seqused_k=None, **kwargs):
        return device.kernels.varlen_attention(
            **kwargs, seqused_k=seqused_k if seqused_k is None else seqused_k * 0 + 1
        )

    with patch.dict(device.kernels.BY_NAME, {"torch_attn::_varlen_attn": ignore_key_counts}):
        return generate_and_score(base)


def test_decoding_falls_back_if_the_flash_kernel_misreads_the_cache(simulate, imported_model):
    agreement, calls = simulate(generate_with_faulty_cache, imported_model())
    assert agreement > 0.97
    assert not calls["replay"]


@pytest.mark.parametrize(
    "cases",
    [
        "--models Mistral-7B --lengths 512 --cards 1 2 --gb 80",
        "--models Mistral-7B --lengths 2048 --cards 1 --gb 12 --lora 4bit --fit",
        "--models Llama-3-8B --lengths 2048 --cards 1 --gb 24 --lora bf16 --fit",
        "--models Llama-3-8B Qwen3-8B --lengths 2048 --cards 16 --gb 24",
        "--models Gemma-2-9B --lengths 4096 --cards 1 8 --gb 40",
    ],
)
def test_memory_request_is_between_100_and_150_percent_of_peak(cases):
    printed = subprocess.check_output(
        [sys.executable, "-m", "simulated.peaks", *cases.split()], env=ENVIRONMENT | WARM_ENVIRONMENT
    )
    measured = [job for job in map(json.loads, printed.splitlines()) if "refused" not in job]
    assert len(measured) >= 2 + ("--fit" in cases)
    for job in measured:
        assert all(peak <= request < 1.5 * peak for request, peak in (job["gpu"], job.get("host", job["gpu"]))), job
        assert job["gpu"][0] < job["gb"] * 1e9
