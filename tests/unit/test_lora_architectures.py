"""LoRA layer selection, quantisation and `check` errors for architectures other than Llama."""

from functools import cache
from unittest.mock import patch

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.llama.modeling_llama import LlamaMLP

import tiny
from cpift.checkpoint.lora_adapter import open_checkpoint
from cpift.config.schema import Lora
from cpift.errors import UserError
from cpift.models.dry_run import check_text_training
from cpift.models.importing.base_model import import_base_model
from cpift.models.lora.export import export_adapter
from cpift.models.lora.selection import check_adapter
from cpift.models.meta_init import build_meta_model
from cpift.resources.model_dimensions import ModelDimensions
from cpift.training.sampling import Stage
from lora_helpers import compute_reference_loss, load_lora_model, save_and_read_weights, train_lora
from tiny import import_tiny_model, load_model, make_multimodal
from training_helpers import EXAMPLES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

_MAMBA_HEADS = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_n_groups": 1, "mamba_chunk_size": 8}
# Each family's config overrides, and the linear layers of its decoder that cannot be adapted.
FAMILIES = {
    "mamba": ({}, {"x_proj", "dt_proj", "out_proj"}),
    "falcon_h1": (_MAMBA_HEADS | {"mamba_d_ssm": 32}, {"out_proj"}),
    "jamba": ({"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_d_state": 4}, {"dt_proj"}),
    "llama4_text": ({"num_local_experts": 3, "intermediate_size_mlp": 24}, {"router"}),
    "gpt2": ({}, set()),
    "falcon": ({}, set()),
}


@pytest.fixture(scope="module")
def get_base(tmp_path_factory):
    @cache
    def import_family(family):
        with patch.dict(tiny.FAMILIES, falcon=tiny.FAMILIES["gpt_neox"]):  # its config takes no `head_dim`
            return import_tiny_model(tmp_path_factory.mktemp(family), family, **FAMILIES[family][0])

    return import_family


@pytest.mark.parametrize("family", FAMILIES)
def test_all_linear_adapts_exactly_the_supported_layers(get_base, tmp_path, family):
    base = get_base(family)
    selection, model = check_adapter(base, Lora()), load_lora_model(base, kernels=False)
    linears = {
        name for name, m in load_model(base).model_with_loss.model.named_modules() if isinstance(m, torch.nn.Linear)
    }
    skipped = {name.rpartition(".")[2] for name in linears - selection.adapted.keys()}
    assert skipped == FAMILIES[family][1] | {"lm_head"}
    train_lora(model, tmp_path, [Stage(EXAMPLES[:8])])
    assert all(weight.any() for weight in model.weights.values())
    model.save_probe(tmp_path / "probe")
    merged = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), tmp_path / "probe"
    ).merge_and_unload()
    torch.testing.assert_close(
        model.model_with_loss.eval()([EXAMPLES[1]]).losses.mean(), compute_reference_loss(merged, EXAMPLES[1])
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_4bit_quantizes_adapted_layers_and_the_estimate_counts_the_rest(get_base, tmp_path, family):
    base = get_base(family)
    model = load_lora_model(base, kernels=False, quantize="4bit")
    adapted_layers = [module for module in model.model_with_loss.modules() if hasattr(module, "base_layer")]
    assert {layer.base_layer.weight.numel() for layer in adapted_layers} == {0}
    loss_difference = model.model_with_loss(EXAMPLES[:4]).losses - load_model(base).model_with_loss(EXAMPLES[:4]).losses
    assert 1e-4 < loss_difference.abs().mean() < 0.2
    frozen_count = sum(
        parameter.numel() for parameter in model.model_with_loss.parameters() if not parameter.requires_grad
    )
    assert model.dimensions.non_layer_parameters + model.dimensions.unquantizable_parameters == frozen_count
    train_lora(model, tmp_path, [Stage(EXAMPLES[:4])])
    assert all(weight.any() for weight in model.weights.values())


def test_stacked_experts_are_never_allocated(tmp_path):
    AutoConfig.for_model("llama4_text", num_hidden_layers=1, num_local_experts=2).save_pretrained(tmp_path)
    with torch.profiler.profile(profile_memory=True) as profile:
        model = build_meta_model(tmp_path, torch.float32, False)
    filled_bytes = max(event.cpu_memory_usage for event in profile.events() if event.name == "aten::zeros")
    assert filled_bytes < model.model.layers[0].feed_forward.experts.gate_up_proj.numel()


def test_model_that_fails_in_bf16_is_marked_for_fp32(tmp_path):
    with patch.dict(tiny.FAMILIES, xlstm={"hidden_size": 64, "num_heads": 2, "num_hidden_layers": 2}):
        base = import_tiny_model(tmp_path, "xlstm")
    assert ModelDimensions.load(base).needs_fp32


def test_tied_layers_are_neither_adapted_nor_quantized(tmp_path):
    layers = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
    base = import_tiny_model(
        tmp_path, "zamba", attention_head_dim=16, mamba_d_state=4, use_mamba_kernels=False, **layers
    )
    selection = check_adapter(base, Lora(quantize="4bit"))
    assert {name.rpartition(".")[2] for name in selection.adapted | selection.quantised} >= {"in_proj", "linear"}
    assert not any("shared_transf" in name for name in selection.adapted | selection.quantised)


def test_manifest_estimate_counts_stacked_experts_as_unquantizable(imported_model):
    expert_count, norm_count = 2 * 3 * 3 * 16 * 24, 2 * 2 * 16
    assert ModelDimensions.load(imported_model("mixtral")).unquantizable_parameters == expert_count + norm_count


@pytest.mark.parametrize(
    ("family", "module", "cause"),
    [("mamba", "out_proj", "reads its weight directly"), ("llama4_text", "router", "not a plain linear map")],
)
def test_unsupported_target_module_is_rejected_with_the_cause(get_base, family, module, cause):
    with pytest.raises(UserError, match=rf"lora.modules: '{module}' cannot be adapted: .*{cause}.* Use all-linear"):
        check_adapter(get_base(family), Lora(modules=[module]))


def test_check_rejects_a_model_that_fails_only_with_an_adapter(imported_model, monkeypatch):
    base = imported_model()
    monkeypatch.setattr(
        LlamaMLP, "forward", lambda self, x: x * (self.up_proj.extra_repr().count("in_features") or None)
    )
    with pytest.raises(UserError, match=r"LlamaForCausalLM fails with an adapter.*lora.modules.*TypeError"):
        check_adapter(base, Lora())


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("bert", {}, "BertLMHeadModel is not causal"),
        ("xmod", {"is_decoder": True, "pad_token_id": 1}, "cannot be trained on text alone.*language unknown"),
    ],
)
def test_import_rejects_a_model_that_cannot_train_on_text(tmp_path, family, overrides, cause):
    with pytest.raises(UserError, match=cause):
        import_tiny_model(tmp_path, family, **overrides)


@pytest.mark.parametrize("family", ["llama", "mixtral", "mamba2"])
def test_dry_run_allocates_no_weights(tmp_path, family):
    AutoConfig.for_model(family, num_hidden_layers=1).save_pretrained(tmp_path)
    model = build_meta_model(tmp_path, torch.float32, False)
    with torch.profiler.profile(profile_memory=True) as profile:
        check_text_training(model)
    largest_bytes = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest_bytes < 4096 * 4096 * 4 / 2  # half of a projection


@pytest.mark.parametrize("family", ["qwen3_5", "mistral3"])
def test_multimodal_adapters_load_on_the_multimodal_class(tmp_path, family):
    source, base = make_multimodal(tmp_path / "source", family), tmp_path / "base"
    import_base_model(str(source), None, None, False, base)
    model = load_lora_model(base, kernels=False)
    train_lora(model, tmp_path / "state", [Stage(EXAMPLES[:8])])
    expected_loss, merged = (
        model.model_with_loss.eval()([EXAMPLES[1]]).losses.mean(),
        save_and_read_weights(model, tmp_path / "final"),
    )
    model.save_probe(tmp_path / "probe")
    export_adapter(base, tmp_path / "final", 4, tmp_path / "adapter")
    for name in ("probe", "adapter"):
        peft_model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(source), tmp_path / name)
        torch.testing.assert_close(compute_reference_loss(peft_model, EXAMPLES[1]), expected_loss, rtol=0, atol=1e-4)
        reloaded = load_model(base)
        reloaded.load_weights(open_checkpoint(tmp_path / name, model.manifest, base).read_block)
        torch.testing.assert_close(
            save_and_read_weights(reloaded, tmp_path / f"{name}-read"), merged, rtol=0, atol=1e-5
        )
