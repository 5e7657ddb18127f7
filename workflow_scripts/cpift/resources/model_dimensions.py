"""The sizes of a model that determine its memory use and runtime."""

from collections import Counter
from dataclasses import dataclass
from heapq import nlargest
from pathlib import Path
from typing import Self

from cpift.checkpoint.manifest import Manifest
from cpift.config.schema import Lora
from cpift.utils.files import read_json

# In multiples of hidden_size. A token uses few of an MoE layer's experts, so counting all expert matrices would
# overestimate the activations.
_MAX_ACTIVATION_WIDTH = 16


@dataclass(frozen=True)
class ModelDimensions:
    """A model's sizes, in elements. The defaults are placeholders for a model that has not been downloaded yet."""

    parameter_count: int = 100_000_000
    layer_count: int = 12
    hidden_size: int = 512
    vocab_size: int = 32_000
    non_layer_parameters: int = 16_000_000  # mostly the embedding and the LM head
    max_tensor_numel: int = 16_000_000
    top_two_tensor_numel: int = 17_000_000
    max_matrix_dim: int = 2048  # largest dimension of any matrix in a layer
    layer_matrix_dim_sum: int = 10_000  # sum of the input and output dimensions of one layer's matrices
    norms_per_layer: int = 2
    kv_dim: int = 1024  # key plus value elements per token and layer
    head_count: int = 8
    has_attention_softcap: bool = False  # soft-capped attention has no fused kernel
    stored_element_bytes: int = 2  # size of the dtype in the base model's files
    needs_fp32: bool = False
    unquantizable_parameters: int = 0  # layer parameters that `quantize` leaves in 16 bits, such as fused experts

    @classmethod
    def load(cls, base: Path) -> Self:
        manifest, config = Manifest.load(base), read_json(base / "config.json")
        config, layer_count = config.get("text_config") or config, max(1, manifest.layers)
        layer_tensors = [info for info in manifest.trainable_tensors if info.layer is not None]
        matrix_shapes = [info.shape[-2:] for info in layer_tensors if len(info.shape) > 1]
        source_counts = Counter(name for info in layer_tensors for name in info.loaded)
        head_count = config.get("num_attention_heads") or config.get("n_head") or 1
        head_dim = config.get("head_dim") or manifest.hidden_size // head_count
        return cls(
            parameter_count=manifest.parameter_count,
            layer_count=layer_count,
            hidden_size=manifest.hidden_size,
            vocab_size=manifest.vocabulary,
            non_layer_parameters=manifest.parameter_count - sum(info.numel for info in layer_tensors),
            max_tensor_numel=max(info.numel for info in manifest.trainable_tensors),
            top_two_tensor_numel=sum(nlargest(2, (info.numel for info in manifest.trainable_tensors))),
            max_matrix_dim=max(map(max, matrix_shapes), default=0),
            layer_matrix_dim_sum=sum(map(sum, matrix_shapes)) // layer_count,
            norms_per_layer=sum(info.shape == [manifest.hidden_size] for info in layer_tensors) // layer_count,
            kv_dim=2 * (config.get("num_key_value_heads") or head_count) * head_dim,
            head_count=head_count,
            has_attention_softcap=bool(config.get("attn_logit_softcapping")),
            stored_element_bytes=4 if manifest.trainable_tensors[0].dtype == "F32" else 2,
            needs_fp32=manifest.needs_fp32,
            unquantizable_parameters=sum(
                info.numel
                for info in layer_tensors
                if len(info.shape) != 2 or any(source_counts[name] > 1 for name in info.loaded)
            ),
        )

    @property
    def layer_parameters(self) -> int:
        return (self.parameter_count - self.non_layer_parameters) // self.layer_count

    def count_trainable_parameters(self, lora: Lora | None) -> int:
        """Return the number of trainable parameters, assuming that `lora` targets every matrix."""
        return lora.rank * self.layer_matrix_dim_sum * self.layer_count if lora else self.parameter_count

    def get_layer_activation_bytes_per_token(self, element_bytes: int) -> int:
        """Return the bytes per token that one layer saves for the backward pass.

        These are approximately each matrix's input and output, plus the fp32 copies in the norms.
        """
        activation_width = min(self.layer_matrix_dim_sum // 2, _MAX_ACTIVATION_WIDTH * self.hidden_size)
        return 2 * activation_width * element_bytes + 8 * self.norms_per_layer * self.hidden_size
