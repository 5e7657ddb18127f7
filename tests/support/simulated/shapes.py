"""Base models with real architectures' shapes, whose weight files are sparse."""

import torch
from transformers import AutoConfig

from cpift.checkpoint.manifest import Manifest
from cpift.checkpoint.safetensors_io import CheckpointWriter, StoredTensor
from cpift.models.importing.base_model import describe_tensors
from cpift.models.meta_init import build_meta_model

_KEYS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
SHAPES = {
    "Mistral-7B": ("mistral", 32768, 4096, 14336, 32, 32, 8, 128),
    "Llama-3-8B": ("llama", 128256, 4096, 14336, 32, 32, 8, 128),
    "Qwen3-8B": ("qwen3", 151936, 4096, 12288, 36, 32, 8, 128),
    "Gemma-2-9B": ("gemma2", 256000, 3584, 14336, 42, 16, 8, 256),
}


def create_sparse_base_model(directory, name, **changes):
    family, *sizes = SHAPES[name]
    config = AutoConfig.for_model(family, **dict(zip(_KEYS.split(), sizes, strict=True)) | changes)
    config.save_pretrained(directory / "source")
    model = build_meta_model(directory / "source", torch.bfloat16, False)
    stored = {name: StoredTensor(directory, 0, "BF16", list(p.shape)) for name, p in model.named_parameters()}
    manifest = Manifest(
        describe_tensors(model, stored), config.hidden_size, config.num_hidden_layers, config.vocab_size
    )
    CheckpointWriter(directory / "base", directory / "source", manifest, {})  # the files are sparse
    manifest.save(directory / "base")
    return directory / "base"
