"""Select the layers to adapt and to quantise. Both the `check` command and the training jobs use this module."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
lazy from peft import LoraConfig, inject_adapter_in_model  # full fine-tuning avoids the slow import

from cpift.checkpoint.manifest import Manifest, TensorInfo
from cpift.config.schema import ALL_LINEAR, Lora
from cpift.errors import UserError, summarize_error
from cpift.models.dry_run import explain_dry_run_failure, run_dry_pass
from cpift.models.lora.tracing import computes_linear_map, find_bypassed_layers
from cpift.models.meta_init import build_meta_model, get_decoder_layers
from cpift.resources.model_dimensions import ModelDimensions

# PEFT rejects `out_proj` in these model types, whether or not the model bypasses the layer's `forward`.
_PEFT_MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


@dataclass(frozen=True)
class LayerSelection:
    """The selected layers, keyed by module name in the loaded model."""

    lora: Lora
    adapted: dict[str, TensorInfo]  # values are the layers' stored weights
    quantised: dict[str, int]  # values are the weights' element counts
    transposed: bool  # whether the adapted weights are stored as [inputs, outputs]

    @property
    def peft_options(self) -> dict[str, Any]:
        options = {"r": self.lora.rank, "lora_alpha": self.lora.alpha, "target_modules": sorted(self.adapted)}
        options |= {"lora_dropout": self.lora.dropout} if self.lora.dropout else {}
        return options | {"fan_in_fan_out": self.transposed}

    def adjust_dimensions(self, dimensions: ModelDimensions) -> ModelDimensions:
        """Return `dimensions` with the exact count of the layers' parameters that stay unquantised."""
        if not self.lora.quantize:
            return dimensions
        count = dimensions.parameter_count - dimensions.non_layer_parameters - sum(self.quantised.values())
        return replace(dimensions, unquantizable_parameters=max(0, count))

    def apply(self, model: PreTrainedModel) -> dict[str, Any]:
        """Inject the adapter into the meta-device `model`. Return the layers to quantise, keyed by weight name."""
        quantized_layers: dict[str, Any] = {f"{name}.weight": model.get_submodule(name) for name in self.quantised}
        inject_adapter_in_model(LoraConfig(**self.peft_options), model, low_cpu_mem_usage=True)
        model.eval()
        return quantized_layers


def select_layers(base: Path, manifest: Manifest, lora: Lora) -> LayerSelection:
    """Select among the decoder's linear layers. Raise UserError if an entry of `lora.modules` matches none."""
    model = build_meta_model(base, torch.float32, manifest.trust_remote_code)
    decoder_modules = {module for layer in get_decoder_layers(model) for module in layer.modules()}
    linears = {
        name: module
        for name, module in model.named_modules()
        if module in decoder_modules and isinstance(module, nn.Linear | Conv1D)
    }
    bypassed = find_bypassed_layers(model, linears)
    use_counts = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    stored = {info.loaded[0]: info for info in manifest.trainable_tensors if info.loaded[0] in info.names}
    transposed = any(isinstance(layer, Conv1D) for layer in linears.values())

    exclusion_reasons, quantizable = {}, {}
    for name, layer in linears.items():
        if name in bypassed:
            exclusion_reasons[name] = "the model reads its weight directly, which would bypass an adapter"
        elif not computes_linear_map(layer):
            exclusion_reasons[name] = f"it is a {type(layer).__name__}, which is not a plain linear map"
        elif use_counts[id(layer.weight)] > 1:
            exclusion_reasons[name] = "its weight is tied to another layer's"
        else:
            quantizable[name] = layer.weight.numel()
            if f"{name}.weight" not in stored or isinstance(layer, Conv1D) != transposed:
                exclusion_reasons[name] = "the model's files store its weight in another layout"
            elif name.endswith(".out_proj") and model.config.model_type in _PEFT_MAMBA_TYPES:
                exclusion_reasons[name] = "PEFT does not support it in Mamba models"
    adaptable = [name for name in linears if name not in exclusion_reasons]
    _check_target_modules(lora, adaptable, exclusion_reasons)
    adapted = {name: stored[f"{name}.weight"] for name in adaptable if lora.targets_module(name)}
    return LayerSelection(lora, adapted, quantizable if lora.quantize else {}, transposed)


def _check_target_modules(lora: Lora, adaptable: list[str], exclusion_reasons: dict[str, str]) -> None:
    if not adaptable:
        raise UserError("lora: the model's decoder has no linear layer that can be adapted. Remove `lora`.")
    for entry in lora.modules:
        matches = Lora(modules=[entry]).targets_module
        if not any(map(matches, adaptable)):
            causes = (
                f"{entry!r} cannot be adapted: {cause}" for name, cause in exclusion_reasons.items() if matches(name)
            )
            cause = next(causes, f"the layers have no {entry!r}")
            available_names = ", ".join(sorted({name.rpartition(".")[2] for name in adaptable}))
            raise UserError(f"lora.modules: {cause}. Use {ALL_LINEAR}, or some of {available_names}.")


def check_adapter(base: Path, lora: Lora) -> LayerSelection:
    """Build the adapter that a training job will build, and run it forward and backward. Raise UserError on failure."""
    manifest = Manifest.load(base)
    selection = select_layers(base, manifest, lora)
    model = build_meta_model(base, torch.float32, manifest.trust_remote_code)
    try:
        selection.apply(model)
    except ValueError as error:
        raise UserError(f"lora.modules: PEFT cannot adapt {type(model).__name__}: {summarize_error(error)}") from error
    message = f"lora: {type(model).__name__} fails with an adapter. Change `lora.modules`, or remove `lora`"
    with explain_dry_run_failure(model, message):
        run_dry_pass(model, backward=True)
    return selection
