"""Linear layers that are fused when they share an input, and that use oneDNN where it is faster."""

from typing import Any

import torch
from torch import Tensor, nn

from cpift.models.lora.layers import get_lora_factors, has_lora_dropout
from cpift.models.matmul import matmul_transposed


class _FusedMatmul(torch.autograd.Function):
    """Computes `x @ fused_weight.T + bias`, and splits the weight gradient among the `weights` that it concatenates."""

    @staticmethod
    def forward(context: Any, x: Tensor, fused_weight: Tensor, bias: Tensor | None, *weights: Tensor) -> Tensor:
        context.save_for_backward(x, fused_weight)
        context.split_sizes = [len(weight) for weight in weights]
        return matmul_transposed(x, fused_weight, bias)

    @staticmethod
    def backward(context: Any, *d_outputs: Tensor) -> Any:
        (x, fused_weight), d_out = context.saved_tensors, d_outputs[0].contiguous()
        d_rows, rows = d_out.flatten(0, -2), x.flatten(0, -2)
        d_bias = d_rows.sum(0) if context.needs_input_grad[2] else None
        d_weights = matmul_transposed(d_rows.T, rows.T).split(context.split_sizes) if context.split_sizes else ()
        return matmul_transposed(d_out, fused_weight.T), None, d_bias, *d_weights


class FusedLinear:
    """Runs linear layers that share an input as one matmul. The layers' weights become views of one tensor."""

    def __init__(self, *layers: nn.Linear) -> None:
        self._weights = [layer.weight for layer in layers]
        self._biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
        self._fused_weight = self._weights[0].detach()
        if layers[1:]:
            sizes = [len(weight) for weight in self._weights]
            self._fused_weight = self._fused_weight.new_empty(sum(sizes), self._fused_weight.shape[1])
            for weight, weight_view in zip(self._weights, self._fused_weight.split(sizes), strict=True):
                weight.data = weight_view
        self._prepacked_weight: Tensor | None = None

    def prepack_weights(self) -> None:
        """Cache a copy of the weights in oneDNN's blocked layout, to avoid reordering them in every matmul."""
        supported = self._fused_weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
        self._prepacked_weight = torch.ops.mkldnn._reorder_linear_weight(self._fused_weight, 256) if supported else None

    def release_prepacked_weights(self) -> None:
        self._prepacked_weight = None

    def __call__(self, x: Tensor) -> Tensor:
        bias = torch.cat(self._biases) if self._biases else None
        if self._prepacked_weight is not None:
            return matmul_transposed(x, self._prepacked_weight, bias)
        output: Tensor = _FusedMatmul.apply(x, self._fused_weight, bias, *(w for w in self._weights if w.requires_grad))
        return output


class FusedLoraLinear:
    """Runs linear layers that share an input together, when some of them are quantized or have LoRA adapters."""

    def __init__(self, *layers: Any) -> None:
        self._layers, self._base_layers = layers, [getattr(layer, "base_layer", layer) for layer in layers]
        self._fused_base = (
            FusedLinear(*self._base_layers) if all(base.weight.numel() for base in self._base_layers) else None
        )

    def prepack_weights(self) -> None:
        if self._fused_base:
            self._fused_base.prepack_weights()

    def release_prepacked_weights(self) -> None:
        if self._fused_base:
            self._fused_base.release_prepacked_weights()

    def __call__(self, x: Tensor) -> Tensor:
        # Quantized layers and masked LoRA updates override `forward`, so they cannot be fused.
        # Neither can adapters with dropout, because each drops different elements of the input.
        if not self._fused_base or any(
            "forward" in vars(layer) or (layer.training and has_lora_dropout(layer)) for layer in self._layers
        ):
            return torch.cat([layer(x) for layer in self._layers], -1)
        a_matrices, b_matrices, scale = [], [], 1.0
        for layer, base in zip(self._layers, self._base_layers, strict=True):
            if layer is base:
                lora_a, lora_b = x.new_empty(0, base.in_features), x.new_empty(base.out_features, 0)
            else:
                lora_a, lora_b, scale = get_lora_factors(layer)
            a_matrices.append(lora_a)
            b_matrices.append(lora_b)
        lora_a, lora_b = (
            (torch.cat(a_matrices), torch.block_diag(*b_matrices)) if b_matrices[1:] else (a_matrices[0], b_matrices[0])
        )
        return self._fused_base(x).addmm_(nn.functional.linear(x, lora_a), lora_b.T, alpha=scale)


def build_fused_linear(*layers: Any) -> FusedLinear | FusedLoraLinear:
    """Return a callable that applies all `layers` to one input and concatenates their outputs."""
    are_plain_linear = all(type(layer) is nn.Linear and layer.weight.numel() for layer in layers)
    return FusedLinear(*layers) if are_plain_linear else FusedLoraLinear(*layers)


def patch_linear_layers(model: nn.Module) -> None:
    """Make every plain `nn.Linear` in `model` compute with `FusedLinear`, which can use oneDNN."""
    for layer in model.modules():
        # An unused or quantized layer has a missing or empty weight.
        if type(layer) is nn.Linear and layer.weight is not None and layer.weight.numel():
            layer.forward = FusedLinear(layer)  # type: ignore[method-assign,assignment]
