"""Import of users' existing fine-tunes as probes."""

import json
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from checkpoints_helpers import simulate_fine_tune
from cpift.checkpoint.lora_adapter import open_checkpoint
from cpift.checkpoint.manifest import Manifest
from cpift.checkpoint.safetensors_io import write_checkpoint
from cpift.errors import UserError
from cpift.models.importing.base_model import import_base_model
from cpift.models.importing.model_ids import are_different_models
from cpift.models.importing.user_checkpoint import import_user_checkpoint
from running import assert_same_weights, load_weights
from tiny import import_tiny_model, make_model, make_tokenizer


def import_and_rewrite(tmp_path, model, checkpoint):
    """Import `checkpoint`, read it by canonical tensor name, and return the directory of the rewritten copy."""
    base, imported, result = (tmp_path / name for name in ("imported", f"{checkpoint}-imported", f"{checkpoint}-read"))
    if not base.exists():
        import_base_model(str(model), None, None, False, base)
    import_user_checkpoint(str(tmp_path / checkpoint), base, imported)
    manifest = Manifest.load(base)
    write_checkpoint(result, base, manifest, {}, open_checkpoint(imported, manifest, base).read_block, 1)
    return result


def add_random_adapter(model, **options):
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, **options))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return model.eval()


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_every_checkpoint_layout_gives_the_same_weights(tmp_path, family):
    base = make_model(tmp_path / "base", family)
    model = simulate_fine_tune(base)
    model.save_pretrained(tmp_path / "default")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="4KB")
    (tmp_path / "as-loaded").mkdir()  # stacked experts, and a duplicate of the tied head
    save_file({name: t.clone() for name, t in model.state_dict().items()}, tmp_path / "as-loaded/model.safetensors")
    (tmp_path / "no-prefix").mkdir()
    unprefixed = {
        n.removeprefix(f"{model.base_model_prefix}."): t for n, t in load_weights(tmp_path / "default").items()
    }
    save_file(unprefixed, tmp_path / "no-prefix/model.safetensors")
    for layout in ("default", "sharded", "as-loaded", "no-prefix"):
        assert_same_weights(import_and_rewrite(tmp_path, base, layout), tmp_path / "default")
    assert (tmp_path / "default-imported/model.safetensors").readlink() == tmp_path / "default/model.safetensors"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["q_proj", "up_proj"], "use_rslora": True, "alpha_pattern": {"q_proj": 3}}),
        ("llama", {"target_modules": ["v_proj"], "use_dora": True}),
        ("qwen2", {"target_modules": ["embed_tokens", "k_proj"], "modules_to_save": ["lm_head"], "bias": "lora_only"}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["c_fc"], "fan_in_fan_out": True, "use_dora": True}),
        ("llama", {"target_modules": ["q_proj", "up_proj"], "rank_pattern": {"up_proj": 2}}),
        ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": [9, 3]}),
        ("qwen2", {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [2], "lm_head": [3, 1]}}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapter_weights_match_peft_merge(tmp_path, monkeypatch, family, options):
    monkeypatch.setattr("cpift.checkpoint.manifest.BLOCK_ELEMENTS", 37)  # so that blocks split rows
    base = make_model(tmp_path / "base", family)
    model = add_random_adapter(AutoModelForCausalLM.from_pretrained(base), **options)
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same_weights(import_and_rewrite(tmp_path, base, "adapter"), tmp_path / "merged", 1e-6)


@pytest.mark.parametrize("modules_to_save", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"]])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapter_that_unties_weights_is_rejected(tmp_path, modules_to_save):
    base = make_model(tmp_path / "base")
    model = add_random_adapter(
        AutoModelForCausalLM.from_pretrained(base), target_modules=["q_proj"], modules_to_save=modules_to_save
    )
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match=r"unties .* from its tied matrix.*ensure_weight_tying"):
        import_and_rewrite(tmp_path, base, "adapter")


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {},
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapter_that_keeps_weights_tied_matches_peft_logits(tmp_path, options):
    base, ids = make_model(tmp_path / "base"), torch.arange(5, 17)[None]
    model = add_random_adapter(AutoModelForCausalLM.from_pretrained(base), target_modules=["q_proj"], **options)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers="auto" if options else True)
    merged = AutoModelForCausalLM.from_pretrained(import_and_rewrite(tmp_path, base, "adapter"))
    torch.testing.assert_close(merged(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("recorded", "source", "different"),
    [
        ("unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit", "meta-llama/Llama-3.1-8B-Instruct", False),
        ("unsloth/qwen3-4b-unsloth-bnb-4bit", "Qwen/Qwen3-4B", False),
        ("Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", "Qwen/Qwen2.5-7B-Instruct", False),
        ("TheBloke/Llama-2-7B-Chat-AWQ", "meta-llama/Llama-2-7b-chat-hf", False),
        ("THUDM/glm-4-9b", "zai-org/glm-4-9b-hf", False),
        ("maker/Working-Title-1B", "maker/Small-1B", False),
        ("models/base", "maker/Small-Instruct", False),
        ("models/llama-8b", "meta-llama/Llama-3.1-8B-Instruct", False),
        ("outputs/checkpoint-500", "maker/Small-1B", False),
        ("unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit", "meta-llama/Llama-3.1-8B", True),
        ("Qwen/Qwen2.5-Coder-7B", "Qwen/Qwen2.5-7B", True),
        ("mistralai/Mistral-7B-v0.1", "mistralai/Mistral-7B-v0.3", True),
        ("meta-llama/Meta-Llama-3-8B", "meta-llama/Llama-3.1-8B", True),
        ("google/gemma-2-2b-it", "google/gemma-2-2b", True),
        ("other/Large-7B", "maker/Small-1B", True),
    ],
)
def test_model_ids_differ_only_if_the_names_contradict(recorded, source, different):
    assert are_different_models(recorded, source) == are_different_models(source, recorded) == different


def test_qlora_adapter_is_accepted_for_its_base_and_rejected_for_a_variant(tmp_path):
    base = import_tiny_model(tmp_path)
    model = add_random_adapter(AutoModelForCausalLM.from_pretrained(base), target_modules=["q_proj"])
    model.peft_config["default"].base_model_name_or_path = "unsloth/Small-1B-bnb-4bit"
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    replace(Manifest.load(base), source="maker/Small-1B", revision="abc").save(base)
    base.rename(base := tmp_path / "imported")
    assert_same_weights(import_and_rewrite(tmp_path, None, "adapter"), tmp_path / "merged", 1e-6)
    replace(Manifest.load(base), source="maker/Small-1B-Instruct").save(base)
    with pytest.raises(UserError, match=r"trained on unsloth/Small-1B-bnb-4bit.*base_model_name_or_path"):
        import_user_checkpoint(str(tmp_path / "adapter"), base, tmp_path / "rejected")


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [("weight", torch.uint8, [128, 1]), ("qweight", torch.int32, [2, 16]), ("weight", torch.float8_e4m3fn, [16, 16])],
)
def test_quantized_weights_are_rejected_with_advice(tmp_path, imported_model, name, dtype, shape):
    directory, layer = make_model(tmp_path / "user"), "model.layers.0.self_attn.q_proj"
    tensors = {key: values.clone() for key, values in load_weights(directory).items() if key != f"{layer}.weight"}
    save_file(tensors | {f"{layer}.{name}": torch.zeros(shape).to(dtype)}, directory / "model.safetensors")
    with pytest.raises(UserError, match=r"checkpoint is quantised .*q_proj.* Use the original unquantised checkpoint"):
        import_user_checkpoint(str(directory), imported_model(), tmp_path / "imported-checkpoint")
    with pytest.raises(UserError, match=r"is quantised .*q_proj.* Use the original unquantised model"):
        import_base_model(str(directory), None, None, False, tmp_path / "base")


def test_checkpoint_that_only_declares_quantization_is_accepted(tmp_path):
    base, config = make_model(tmp_path / "base"), make_model(tmp_path / "user") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"load_in_4bit": True}}))
    assert_same_weights(import_and_rewrite(tmp_path, base, "user"), base)


def swap_two_tokens(directory):
    make_model(directory)
    stored = json.loads((directory / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (directory / "tokenizer.json").write_text(json.dumps(stored))


def untie_head(directory):
    tensors = {name: t.clone() for name, t in load_weights(make_model(directory)).items()}
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * 2}, directory / "model.safetensors")


def save_adapter_of_wider_model(directory):
    wider_model = AutoModelForCausalLM.from_pretrained(make_model(directory.parent / "wide", hidden_size=32))
    get_peft_model(wider_model, LoraConfig(target_modules=["q_proj"])).save_pretrained(directory)


@pytest.mark.parametrize(
    ("make_checkpoint", "reason"),
    [
        (
            lambda directory: make_model(directory, vocab_size=269),
            r"its vocabulary \(269 tokens\) is larger .* \(267\)",
        ),
        (lambda directory: make_model(directory, vocab_size=260), r"its vocabulary \(260 tokens\) is smaller"),
        (lambda directory: make_model(directory, hidden_size=32), r"embed_tokens.weight has shape \[267, 32\]"),
        (swap_two_tokens, "its tokenizer maps 'a' to id"),
        (untie_head, "lm_head.weight differs"),
        (lambda directory: make_model(directory, "mistral"), "the checkpoint is a mistral model"),
        (lambda directory: make_model(directory, num_hidden_layers=3), "has no layer 2"),
        (lambda directory: make_model(directory, num_hidden_layers=1), "layers.1.* is missing"),
        (lambda directory: make_model(directory, seed=1), "unrelated to the base"),
        (lambda directory: make_tokenizer().save_pretrained(directory), "neither model.safetensors"),
        (save_adapter_of_wider_model, "do not match the base model's shape"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_checkpoint_of_a_different_model_is_rejected_with_the_reason(tmp_path, make_checkpoint, reason):
    make_checkpoint(tmp_path / "user")
    with pytest.raises(UserError, match=reason):
        import_and_rewrite(tmp_path, make_model(tmp_path / "base"), "user")


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "embed_tokens"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [279]},
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapter_with_a_larger_vocabulary_is_rejected(tmp_path, imported_model, options):
    model = AutoModelForCausalLM.from_pretrained(imported_model("qwen2"))
    model.resize_token_embeddings(280, mean_resizing=False)
    add_random_adapter(model, **options).save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match=r"its vocabulary \(280 tokens\) is larger than the base model's \(267\)"):
        import_user_checkpoint(str(tmp_path / "adapter"), imported_model("qwen2"), tmp_path / "imported-checkpoint")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapter_with_saved_embedding_layers_is_read(tmp_path):
    base = make_model(tmp_path / "base", "qwen2")
    options = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "embed_tokens"]}
    model = add_random_adapter(AutoModelForCausalLM.from_pretrained(base), **options)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same_weights(import_and_rewrite(tmp_path, base, "adapter"), tmp_path / "merged", 1e-6)


def test_adapter_whose_initializer_modifies_the_base_is_rejected(tmp_path, imported_model):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "init_lora_weights": "pissa"}))
    with pytest.raises(UserError, match="init_lora_weights"):
        import_user_checkpoint(str(tmp_path), imported_model(), tmp_path / "out")
