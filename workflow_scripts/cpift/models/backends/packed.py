"""The default GPU backend: runs transformers' code on examples packed into one sequence, without padding."""

import logging
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel

from cpift.data.dataset import Example, split_by_token_budget
from cpift.errors import UserError
from cpift.models.backends.base import GenerationRequest, LossOutput
from cpift.models.backends.bucketed_attention import BucketedAttention
from cpift.models.backends.compiling import compile_model
from cpift.models.backends.flash_decoding import FlashDecodeState, passes_decoding_check
from cpift.models.backends.generation import decode_in_batches
from cpift.models.backends.loss import TokenLoss
from cpift.models.backends.model_modes import build_router_loss_kwargs, generation_mode
from cpift.models.backends.packed_attention import AttentionContext, set_attention_implementation, use_attention_context
from cpift.models.backends.packing import ExamplePacker, PackedExamples, has_dropout
from cpift.models.backends.padded_decoding import PaddedDecodeState
from cpift.models.backends.rope import RopeRanges
from cpift.models.backends.varlen_attention import VarlenAttention
from cpift.models.meta_init import has_router_loss
from cpift.models.runtime import Runtime, copy_to_device
from cpift.resources import constants
from cpift.resources.memory import plan_inference
from cpift.resources.model_dimensions import ModelDimensions

log = logging.getLogger(__name__)

_CPU_CACHED_TOKENS = 1 << 15
_TOLERANCE = 0.1  # of a compiled model's loss per token, relative to the mean loss


def supports_packing(model: PreTrainedModel) -> bool:
    """Return False for the architectures whose incompatibility with packing the self-check would not detect.

    Chunked attention counts its chunks from the start of the packed sequence. For Mllama and ModernBERT, `get_decoder`
    returns the whole model or its head, so the decoder cannot run alone.
    """
    decoder = model.get_decoder()
    is_separable = decoder is not model and decoder is not model.get_output_embeddings()
    # Dory copies the KV cache's layers for each recurrence, which works only with transformers' cache classes.
    has_plain_cache = not hasattr(model.config, "recurrent_kv_cache_mode")
    return (
        is_separable and has_plain_cache and not getattr(model.config.get_text_config(), "attention_chunk_size", None)
    )


class PackedBackend:
    name = "packed"

    def __init__(self, model: PreTrainedModel, dimensions: ModelDimensions, runtime: Runtime) -> None:
        self._model, self._dimensions, self._runtime = model, dimensions, runtime
        self._pack, self._loss = ExamplePacker(model, runtime.device), TokenLoss(model)
        self.use_flash = False
        self._has_static_rope = not RopeRanges(model).depends_on_length
        self._compilation: Literal["off", "requested", "done"] = "off"

    def request_compilation(self) -> None:
        """Have the next training pass compile the model, unless dropout would prevent comparing it with eager mode."""
        if self._compilation == "off" and not has_dropout(self._model):
            self._compilation = "requested"

    def split_microbatches(self, examples: Sequence[Example], token_budget: int) -> list[list[Example]]:
        return split_by_token_budget(examples, token_budget, padded=False)

    def compute_losses(self, examples: Sequence[Example]) -> LossOutput:
        packed, device = self._pack(examples), self._runtime.device
        flash = VarlenAttention(packed.packing, device) if self.use_flash else None
        context = AttentionContext(
            int(packed.packing.tokens.positions.max()) + 1, flash, partial(BucketedAttention, packed.packing, device)
        )
        if self._compilation == "requested" and torch.is_grad_enabled():
            return self._compile_and_compute_losses(packed, context)
        return self._compute_packed_losses(packed, context)

    def _compile_and_compute_losses(self, packed: PackedExamples, context: AttentionContext) -> LossOutput:
        """Compile on a real batch, whose sizes the compiler tunes its kernels for, and compare with eager mode."""
        log.info("compiling the model")
        with torch.no_grad():
            expected = self._compute_packed_losses(packed, context).losses
        compile_model(self._model, context.used_only_flash)
        self._loss.enable_compilation()
        self._compilation = "done"
        output = self._compute_packed_losses(packed, context)
        if (output.losses - expected).abs().mean() > _TOLERANCE * expected.mean().clamp(min=1):
            raise UserError("the compiled model's losses differ from eager mode's. Set `gpu_kernels: false`.")
        return output

    def _compute_packed_losses(self, packed: PackedExamples, context: AttentionContext) -> LossOutput:
        packing, prediction_indices, targets = packed
        ids = copy_to_device(packing.tokens.input_ids, self._runtime.device)
        positions = copy_to_device(packing.tokens.positions, self._runtime.device)
        decoder_output = self._run_decoder(ids, positions, context)
        hidden = decoder_output.last_hidden_state.index_select(1, prediction_indices)
        losses, argmax_ids = self._loss.compute_from_hidden(
            hidden, lambda chunk: self._run_head(decoder_output, chunk).logits, targets
        )
        if not has_router_loss(self._model):
            return LossOutput(losses, argmax_ids, hidden.new_zeros(()))
        kwargs = build_router_loss_kwargs(ids[None, :1])
        return LossOutput(losses, argmax_ids, self._run_head(decoder_output, hidden[:, :1], **kwargs).loss)

    def _run_decoder(self, ids: Tensor, positions: Tensor, context: AttentionContext) -> Any:
        set_attention_implementation(self._model, packed=True)
        # Without a mask, transformers would search `position_ids` for example boundaries, which synchronizes the GPU.
        kwargs = {"position_ids": positions[None], "attention_mask": torch.ones_like(ids[None], dtype=torch.bool)}
        with use_attention_context(context):
            return self._model.get_decoder()(input_ids=ids[None], **kwargs, use_cache=False)

    def _compute_logits(
        self, ids: Tensor, positions: Tensor, context: AttentionContext, indices: Tensor | slice
    ) -> Tensor:
        decoder_output = self._run_decoder(ids, positions, context)
        logits: Tensor = self._run_head(decoder_output, decoder_output.last_hidden_state[:, indices]).logits[0]
        return logits

    def _run_head(self, decoder_output: Any, hidden: Tensor, **kwargs: Any) -> Any:
        """Run the model with `hidden` substituted for its decoder's output, so that logit scaling and capping apply."""
        replacement = copy(decoder_output)
        replacement.last_hidden_state = hidden
        decoder = self._model.get_decoder()
        decoder.forward = lambda *_, **__: replacement
        try:
            return self._model(inputs_embeds=hidden, use_cache=False, **kwargs)
        finally:
            del decoder.forward

    def generate(self, requests: Sequence[GenerationRequest], stop_token_ids: Collection[int]) -> list[list[int]]:
        runtime, element_bytes = self._runtime, self._runtime.dtype.itemsize
        max_length = max((len(prompt) + max_new_tokens for prompt, max_new_tokens in requests), default=1)
        usable_bytes = (
            runtime.usable_gpu_bytes or self._dimensions.parameter_count * element_bytes + constants.CPU_WORKING_BYTES
        )
        plan = plan_inference(
            self._dimensions, element_bytes, max_length, len(requests), usable_bytes, runtime.oom_count
        )
        cache_tokens = plan.kv_cache_tokens if runtime.on_gpu else min(plan.kv_cache_tokens, _CPU_CACHED_TOKENS)
        # If RoPE frequencies depend on the sequence length, a prompt cannot be prefilled in chunks.
        prefill_tokens = plan.microbatch_tokens if self._has_static_rope else cache_tokens
        with generation_mode(self._model):
            if self._supports_flash_decoding:
                # A CUDA graph needs static shapes, which `_can_compile_fullgraph` declares, and no CPU offloading.
                use_graphs = self._model._can_compile_fullgraph and not plan.offloaded_layer_count
                create_state = self._bind_flash_decode_state(prefill_tokens, use_graphs)
                return decode_in_batches(requests, stop_token_ids, cache_tokens, create_state, padded=False)
            set_attention_implementation(self._model, packed=False)
            create_padded_state = partial(
                PaddedDecodeState, self._model, token_budget=prefill_tokens, device=runtime.device
            )
            return decode_in_batches(requests, stop_token_ids, cache_tokens, create_padded_state)

    def _bind_flash_decode_state(self, token_budget: int, use_graphs: bool) -> partial[FlashDecodeState]:
        return partial(FlashDecodeState, self._compute_logits, self._runtime.device, token_budget, use_graphs)

    @cached_property
    def _supports_flash_decoding(self) -> bool:
        if not (self.use_flash and self._has_static_rope):
            return False
        return passes_decoding_check(self._bind_flash_decode_state(1, False), self._dimensions.vocab_size)

    def fixed_weights(self) -> AbstractContextManager[None]:
        return nullcontext()
