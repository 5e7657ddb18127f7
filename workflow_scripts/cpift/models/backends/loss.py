"""Per-token cross-entropy or KL divergence, computed in chunks so that a whole batch's logits are never in memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from cpift.models.backends.compiling import compile_for_training
from cpift.models.backends.targets import Targets
from cpift.models.meta_init import get_embedding_shape
from cpift.resources import constants

_logits_observer = ContextVar[Callable[[Tensor], None] | None]("logits_observer", default=None)


def observe_logits(on_logits: Callable[[Tensor], None]) -> AbstractContextManager[object]:
    """Return a context in which each backend passes the logits of supervised tokens to `on_logits`, in token order."""
    return _logits_observer.set(on_logits)


def _compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def _compute_kl_divergence(logits: Tensor, ids: Tensor, weights: Tensor, entropy: Tensor) -> Tensor:
    return -(logits.log_softmax(-1, torch.float32).gather(1, ids) * weights).sum(-1) - entropy


class TokenLoss:
    """Computes each token's loss and, in evaluation mode, the most probable token at each position."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._vocab_size = get_embedding_shape(model)[0]
        self._cross_entropy = _compute_cross_entropy

    def enable_compilation(self) -> None:
        """Compile the cross-entropy, so that training writes no fp32 copy of the logits."""
        self._cross_entropy = compile_for_training(_compute_cross_entropy)

    def compute_from_logits(self, logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        if on_logits := _logits_observer.get():
            on_logits(logits)
        argmax_ids = targets.ids[:0] if self._model.training else logits.max(-1).indices
        if targets.soft:
            return _compute_kl_divergence(logits, *targets.soft), argmax_ids
        return self._cross_entropy(logits, targets.ids), argmax_ids

    def compute_from_hidden(
        self, hidden: Tensor, head: Callable[[Tensor], Tensor], targets: Targets
    ) -> tuple[Tensor, Tensor]:
        """Apply `head` to chunks of `hidden`, of shape [1, tokens, hidden_size], and return losses and argmax ids."""

        def compute_chunk(hidden: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
            return self.compute_from_logits(head(hidden).squeeze(0), targets)

        chunk_size = max(1, constants.LOGITS_PER_CHUNK // self._vocab_size)
        *leading_chunks, last_chunk = zip(hidden.split(chunk_size, 1), targets.split_chunks(chunk_size), strict=True)
        # Only the last chunk keeps its logits for the backward pass. The logits of the others are recomputed.
        compute_checkpointed = (
            partial(checkpoint, compute_chunk, use_reentrant=False) if torch.is_grad_enabled() else compute_chunk
        )
        losses, argmax_ids = zip(
            *(compute_checkpointed(*chunk) for chunk in leading_chunks), compute_chunk(*last_chunk), strict=True
        )
        return torch.cat(losses), torch.cat(argmax_ids)
