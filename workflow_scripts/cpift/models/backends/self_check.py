"""Checks a backend against unmodified transformers code, on the loaded weights."""

import logging
import re
import traceback

import numpy as np
import torch
from torch import nn

from cpift.data.dataset import Example
from cpift.models.backends.base import Backend
from cpift.models.backends.packed_attention import PackingUnsupportedError
from cpift.models.meta_init import get_embedding_shape
from cpift.models.model_with_loss import ModelWithLoss
from cpift.models.runtime import Runtime

log = logging.getLogger(__name__)

# The first sequence is the longest, so it is packed first. The other two share a prefix of four tokens.
_SEQUENCES = np.arange(20, 33), np.arange(7, 17), np.r_[7:11, 40:46]


def _is_raised_by_model_code(error: Exception) -> bool:
    """Return whether `error` comes from transformers' code, rather than from cpift, CUDA or a lack of memory."""
    if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError | MemoryError | OSError):
        return False
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = next(name for name in reversed(modules) if name.partition(".")[0] != "torch")
    return last.startswith("transformers") and not re.search("CUDA|CUBLAS|NCCL|allocate", str(error))


class SelfCheck:
    """Compares a backend's losses on three short examples with those of the model's current backend."""

    @torch.no_grad()
    def __init__(self, model_with_loss: ModelWithLoss, runtime: Runtime) -> None:
        self._model, vocab_size = model_with_loss.eval().model, get_embedding_shape(model_with_loss.model)[0]
        self._examples = [Example(ids % vocab_size, np.arange(len(ids)) > 0) for ids in _SEQUENCES]
        self._first_token_count = len(self._examples[0].target_ids)
        self._tolerance = 1e-3 if runtime.dtype == torch.float32 and runtime.world_size == 1 else 0.1
        self._expected = model_with_loss(self._examples).losses[self._first_token_count :]

    @torch.no_grad()
    def matches_reference(self, backend: Backend) -> bool:
        """Return whether `backend` gives the expected losses, with the first example set to NaN to expose leakage."""
        with self._model.get_input_embeddings().register_forward_hook(self._fill_first_example_with_nan):
            actual = backend.compute_losses(self._examples).losses[self._first_token_count :]
        return bool((actual - self._expected).abs().mean() <= self._tolerance * self._expected.mean())

    def supports_architecture(self, backend: Backend) -> bool:
        """Return `matches_reference(backend)`, or False if the model's code rejects the backend's inputs."""
        try:
            return self.matches_reference(backend)
        except Exception as error:
            if not (isinstance(error, PackingUnsupportedError) or _is_raised_by_model_code(error)):
                raise
            log.debug(f"The model rejected the {backend.name} backend", exc_info=True)
            return False

    def _fill_first_example_with_nan(self, _module: nn.Module, _inputs: object, embedded: torch.Tensor) -> torch.Tensor:
        """Set the first example's embeddings to NaN, which propagates through any leak between examples."""
        if embedded.ndim < 2:  # Gemma 4 also embeds a lone placeholder token
            return embedded
        return embedded.index_fill(-2, torch.arange(self._first_token_count, device=embedded.device), torch.nan)
