"""LoRA training and adapter export, compared with PEFT."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel

from checkpoints_helpers import simulate_fine_tune
from cpift.checkpoint.lora_adapter import LoraDelta, open_checkpoint
from cpift.checkpoint.manifest import Block
from cpift.checkpoint.safetensors_io import Checkpoint
from cpift.cores.selection import Delta
from cpift.data.dataset import Example
from cpift.errors import JobInterrupted
from cpift.models.lora.export import compute_low_rank_factors, export_adapter
from cpift.training.sampling import Stage
from cpift.training.trainer import ValidationPlan
from lora_helpers import (
    compute_reference_loss,
    load_lora_model,
    load_reference_model,
    save_and_read_weights,
    train_lora,
)
from running import load_weights
from tiny import import_tiny_model, load_model, needs_kernels
from training_helpers import EXAMPLES, make_checkerboard_core

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize(
    ("family", "backend", "modules"),
    [
        pytest.param("llama", "kernels", "all-linear", marks=needs_kernels),
        pytest.param("qwen2", "kernels", ["q_proj", "v_proj", "mlp.down_proj"], marks=needs_kernels),
        ("llama", "packed", "all-linear"),
        ("gpt2", "packed", "all-linear"),
        ("gemma2", "packed", "all-linear"),
        ("bloom", "padded", "all-linear"),
    ],
)
def test_loss_and_gradients_match_peft(imported_model, tmp_path, family, backend, modules):
    model = load_lora_model(imported_model(family), kernels=backend == "kernels", modules=modules)
    train_lora(model, tmp_path, [Stage(EXAMPLES)])
    model.save_probe(tmp_path / "probe")
    peft_model = PeftModel.from_pretrained(
        load_reference_model(imported_model(family)), tmp_path / "probe", is_trainable=True
    )
    loss, expected_loss = (
        model.model_with_loss.eval()([EXAMPLES[1]]).losses.mean(),
        compute_reference_loss(peft_model.eval(), EXAMPLES[1]),
    )
    assert model.backend.name == backend
    assert loss < load_model(imported_model(family)).model_with_loss([EXAMPLES[1]]).losses.mean()
    torch.testing.assert_close(loss, expected_loss)
    (loss + expected_loss).backward()
    for name, parameter in model.parameters.items():
        torch.testing.assert_close(parameter.grad, peft_model.get_parameter(f"base_model.model.{name}").grad)


@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_bf16_losses_match_fp32(imported_model, tmp_path, quantize):
    models = {
        str(dtype): load_lora_model(imported_model(), dtype=dtype, quantize=quantize)
        for dtype in (torch.bfloat16, torch.float32)
    }
    bf16_losses, fp32_losses = (
        [row["loss"] for row in train_lora(m, tmp_path / name, [Stage(EXAMPLES)]).steps] for name, m in models.items()
    )
    assert bf16_losses == pytest.approx(fp32_losses, rel=0.01)


def test_cores_from_an_adapter_match_cores_from_the_merged_model(imported_model, tmp_path):
    base, model = imported_model(), load_lora_model(imported_model())
    train_lora(model, tmp_path, [Stage(EXAMPLES)])
    model.save_probe(tmp_path / "adapter")
    peft_model = PeftModel.from_pretrained(load_reference_model(base), tmp_path / "adapter")
    peft_model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert {file.name for file in (tmp_path / "adapter").iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    for name in ("adapter", "merged"):
        delta = Delta.from_checkpoints(base, base, tmp_path / name, 1)
        delta.write_core(tmp_path / f"{name}.parquet", delta.select_largest(400))
    cores = [pd.read_parquet(tmp_path / f"{name}.parquet") for name in ("adapter", "merged")]
    assert len(cores[0]) == 400
    pd.testing.assert_frame_equal(*cores, rtol=1e-4)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4), st.booleans(), st.data())
def test_lora_delta_block_matches_the_full_product(outputs, inputs, rank, transposed, data):
    down, up = (np.random.default_rng(0).normal(size=shape) for shape in ((rank, inputs), (outputs, rank)))
    start = data.draw(st.integers(0, outputs * inputs - 1))
    stop, product = data.draw(st.integers(start + 1, outputs * inputs)), 1.5 * up @ down
    actual = LoraDelta.from_factors(down, up, 1.5, transposed).read_block(Block("", start, stop))
    np.testing.assert_allclose(actual, (product.T if transposed else product).ravel()[start:stop])


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("gpt2", {}), ("llama", {"quantize": "4bit"})])
@pytest.mark.parametrize("stop_at", [6, 9])
def test_later_stage_does_not_change_frozen_elements(imported_model, tmp_path, family, options, stop_at):
    def run_stages(directory, **train_options):
        model = load_lora_model(imported_model(family), **options)
        cores, stage_weights = make_checkerboard_core(model, tmp_path / "core.parquet"), {}

        def record_weights(stage):
            stage_weights[stage] = save_and_read_weights(model, tmp_path / f"{directory}-{stage}-{next(save_numbers)}")

        train_lora(
            model,
            tmp_path / directory,
            [Stage(EXAMPLES), Stage(EXAMPLES, ["first"])],
            cores=cores,
            after_stage=record_weights,
            **train_options,
        )
        return model, stage_weights

    step_numbers, save_numbers = itertools.count(1), itertools.count()
    with pytest.raises(JobInterrupted):
        run_stages("interrupted", stop_requested=lambda: next(step_numbers) == stop_at)
    (_, resumed), (model, stages) = run_stages("interrupted"), run_stages("uninterrupted")
    torch.testing.assert_close(resumed[2], stages[2], rtol=0, atol=0)
    for name, first in stages[1].items():
        is_unchanged, is_adapted = (
            (stages[2][name] == first).flatten(),
            first.ndim == 2 and (".layers." in name or ".h." in name),
        )
        assert is_unchanged[::2].all(), name
        assert is_unchanged[1::2].all() != is_adapted, name
        assert torch.equal(first, load_weights(imported_model(family))[name]) != is_adapted, name
    if not options:  # the saved weights equal those used in training
        reloaded = load_model(imported_model(family))
        reloaded.load_weights(Checkpoint(next(tmp_path.glob("uninterrupted-2-*")), model.manifest).read_block)
        torch.testing.assert_close(
            *(m.model_with_loss.eval()(EXAMPLES[:4]).losses for m in (model, reloaded)), rtol=0, atol=1e-5
        )


def test_rollback_restores_the_previous_stage(imported_model, tmp_path):
    good, bad = ([Example(np.array([5, 6, target]), np.array([False, False, True]))] * 24 for target in (7, 8))
    validation, results = ValidationPlan({"a": good[:1]}, keep_best=True, may_roll_back=True), []
    for name, plan in {"both": [Stage(good), Stage(bad)], "first": [Stage(good)]}.items():
        model = load_lora_model(imported_model())
        results += [
            (
                train_lora(model, tmp_path / name, plan, validation=validation),
                save_and_read_weights(model, tmp_path / f"{name}-model"),
            )
        ]
    assert results[0][0].rolled_back == [2]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)


def test_quantized_training_computes_in_nf4_and_saves_unquantized_weights(imported_model, tmp_path):
    model = load_lora_model(imported_model(), quantize="4bit")
    loss_difference = (
        model.model_with_loss(EXAMPLES[:4]).losses - load_model(imported_model()).model_with_loss(EXAMPLES[:4]).losses
    )
    assert 1e-3 < loss_difference.abs().mean() < 0.2
    train_lora(model, tmp_path, [Stage(EXAMPLES)])
    model.save_probe(tmp_path / "probe")
    peft_model = PeftModel.from_pretrained(load_reference_model(imported_model()), tmp_path / "probe")
    merged = peft_model.merge_and_unload().state_dict()
    for name, values in save_and_read_weights(model, tmp_path / "model").items():
        torch.testing.assert_close(values, merged[name], rtol=0, atol=1e-6)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "gemma2", "gpt_neox"])
def test_full_rank_export_reproduces_the_model(tmp_path, family):
    base, ids = import_tiny_model(tmp_path, family), torch.arange(5, 17)[None]
    simulate_fine_tune(base).save_pretrained(tmp_path / "tuned")
    tuned = load_reference_model(tmp_path / "tuned")
    export_adapter(base, tmp_path / "tuned", 20, tmp_path / "adapter")
    peft_model = PeftModel.from_pretrained(load_reference_model(base), tmp_path / "adapter")
    torch.testing.assert_close(peft_model(ids).logits, tuned(ids).logits, rtol=0, atol=1e-4)
    model = load_model(base)
    model.load_weights(open_checkpoint(tmp_path / "adapter", model.manifest, base).read_block)
    torch.testing.assert_close(
        model.model_with_loss([EXAMPLES[1]]).losses.mean(),
        compute_reference_loss(tuned, EXAMPLES[1]),
        rtol=0,
        atol=1e-4,
    )


def test_export_logs_omitted_tensors(imported_model, tmp_path, caplog):
    simulate_fine_tune(imported_model("mixtral")).save_pretrained(tmp_path / "tuned")
    with caplog.at_level("INFO"):
        export_adapter(imported_model("mixtral"), tmp_path / "tuned", 4, tmp_path / "adapter")
    assert "experts" in caplog.text
    peft_model = PeftModel.from_pretrained(load_reference_model(imported_model("mixtral")), tmp_path / "adapter")
    assert peft_model.get_base_model().model.layers[0].self_attn.q_proj.lora_B["default"].weight.any()


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 12))
def test_lora_error_is_close_to_exact_svd(rows, columns, rank):
    matrix = torch.from_numpy(np.random.default_rng(rows).normal(size=(rows, columns)))
    down, up = compute_low_rank_factors(matrix, rank)
    assert (len(down), up.shape[1]) == (rank, rank)
    assert (matrix - up @ down).norm() <= 1.01 * torch.linalg.svdvals(matrix)[rank:].norm() + 1e-9
