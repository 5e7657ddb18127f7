"""The module that training and evaluation call."""

from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel

from cpift.data.dataset import Example
from cpift.models.backends.base import Backend, LossOutput


class ModelWithLoss(nn.Module):
    """Wraps `model`, so that FSDP treats the decoder, the head and the loss as one forward pass."""

    backend: Backend  # selected when the first weights are loaded

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, examples: Sequence[Example]) -> LossOutput:
        return self.backend.compute_losses(examples)
