"""Runs unmodified transformers code on padded batches. It is the reference for the other backends, and the fallback."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedModel

from cpift.data.dataset import Example, split_by_token_budget
from cpift.models.backends.base import GenerationRequest, LossOutput
from cpift.models.backends.generation import is_sampling
from cpift.models.backends.loss import TokenLoss
from cpift.models.backends.model_modes import build_router_loss_kwargs, generation_mode
from cpift.models.backends.packed_attention import set_attention_implementation
from cpift.models.backends.packing import concatenate_on_device
from cpift.models.backends.targets import Targets
from cpift.models.meta_init import get_embedding_shape, has_router_loss
from cpift.models.runtime import Runtime
from cpift.resources import constants


class PaddedBackend:
    name = "padded"

    def __init__(self, model: PreTrainedModel, runtime: Runtime) -> None:
        self._model: Any = model
        self._device, self._loss = runtime.device, TokenLoss(model)

    def split_microbatches(self, examples: Sequence[Example], token_budget: int) -> list[list[Example]]:
        # A padded forward pass computes the logits of all its tokens together, so their memory bounds the batch.
        max_tokens = constants.LOGITS_PER_CHUNK // get_embedding_shape(self._model)[0]
        return split_by_token_budget(examples, min(token_budget, max_tokens), padded=True)

    def compute_losses(self, examples: Sequence[Example]) -> LossOutput:
        set_attention_implementation(self._model, packed=False)
        ids = self._pad_rows([example.input_ids[:-1] for example in examples])
        attention_mask = self._pad_rows([np.ones(len(example.input_ids) - 1, bool) for example in examples])
        has_router = has_router_loss(self._model)
        kwargs = build_router_loss_kwargs(ids) if has_router else {}
        output = self._model(input_ids=ids, attention_mask=attention_mask, use_cache=False, **kwargs)
        prediction_indices = [
            row * ids.shape[1] + np.flatnonzero(example.loss_mask[1:]) for row, example in enumerate(examples)
        ]
        logits = output.logits.flatten(0, 1)[concatenate_on_device(prediction_indices, self._device)]
        losses, argmax_ids = self._loss.compute_from_logits(logits, Targets.from_examples(examples, self._device))
        return LossOutput(losses, argmax_ids, output.loss if has_router else losses.new_zeros(()))

    def _pad_rows(self, rows: Sequence[np.ndarray]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(
            [concatenate_on_device([row], self._device) for row in rows], batch_first=True
        )

    def generate(self, requests: Sequence[GenerationRequest], stop_token_ids: Collection[int]) -> list[list[int]]:
        """Generate for one prompt at a time, because left padding could alter a recurrent state."""
        with generation_mode(self._model):
            return [self._generate_one(request, stop_token_ids) for request in requests]

    def _generate_one(self, request: GenerationRequest, stop_token_ids: Collection[int]) -> list[int]:
        ids = torch.tensor([request.prompt], device=self._device)
        sampling = (
            {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
            if is_sampling.get()
            else {"do_sample": False}
        )
        generation_config = GenerationConfig(
            **sampling, max_new_tokens=request.max_new_tokens, eos_token_id=list(stop_token_ids), pad_token_id=0
        )
        # transformers cannot make a cache for BLT, whose config has no layer count.
        if self._model.config.model_type == "blt":
            generation_config.use_cache = False
        output = self._model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=generation_config)
        answer: list[int] = output[0, len(request.prompt) :].tolist()
        return answer

    def fixed_weights(self) -> AbstractContextManager[None]:
        return nullcontext()
