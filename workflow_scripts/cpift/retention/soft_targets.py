"""Stores the base model's next-token distributions sparsely, so that no later job needs that model in memory."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cpift.data.dataset import Example, SoftTargets
from cpift.models.backends.generation import sample_from_rows
from cpift.models.backends.loss import observe_logits
from cpift.models.model import LoadedModel

_TOP_COUNT, _TAIL_COUNT = 32, 32


def sample_soft_targets(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the fields of SoftTargets for each row of `logits`.

    The most probable tokens keep their probabilities. A systematic sample of the other tokens shares the remaining
    probability, so the KL divergence computed from the result and its gradient are unbiased.
    """
    log_probabilities = logits.log_softmax(-1, torch.float32)
    tail = log_probabilities.exp()
    top_weights, top_ids = tail.topk(_TOP_COUNT)
    tail.scatter_(1, top_ids, 0)
    offsets = torch.rand(len(logits), 1, device=logits.device)
    tail_ids = sample_from_rows(tail, (torch.arange(_TAIL_COUNT, device=logits.device) + offsets) / _TAIL_COUNT)
    tail_weights = tail.sum(-1, keepdim=True).expand_as(tail_ids) / _TAIL_COUNT
    ids, weights = torch.cat([top_ids, tail_ids], 1), torch.cat([top_weights, tail_weights], 1)
    # A model may set the logits of unused tokens to −∞, and 0 · ∞ is NaN.
    ids = torch.where(weights > 0, ids, ids[:, :1])
    return ids.int(), weights, -(log_probabilities.gather(1, ids) * weights).sum(-1)


@torch.no_grad()
def add_soft_targets(model: LoadedModel, examples: Sequence[Example]) -> list[Example]:
    """Return `examples` with the next-token distributions of `model` as their soft targets."""
    chunks: list[list[np.ndarray]] = []
    model.model_with_loss.eval()
    with observe_logits(lambda logits: chunks.append([field.cpu().numpy() for field in sample_soft_targets(logits)])):
        for microbatch in model.backend.split_microbatches(examples, model.inference_token_budget):
            model.model_with_loss(microbatch)
    boundaries = np.cumsum([len(example.target_ids) for example in examples])[:-1]
    columns = (np.split(np.concatenate(column), boundaries) for column in zip(*chunks, strict=True))
    return [
        example._replace(soft_targets=SoftTargets(*fields)) for example, *fields in zip(examples, *columns, strict=True)
    ]
