"""Batched greedy generation."""

from collections.abc import Collection, Sequence

import torch

from cpift.models.backends.base import GenerationRequest
from cpift.models.model import LoadedModel

__all__ = ["GenerationRequest", "generate_tokens"]


@torch.no_grad()
def generate_tokens(
    model: LoadedModel, requests: Sequence[GenerationRequest], stop_token_ids: Collection[int]
) -> list[list[int]]:
    """Return each request's new tokens, up to and including the first stop token, or up to its token limit."""
    return model.backend.generate(requests, stop_token_ids)
