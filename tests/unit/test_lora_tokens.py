"""LoRA training of the rows of special tokens that the base model never trained."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from safetensors.torch import load_file

from cpift.checkpoint.lora_adapter import open_checkpoint
from cpift.data.dataset import Example
from cpift.errors import JobInterrupted
from cpift.models.backends.base import GenerationRequest
from cpift.models.importing.base_model import import_base_model
from cpift.models.lora.export import export_adapter
from cpift.models.lora.tokens import find_untrained_rows
from cpift.training.sampling import Stage
from lora_helpers import (
    compute_reference_loss,
    load_lora_model,
    load_reference_model,
    save_and_read_weights,
    train_lora,
)
from lora_tokens_helpers import STOP_ID, make_untrained_model
from running import load_weights
from tiny import load_model, needs_kernels
from training_helpers import make_checkerboard_core

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

# Two turns each, so that the stop token is an input too.
EXAMPLES = [Example(np.array([2, 10 + n, 7, STOP_ID] * 2), np.array([0, 0, 1, 1] * 2, bool)) for n in range(24)]
MODELS = [
    ("llama", True, "packed"),
    ("llama", False, "packed"),
    pytest.param("llama", True, "kernels", marks=needs_kernels),
    pytest.param("llama", False, "kernels", marks=needs_kernels),
    ("gemma2", True, "packed"),  # it scales its embedding and caps its logits
    ("bloom", True, "padded"),
]


def import_untrained_model(directory, *arguments):
    source = make_untrained_model(directory / "source", *arguments)
    import_base_model(str(source), None, None, False, directory / "base")
    return directory / "base"


@given(st.sampled_from(["duplicate", "mean", "zero", "trained"]), st.integers(0, 99), st.floats(1e-3, 1e3))
def test_only_rows_that_cannot_have_the_highest_logit_are_untrained(kind, index, scale):
    generator = np.random.default_rng(index)
    matrix = generator.normal(0.5, 1, (100, 300))
    rows = {"duplicate": matrix[index - 1], "mean": matrix.mean(0), "zero": 0, "trained": matrix[index]}
    matrix[index] = rows[kind] + generator.normal(0, 0.02, 300)
    assert find_untrained_rows(scale * matrix, [index, index - 2]) == [index] * (kind != "trained")


@pytest.mark.parametrize(("family", "tied", "backend"), MODELS)
def test_untrained_stop_token_is_trained_saved_and_exported(tmp_path, family, tied, backend):
    base = import_untrained_model(tmp_path, family, tied)
    model = load_lora_model(base, kernels=backend == "kernels")
    train_lora(model, tmp_path / "state", [Stage(EXAMPLES * 4)], rate=0.03)
    assert model.backend.name == backend
    with torch.no_grad():
        assert model.backend.generate([GenerationRequest([2, 12, 7], 4)], [STOP_ID]) == [[STOP_ID]]

    model.save_probe(tmp_path / "probe")
    peft_model = PeftModel.from_pretrained(load_reference_model(base), tmp_path / "probe", is_trainable=True).eval()
    loss, expected_loss = (
        model.model_with_loss.eval()(EXAMPLES[:1]).losses.mean(),
        compute_reference_loss(peft_model, EXAMPLES[0]),
    )
    torch.testing.assert_close(loss, expected_loss)
    (loss + expected_loss).backward()
    gradients, expected_gradients = (
        [parameter.grad for name, parameter in module.named_parameters() if "_delta" in name]
        for module in (model.model_with_loss, peft_model)
    )
    assert len(gradients) == (1 if tied else 2)
    torch.testing.assert_close(gradients, expected_gradients)

    merged, original = save_and_read_weights(model, tmp_path / "merged"), load_weights(base)
    probe = load_model(base, cpu_kernels=False)
    probe.load_weights(open_checkpoint(tmp_path / "probe", model.manifest, base).read_block)
    torch.testing.assert_close(save_and_read_weights(probe, tmp_path / "read"), merged, rtol=0, atol=0)
    for name in (name for name, values in merged.items() if len(values) == 267):
        assert (merged[name] != original[name]).any(1).nonzero().tolist() == [[STOP_ID]]

    export_adapter(base, tmp_path / "merged", 4, tmp_path / "adapter")
    assert all(
        values.shape != (267, 16) for values in load_file(tmp_path / "adapter/adapter_model.safetensors").values()
    )
    exported = PeftModel.from_pretrained(load_reference_model(base), tmp_path / "adapter")
    torch.testing.assert_close(compute_reference_loss(exported, EXAMPLES[0]), expected_loss, rtol=0, atol=1e-4)


def test_trained_stop_token_row_stays_frozen(imported_model, tmp_path):
    model = load_lora_model(imported_model(), kernels=False)
    train_lora(model, tmp_path, [Stage(EXAMPLES)])
    assert all(".lora_" in name for name in model.weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frozen_token_row_elements_are_unchanged_after_resume(tmp_path, dtype):
    base, name = import_untrained_model(tmp_path), "model.embed_tokens.weight"
    step_numbers, save_numbers = itertools.count(1), itertools.count()

    def run_stages(state_directory, **options):
        model, rows = load_lora_model(base, kernels=False, dtype=dtype, quantize="4bit"), {}

        def record_row(stage):
            rows[stage] = save_and_read_weights(model, tmp_path / f"stage-{next(save_numbers)}")[name][STOP_ID]

        cores, stages = (
            make_checkerboard_core(model, tmp_path / "core.parquet"),
            [Stage(EXAMPLES), Stage(EXAMPLES, ["first"])],
        )
        train_lora(model, tmp_path / state_directory, stages, cores=cores, after_stage=record_row, **options)
        assert not model.weights["model.embed_tokens.token_delta.weight"][0, ::2].any()
        return rows

    with pytest.raises(JobInterrupted):
        run_stages("interrupted", stop_requested=lambda: next(step_numbers) == 9)
    resumed, rows = run_stages("interrupted"), run_stages("uninterrupted")
    assert torch.equal(resumed[2], rows[2])
    assert (rows[1] != load_weights(base)[name][STOP_ID]).all()
    assert (rows[2] == rows[1]).tolist() == [True, False] * 8
