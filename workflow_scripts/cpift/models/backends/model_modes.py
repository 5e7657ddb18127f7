"""Sets up a transformers model for generation, or for computing its router loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from cpift.models.backends.packed_attention import set_attention_implementation
from cpift.models.meta_init import has_router_loss

_IGNORED_LABEL = -100


def build_router_loss_kwargs(ids: torch.Tensor) -> dict[str, Any]:
    """Return forward arguments that ignore every label, so that the model's `loss` is its router loss alone."""
    return {"labels": torch.full_like(ids, _IGNORED_LABEL), "num_items_in_batch": 1}


@contextmanager
def generation_mode(model: PreTrainedModel) -> Iterator[None]:
    """Use the model's native attention, and disable its router loss, which fails with a KV cache."""
    has_router, config = has_router_loss(model), model.config.get_text_config()
    set_attention_implementation(model.eval(), packed=False)
    if has_router:
        config.output_router_logits = False
    try:
        yield
    finally:
        if has_router:
            config.output_router_logits = True
