"""Batched decoding that removes each sequence from its batch when it finishes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Protocol

import torch

from cpift.models.backends.base import GenerationRequest
from cpift.resources.constants import MAX_GENERATION_BATCH_SIZE

is_sampling = ContextVar("is_sampling", default=False)


def enable_sampling(seed: int) -> AbstractContextManager[object]:
    """Seed torch, and return a context in which each backend samples at temperature 1 instead of decoding greedily."""
    torch.manual_seed(seed)
    return is_sampling.set(True)


def select_next_tokens(logits: torch.Tensor) -> torch.Tensor:
    """Return the most probable token for each row of `logits`, or a sampled token within `enable_sampling`."""
    if not is_sampling.get():
        return logits.max(-1).indices
    return sample_from_rows(logits.softmax(-1, torch.float32), torch.rand(len(logits), 1, device=logits.device))[:, 0]


def sample_from_rows(weights: torch.Tensor, quantiles: torch.Tensor) -> torch.Tensor:
    """Return the indices at `quantiles` of each row's distribution. On a CPU, `torch.multinomial` is much slower."""
    cumulative = weights.cumsum(-1)
    indices = torch.searchsorted(cumulative, quantiles * cumulative[:, -1:], right=True)
    return indices.clamp_(max=weights.shape[1] - 1)


class DecodeState(Protocol):
    """A batch of prompts with their cached keys and values."""

    def prefill(self) -> list[int]:
        """Cache the prompts, and return each one's next token."""

    def decode_step(self, active_indices: Sequence[int], tokens: Sequence[int]) -> list[int]:
        """Keep the sequences at `active_indices`, append one of `tokens` to each, and return their next tokens."""


def decode_in_batches(
    requests: Sequence[GenerationRequest],
    stop_token_ids: Collection[int],
    token_budget: int,
    create_state: Callable[[list[GenerationRequest]], DecodeState],
    padded: bool = True,
) -> list[list[int]]:
    answers: list[list[int]] = [[] for _ in requests]
    for batch in _batch_requests(requests, token_budget, padded):
        state = create_state([requests[index] for index in batch])
        tokens = state.prefill()
        while True:
            for index, token in zip(batch, tokens, strict=True):
                answers[index].append(token)
            active_indices = [
                i
                for i, r in enumerate(batch)
                if tokens[i] not in stop_token_ids and len(answers[r]) < requests[r].max_new_tokens
            ]
            if not active_indices:
                break
            batch, tokens = (
                [batch[i] for i in active_indices],
                state.decode_step(active_indices, [tokens[i] for i in active_indices]),
            )
    return answers


def _batch_requests(requests: Sequence[GenerationRequest], token_budget: int, padded: bool) -> Iterator[list[int]]:
    """Yield the indices of requests of similar length whose KV cache fits in `token_budget` tokens.

    A `padded` cache reserves the batch's maximum length for every request.
    """
    batch: list[int] = []
    max_prompt_length = max_answer_length = token_count = 0
    for index in sorted(
        range(len(requests)), key=lambda index: -len(requests[index].prompt) - requests[index].max_new_tokens
    ):
        prompt, max_new_tokens = requests[index]
        max_prompt_length, max_answer_length = (
            max(max_prompt_length, len(prompt)),
            max(max_answer_length, max_new_tokens),
        )
        token_count = (
            (len(batch) + 1) * (max_prompt_length + max_answer_length)
            if padded
            else token_count + len(prompt) + max_new_tokens
        )
        if batch and (len(batch) >= MAX_GENERATION_BATCH_SIZE or token_count > token_budget):
            yield batch
            batch, max_prompt_length, max_answer_length, token_count = (
                [],
                len(prompt),
                max_new_tokens,
                len(prompt) + max_new_tokens,
            )
        batch.append(index)
    if batch:
        yield batch
