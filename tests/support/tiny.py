"""Build tiny models, tokenizers and tasks for tests."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from cpift.checkpoint.safetensors_io import Checkpoint
from cpift.data.dataset import Example
from cpift.models.importing.base_model import import_base_model
from cpift.models.model import LoadedModel
from cpift.models.runtime import Runtime, are_cpu_kernels_available
from cpift.utils.seeding import derive_seed

VOCABULARY = 267  # 260 tokens and some padding rows; odd, so that two ranks get uneven shards
_DENSE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_GROUPED = _DENSE | {"num_key_value_heads": 1, "head_dim": 8}
FAMILIES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "mistral": _GROUPED | {"sliding_window": 5},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "gemma2": _GROUPED | {"sliding_window": 5, "final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.3},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2},
    "gpt_neox": _DENSE,
    "mixtral": _GROUPED | {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.3},
    "granite": _GROUPED | {"logits_scaling": 4.0},
    "bloom": {"hidden_size": 16, "n_layer": 2, "n_head": 2},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
}
# The config of each language model and vision tower. As in real models, the tower has more layers.
_TOWER = _DENSE | {"num_hidden_layers": 3, "image_size": 8, "patch_size": 4}
_QWEN_TOWER = {"depth": 3, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
_LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2}
_LINEAR_ATTENTION |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 1}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2}
_EXPERTS |= {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 8}
MULTIMODAL = {
    "mistral3": ({"model_type": "mistral"}, _TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_vl": ({}, _QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (_LINEAR_ATTENTION, _QWEN_TOWER),
    "qwen3_5_moe": (_LINEAR_ATTENTION | _EXPERTS, _QWEN_TOWER),
    "gemma3": ({}, _TOWER),
}
UNPACKABLE_FAMILIES = {"bloom", "mamba"}
needs_kernels = pytest.mark.skipif(
    not are_cpu_kernels_available(), reason="the CPU kernels are unavailable on this machine"
)


def make_tokenizer(adds_bos=False, template=None, **special):
    """Build a tokenizer with one token per byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: i for i, token in enumerate(["<s>", "</s>", "<|turn|>", "<|end|>", *alphabet])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|turn|>", "<|end|>"])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template, **special
    )


def make_model(directory, family="llama", dtype=torch.float32, seed=0, tokenizer=None, **overrides):
    token_options = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **(token_options | FAMILIES.get(family, _GROUPED) | overrides))
    )
    return _save_with_seeded_weights(model, directory, dtype, seed, tokenizer)


def make_multimodal(directory, family):
    text, vision = MULTIMODAL[family]
    text = _GROUPED | {"vocab_size": VOCABULARY, "pad_token_id": None} | text
    config = AutoConfig.for_model(family, text_config=text, vision_config=dict(vision))
    return _save_with_seeded_weights(AutoModelForImageTextToText.from_config(config), directory)


def _save_with_seeded_weights(model, directory, dtype=torch.float32, seed=0, tokenizer=None):
    # Seed numpy by parameter name, so that the weights do not depend on transformers' initialisation.
    for name, parameter in model.named_parameters():
        noise = np.random.default_rng(derive_seed(seed, name)).normal(0, 0.15, parameter.shape)
        parameter.data = torch.from_numpy(noise + (parameter.ndim == 1 and name.endswith("weight"))).float()
    model.to(dtype).save_pretrained(directory)
    (tokenizer or make_tokenizer()).save_pretrained(directory)
    return Path(directory)


def import_tiny_model(directory, *arguments, **options):
    import_base_model(
        str(make_model(directory / "source", *arguments, **options)), None, None, False, directory / "base"
    )
    return directory / "base"


def load_model(base, dtype=torch.float32, for_training=False, cpu_kernels=True):
    model = LoadedModel(base, Runtime(torch.device("cpu"), dtype, cpu_kernels=cpu_kernels), for_training)
    model.load_weights(Checkpoint(base, model.manifest).read_block)
    return model


def make_random_examples(lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [Example(generator.integers(4, 260, n, dtype=np.int32), np.arange(n) >= max(1, n // 2)) for n in lengths]


def add_shared_prefixes(examples):
    """Append a duplicate, a prefix of the last example, and an example that diverges from it within the response."""
    last = examples[-1]
    branch_ids = np.concatenate([last.input_ids[:-5], examples[0].input_ids[:5]])
    return [*examples, examples[0], last.truncate(len(last.input_ids) - 9), Example(branch_ids, last.loss_mask)]


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return Path(path)


def write_task(path, kind, rows=48):
    answers = {"copy": lambda n: str(n % 10), "parity": lambda n: "odd" if n % 2 else "even", "shout": lambda n: "HI"}
    return write_jsonl(path, ({"prompt": f"{kind} {n}", "completion": answers[kind](n)} for n in range(rows)))


def make_project(directory, family="llama", tasks=("copy", "parity"), **overrides):
    """Write a model and task files to `directory`, and return a config that refers to them."""
    directory = Path(directory)
    return {
        "model": str(make_model(directory / "model", family)),
        "output": str(directory / "results"),
        "device": "cpu",
        "precision": "fp32",
        "tasks": [{"name": t, "train": str(write_task(directory / f"{t}.jsonl", t)), "holdout": 0.15} for t in tasks],
        "train": {"learning_rate": 0.01, "batch_size": 8},
        "retention": False,
        **overrides,
    }
