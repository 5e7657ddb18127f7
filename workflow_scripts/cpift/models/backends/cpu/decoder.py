"""The forward pass of Llama-style models on the CPU kernels, using the transformers model's parameters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cpift.models.backends.cpu.attention import AttentionConfig, LayerCache, RotaryAttention
from cpift.models.backends.cpu.linear import FusedLinear, build_fused_linear
from cpift.models.backends.cpu.norm import RMSNorm
from cpift.models.backends.packing import PackedTokens
from cpift.models.lora.layers import add_token_logits

_NO_WINDOW = 1 << 24


def _apply_rms_norm(norm: Any, x: Tensor) -> Tensor:
    normalized: Tensor = RMSNorm.apply(x, norm.weight, norm.variance_epsilon)
    return normalized


def _pad_token_count(tokens: PackedTokens) -> PackedTokens:
    """Append a dummy sequence that pads the token count to a multiple of 16, where oneDNN is up to 10% faster."""
    token_count, padding_indices = len(tokens.input_ids), np.arange(-len(tokens.input_ids) % 16)
    # The padding has position 0, because some rotary embeddings derive their frequencies from the largest position.
    zeros, span = np.zeros_like(padding_indices), np.array([(len(tokens.rows), 0, len(padding_indices), token_count)])
    dummy = PackedTokens(
        input_ids=zeros,
        positions=zeros,
        rows=token_count + padding_indices,
        spans=span,
        shared_prefix_indices=padding_indices[:0],
    )
    return PackedTokens(*(np.concatenate(parts) for parts in zip(tokens, dummy, strict=True)))


class _KernelLayer:
    """Runs one transformers decoder layer with the CPU kernels and fused projections."""

    def __init__(self, layer: Any) -> None:
        self._layer, attention, mlp = layer, layer.self_attn, layer.mlp
        config = attention.config
        # The sliding window is set per layer in Qwen and per model in Mistral. Llama ignores `config.sliding_window`.
        window = config.sliding_window if config.model_type == "mistral" else getattr(attention, "sliding_window", None)
        self.attention_config = AttentionConfig(
            config.num_key_value_heads, attention.num_key_value_groups, window or _NO_WINDOW, attention.scaling
        )
        self.head_dim: int = attention.head_dim
        self.projections = (
            build_fused_linear(attention.q_proj, attention.k_proj, attention.v_proj),
            build_fused_linear(attention.o_proj),
            build_fused_linear(mlp.gate_proj, mlp.up_proj),
            build_fused_linear(mlp.down_proj),
        )

    def __call__(
        self,
        x: Tensor,
        cos_sin: tuple[Tensor, Tensor],
        tokens: PackedTokens,
        cache: LayerCache | None,
        output_indices: Tensor | None,
    ) -> Tensor:
        layer = self._layer
        config = self.attention_config
        qkv_proj, o_proj, gate_up_proj, down_proj = self.projections
        states = qkv_proj(_apply_rms_norm(layer.input_layernorm, x)).view(len(x), -1, self.head_dim)
        if hasattr(layer.self_attn, "q_norm"):
            *parts, values = states.split([config.query_head_count, config.kv_head_count, config.kv_head_count], 1)
            norms = zip((layer.self_attn.q_norm, layer.self_attn.k_norm), parts, strict=True)
            parts = [_apply_rms_norm(norm, part.contiguous().flatten(0, 1)).view(part.shape) for norm, part in norms]
            states = torch.cat([*parts, values], 1)
        attended = RotaryAttention.apply(states, cos_sin, tokens, config, cache).flatten(1)
        if output_indices is not None:  # The last layer skips the tokens whose outputs are unused.
            x, attended = x.index_select(0, output_indices), attended.index_select(0, output_indices)
        x = x + o_proj(attended)
        gate, up = gate_up_proj(_apply_rms_norm(layer.post_attention_layernorm, x)).chunk(2, -1)
        return x + down_proj(torch.nn.functional.silu(gate) * up)


class KernelDecoder:
    """Runs the decoder of a transformers model with the CPU kernels.

    Construct it before loading the model's weights, because it moves the weights to uninitialized fused tensors.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._layers = [_KernelLayer(layer) for layer in model.model.layers]
        self._head = FusedLinear(model.lm_head)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return add_token_logits(self._model.lm_head, hidden, self._head(hidden))

    def __call__(self, tokens: PackedTokens, output_indices: Tensor, caches: Sequence[LayerCache] = ()) -> Tensor:
        """Run the decoder on `tokens`, and return the final hidden states at `output_indices`."""
        base_model, tokens = self._model.model, tokens if caches else _pad_token_count(tokens)
        x = self._embed_tokens(torch.from_numpy(tokens.input_ids))
        angles = base_model.rotary_emb(torch.empty(0), torch.from_numpy(tokens.positions)[None])
        # transformers repeats the cosines and sines for both halves of a head. The kernel takes only one half.
        cos_sin = tuple(values[0].chunk(2, -1)[0].contiguous() for values in angles)
        use_checkpointing = torch.is_grad_enabled() and base_model.layers[0].gradient_checkpointing
        for index, layer in enumerate(self._layers):
            arguments: Any = cos_sin, tokens, caches[index] if caches else None
            arguments += (output_indices if layer is self._layers[-1] else None,)
            x = checkpoint(layer, x, *arguments, use_reentrant=False) if use_checkpointing else layer(x, *arguments)
        return _apply_rms_norm(base_model.norm, x)

    def _embed_tokens(self, ids: Tensor) -> Tensor:
        embedding = self._model.model.embed_tokens
        is_trainable = torch.is_grad_enabled() and embedding.weight.requires_grad
        if not (is_trainable and embedding.weight is self._model.lm_head.weight):
            embedded: Tensor = embedding(ids)
            return embedded

        def accumulate_gradient(d_rows: Tensor) -> None:
            """Add `d_rows` to the tied weight's gradient in place, to avoid a second vocabulary-sized gradient."""
            unique_ids, inverse_indices = ids.unique(return_inverse=True)
            sums = torch.zeros(len(unique_ids), d_rows.shape[1]).index_add_(0, inverse_indices, d_rows.float())
            sums[unique_ids == (-1 if embedding.padding_idx is None else embedding.padding_idx)] = 0
            # If one backward pass covers several forward passes, this hook can run before the head's gradient exists.
            if embedding.weight.grad is None:
                embedding.weight.grad = torch.zeros_like(embedding.weight)
            embedding.weight.grad[unique_ids] += sums

        rows: Tensor = embedding.weight.detach()[ids].requires_grad_()
        rows.register_hook(accumulate_gradient)
        return rows

    def allocate_kv_cache(self, token_count: int) -> list[Tensor]:
        dtype = self._model.dtype
        return [
            torch.empty(token_count, 2 * layer.attention_config.kv_head_count, layer.head_dim, dtype=dtype)
            for layer in self._layers
        ]

    @contextmanager
    def use_prepacked_weights(self) -> Iterator[None]:
        """Use a second copy of the weights, in oneDNN's faster layout, within this context. Weights must not change."""
        projections = [self._head, *(projection for layer in self._layers for projection in layer.projections)]
        try:
            for projection in projections:
                projection.prepack_weights()
            yield
        finally:
            for projection in projections:
                projection.release_prepacked_weights()
