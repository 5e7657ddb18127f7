"""Write an adapter directory that PEFT loads without cpift."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import CONFIG_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedModel

from cpift.checkpoint.lora_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, KEY_PREFIX
from cpift.models.meta_init import build_meta_model, get_module_name
from cpift.utils.files import read_json, write_json


def write_adapter(
    directory: Path, tensors: Mapping[str, Tensor], options: dict[str, Any], model: PreTrainedModel, base: Path
) -> None:
    """Write a PEFT adapter to `directory`.

    `tensors` and `options` use the module names of `model`, such as `model.layers.0.mlp.up_proj.lora_A.weight`.
    """
    if multimodal := _build_multimodal_meta_model(model, base):
        tensors, options = _rename_modules(tensors, options, model, multimodal)
    directory.mkdir(parents=True, exist_ok=True)
    # Write only explicit options, for older PEFT releases, and in a fixed order, so that the file is reproducible.
    write_json(directory / ADAPTER_CONFIG, {"peft_type": "LORA", "task_type": "CAUSAL_LM", **options})
    prefixed_tensors = {KEY_PREFIX + name: values.detach().cpu().contiguous() for name, values in tensors.items()}
    save_file(prefixed_tensors, directory / ADAPTER_WEIGHTS, {"format": "pt"})


def _build_multimodal_meta_model(model: PreTrainedModel, base: Path) -> PreTrainedModel | None:
    """Build the multimodal base model if `model` is only its language model, as for Qwen3.5 and Llama 4."""
    model_type = read_json(base / "config.json").get("model_type")
    if model.is_remote_code() or model_type == model.config.model_type:
        return None
    if CONFIG_MAPPING[model_type] not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    return build_meta_model(base, torch.float32, trust_remote_code=False, multimodal=True)


def _rename_modules(
    tensors: Mapping[str, Tensor], options: dict[str, Any], model: PreTrainedModel, multimodal: PreTrainedModel
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return `tensors` and `options` with the module names of `multimodal`, which inference servers expect."""
    heads = [get_module_name(variant, variant.get_output_embeddings()) for variant in (model, multimodal)]
    decoders = [
        get_module_name(variant, variant.get_input_embeddings()).rpartition(".")[0] for variant in (model, multimodal)
    ]

    def convert_to_multimodal_name(name: str) -> str:
        old, new = heads if f"{name}.".startswith(f"{heads[0]}.") else decoders
        return new + name.removeprefix(old)

    renamed: dict[str, Any] = {"target_modules": list(map(convert_to_multimodal_name, options["target_modules"]))}
    if "modules_to_save" in options:
        renamed["modules_to_save"] = list(map(convert_to_multimodal_name, options["modules_to_save"]))
    if "trainable_token_indices" in options:
        renamed["trainable_token_indices"] = {
            convert_to_multimodal_name(n): ids for n, ids in options["trainable_token_indices"].items()
        }
    return {convert_to_multimodal_name(name): values for name, values in tensors.items()}, options | renamed
