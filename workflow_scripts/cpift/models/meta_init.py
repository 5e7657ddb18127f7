"""Build a model on the meta device from its config, and locate its submodules."""

import re
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights

_MIN_EXPERT_ELEMENTS = 1 << 27  # larger than any 3-D buffer
_NON_TEXT_MODULE_PATTERN = re.compile("vision|visual|image|audio")  # an encoder may be larger than the decoder


class _ExpertsOnMeta(TorchFunctionMode):
    """Create large 3-D tensors on the meta device. Llama 4 would otherwise zero-fill gigabytes of stacked experts."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.zeros, torch.empty) and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            if len(shape) == 3 and prod(shape) >= _MIN_EXPERT_ELEMENTS:
                kwargs = (kwargs or {}) | {"device": "meta"}
        return func(*args, **(kwargs or {}))


def build_meta_model(
    directory: Path, dtype: torch.dtype, trust_remote_code: bool, multimodal: bool = False
) -> PreTrainedModel:
    """Build the model in `directory` with allocated buffers and with parameters on the meta device.

    With `multimodal`, use the class that includes the vision tower, even if a text-only class exists.
    """
    config = AutoConfig.from_pretrained(directory, trust_remote_code=trust_remote_code)
    # SDPA cannot cap attention scores.
    attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None

    def move_to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    uses_multimodal_class = multimodal or _requires_multimodal_class(config)
    auto_class = AutoModelForImageTextToText if uses_multimodal_class else AutoModelForCausalLM
    with register_module_parameter_registration_hook(move_to_meta), no_init_weights(), _ExpertsOnMeta():
        model: PreTrainedModel = auto_class.from_config(
            config, dtype=dtype, trust_remote_code=trust_remote_code, attn_implementation=attention
        )
    model.tie_weights()
    # Remove the parameters that text input never uses. Their stored tensors are copied unchanged into each output.
    for name in find_non_text_parameters(model) if uses_multimodal_class else ():
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, None)
    return model.eval()


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.to(device))


def _requires_multimodal_class(config: PreTrainedConfig) -> bool:
    """Return whether transformers lacks a causal LM class for `config`, as for Mistral 3 and Qwen3-VL."""
    if config.model_type == "emu3":  # its causal LM class cannot load the multimodal checkpoint
        return True
    has_causal_class = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
        config, "auto_map", {}
    )
    return not (has_causal_class or config.is_encoder_decoder) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def get_language_model_prefix(model: PreTrainedModel) -> str | None:
    """Return the prefix of the parameter names in a multimodal model's decoder, or None for a text-only model."""
    if model.config.get_text_config() is model.config:
        return None
    name = get_module_name(model, model.get_decoder())
    return f"{name}." if name else None


def get_module_name(model: nn.Module, module: object) -> str:
    """Return the name of `module` in `model`, or an empty string if it is not a submodule."""
    return next((name for name, candidate in model.named_modules() if candidate is module), "")


def find_non_text_parameters(model: PreTrainedModel) -> list[str]:
    """Return the names of a multimodal model's parameters outside its decoder, embedding and head."""
    if get_language_model_prefix(model) is None:
        return []
    text_modules = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
    text_parameter_ids = {
        id(parameter) for module in text_modules if module is not None for parameter in module.parameters()
    }
    return [
        name
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if id(parameter) not in text_parameter_ids
    ]


def get_embedding_shape(model: PreTrainedModel) -> torch.Size:
    return model.get_input_embeddings().get_parameter("weight").shape


def has_router_loss(model: PreTrainedModel) -> bool:
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def get_decoder_layers(model: nn.Module) -> list[nn.Module]:
    """Return the decoder's layers: the text `ModuleList` with the largest parameter count, regardless of its name."""
    text_modules = (module for name, module in model.named_modules() if not _NON_TEXT_MODULE_PATTERN.search(name))
    module_lists = [module for module in text_modules if isinstance(module, nn.ModuleList)]
    return list(max(module_lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))
