"""The backend that runs Llama, Mistral, Qwen2 and Qwen3 models on the CPU kernels."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from cpift.data.dataset import Example, split_by_token_budget
from cpift.models.backends.base import GenerationRequest, LossOutput
from cpift.models.backends.cpu.decoder import KernelDecoder
from cpift.models.backends.cpu.decoding import KernelDecodeState
from cpift.models.backends.generation import decode_in_batches
from cpift.models.backends.loss import TokenLoss
from cpift.models.backends.packing import ExamplePacker
from cpift.models.runtime import Runtime
from cpift.resources import constants
from cpift.resources.model_dimensions import ModelDimensions

_FAMILIES = "Llama", "Mistral", "Qwen2", "Qwen3"
_CLASS_SUFFIXES = "ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding"
_FAMILY_CLASSES = {
    f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}{suffix}"
    for family in _FAMILIES
    for suffix in _CLASS_SUFFIXES
}
_COMMON_CLASSES = nn.Linear, nn.Embedding, nn.ModuleList, type(ACT2FN["silu"])
_LORA_CLASS = "peft.tuners.lora.layer.Linear"


def supports_all_modules(model: PreTrainedModel) -> bool:
    """Return whether the kernels implement every module of `model`, and the model has no attention dropout.

    The kernels bypass the modules' code, so they would silently ignore a subclass, a wrapper or a patched `forward`.
    """

    def is_supported(module: nn.Module) -> bool:
        module_class = type(module)
        is_listed = module_class in _COMMON_CLASSES or f"{module_class.__module__}.{module_class.__name__}" in {
            *_FAMILY_CLASSES,
            _LORA_CLASS,
        }
        return is_listed and "forward" not in vars(module)

    adapters = (layer for layer in model.modules() if hasattr(layer, "base_layer"))
    adapter_modules = {
        child for layer in adapters for child in layer.modules() if child not in (layer, layer.base_layer)
    }
    return (
        all(is_supported(module) for module in model.modules() if module not in adapter_modules)
        and not model.config.attention_dropout
    )


class KernelBackend:
    name = "kernels"

    def __init__(self, model: PreTrainedModel, dimensions: ModelDimensions, runtime: Runtime) -> None:
        self._decoder = KernelDecoder(model)
        self._pack, self._loss = ExamplePacker(model, runtime.device), TokenLoss(model)
        self._weight_bytes = dimensions.parameter_count * runtime.dtype.itemsize
        self._cache_bytes = constants.get_cpu_working_bytes(dimensions.parameter_count)

    def split_microbatches(self, examples: Sequence[Example], token_budget: int) -> list[list[Example]]:
        return split_by_token_budget(examples, token_budget, padded=False)

    def compute_losses(self, examples: Sequence[Example]) -> LossOutput:
        packing, logit_indices, targets = self._pack(examples)
        hidden = self._decoder(packing.tokens, logit_indices)[None]
        return LossOutput(
            *self._loss.compute_from_hidden(hidden, self._decoder.compute_logits, targets), hidden.new_zeros(())
        )

    def generate(self, requests: Sequence[GenerationRequest], stop_token_ids: Collection[int]) -> list[list[int]]:
        token_budget = self._cache_bytes // sum(
            layer_cache.nbytes for layer_cache in self._decoder.allocate_kv_cache(1)
        )
        return decode_in_batches(
            requests, stop_token_ids, token_budget, lambda batch: KernelDecodeState(self._decoder, batch)
        )

    def fixed_weights(self) -> AbstractContextManager[None]:
        return (
            self._decoder.use_prepacked_weights()
            if self._weight_bytes <= constants.MAX_CPU_WEIGHT_COPY_BYTES
            else nullcontext()
        )
