"""The interface that every backend provides to training and evaluation."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from cpift.data.dataset import Example


class LossOutput(NamedTuple):
    """One entry per supervised token, in the order of the examples."""

    losses: Tensor
    argmax_ids: Tensor  # the most probable token at each position; may be empty in training mode
    router_loss: Tensor  # the auxiliary loss of a mixture of experts; broadcasts against `losses`


class GenerationRequest(NamedTuple):
    prompt: list[int]
    max_new_tokens: int  # at least 1


class Backend(Protocol):
    """Runs one transformers model. An example's result does not depend on the other examples in its batch."""

    name: str

    def split_microbatches(self, examples: Sequence[Example], token_budget: int) -> list[list[Example]]:
        """Split `examples`, in order, into micro-batches of at most `token_budget` tokens."""

    def compute_losses(self, examples: Sequence[Example]) -> LossOutput:
        """Return the loss of each supervised token. It is differentiable if gradients are enabled."""

    def generate(self, requests: Sequence[GenerationRequest], stop_token_ids: Collection[int]) -> list[list[int]]:
        """Decode each request up to and including a stop token, or for `max_new_tokens` tokens."""

    def fixed_weights(self) -> AbstractContextManager[None]:
        """Return a context in which no weight may change, so that the backend can cache prepacked weights."""
