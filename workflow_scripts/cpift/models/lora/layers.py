"""Extensions of PEFT's layers: NF4 base weights, a mask on the update, and trainable token rows."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D
lazy import bitsandbytes  # importing it takes a second

ADAPTER_NAME = "default"  # PEFT's name for a model's only adapter


def get_lora_factors(layer: Any) -> tuple[Tensor, Tensor, float]:
    """Return A, B and the scale of a PEFT layer's update."""
    return layer.lora_A[ADAPTER_NAME].weight, layer.lora_B[ADAPTER_NAME].weight, layer.scaling[ADAPTER_NAME]


def has_lora_dropout(layer: Any) -> bool:
    """Return whether `layer` is a PEFT layer that applies dropout to its adapter's input during training."""
    return hasattr(layer, "lora_dropout") and isinstance(layer.lora_dropout[ADAPTER_NAME], nn.Dropout)


def quantize_to_nf4(linear: nn.Linear | Conv1D, weight: Tensor) -> None:
    """Make `linear` compute with an NF4 copy of `weight` instead of `linear.weight`."""
    weight = weight.T.contiguous() if isinstance(linear, Conv1D) else weight
    packed, state = bitsandbytes.functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    linear.forward = partial(bitsandbytes.matmul_4bit, B=packed, quant_state=state, bias=linear.bias)  # type: ignore[method-assign]


def set_update_mask(layer: Any, frozen_indices: Tensor | None) -> None:
    """Make `layer` compute with W + (BA ⊙ mask). `frozen_indices` are the flat indices in BA to mask out."""
    vars(layer).pop("forward", None)
    if frozen_indices is not None:
        layer.forward = partial(_run_forward_with_masked_update, layer, frozen_indices)


def _run_forward_with_masked_update(layer: Any, frozen_indices: Tensor, inputs: Tensor) -> Tensor:
    def apply_update(inputs: Tensor) -> Tensor:
        down, up, scale = get_lora_factors(layer)
        update = (scale * up) @ down
        return nn.functional.linear(inputs, update.flatten().index_fill(0, frozen_indices.long(), 0).view_as(update))

    # The update is as large as the weight, so the backward pass recomputes it.
    checkpointed_update = partial(checkpoint, apply_update, use_reentrant=False, preserve_rng_state=False)
    compute_update = checkpointed_update if torch.is_grad_enabled() else apply_update
    outputs: Tensor = layer.base_layer(inputs) + compute_update(layer.lora_dropout[ADAPTER_NAME](inputs))
    return outputs


class TokenDelta(nn.Module):
    """A trainable change to the rows `token_ids` of an embedding or a head, whose weight stays frozen.

    PEFT's `TrainableTokensLayer` copies the whole matrix in each forward pass, computes the whole matrix's gradient
    and synchronises with the host. This costs in proportion to `len(token_ids)`.
    """

    token_ids: Tensor
    trainable_mask: Tensor

    def __init__(self, token_ids: Tensor, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.new_zeros(len(token_ids), weight.shape[1]))
        self.register_buffer("token_ids", token_ids, persistent=False)
        self.register_buffer("trainable_mask", torch.ones_like(self.weight), persistent=False)

    def attach(self, layer: nn.Module) -> None:
        """Apply the change to the outputs of `layer`. A tied embedding and head share one instance."""
        layer.token_delta = self
        layer.register_forward_hook(_add_token_delta)

    def forward(self) -> Tensor:
        return self.weight * self.trainable_mask


def add_token_logits(head: Any, hidden: Tensor, logits: Tensor) -> Tensor:
    """Add the effect of the `TokenDelta` of `head`, if it has one, to `logits`."""
    if (delta := getattr(head, "token_delta", None)) is None:
        return logits
    change = nn.functional.linear(hidden, delta().to(hidden.dtype))
    return logits.index_add(-1, delta.token_ids, change.to(logits.dtype))


def _add_token_delta(layer: Any, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
    delta: TokenDelta = layer.token_delta
    if not isinstance(layer, nn.Embedding):
        return add_token_logits(layer, inputs[0], outputs)
    one_hot = (inputs[0].unsqueeze(-1) == delta.token_ids).to(outputs.dtype)
    change: Tensor = one_hot @ (delta() * getattr(layer, "embed_scale", 1)).to(outputs.dtype)
    return outputs + change
