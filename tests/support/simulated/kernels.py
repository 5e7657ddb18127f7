"""Reference implementations of the kernels that only CUDA has."""

from contextlib import contextmanager
from itertools import pairwise

import torch

_SDPA = torch.nn.functional.scaled_dot_product_attention


def _iter_attention_weights(query, key, value, query_bounds, key_bounds, scale, window, key_counts=None):
    """Yield each example's query and key slices, its fp32 states with heads first, and its attention weights."""
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert query_bounds[-1] == len(query)
    assert key_bounds[-1] == len(key) or key_counts is not None
    key_counts = key_bounds.diff() if key_counts is None else key_counts
    assert (key_counts <= key_bounds.diff()).all()
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    left, right = (size if size >= 0 else torch.inf for size in window)
    for query_slice, start, count in zip(pairwise(query_bounds.tolist()), key_bounds[:-1], key_counts, strict=True):
        query_slice, key_slice = slice(*query_slice), slice(start, start + count)
        q, k, v = (states.float().transpose(0, 1) for states in (query[query_slice], key[key_slice], value[key_slice]))
        keys = torch.arange(k.shape[1])
        distances = keys[len(keys) - q.shape[1] :, None] - keys  # flash attention lines up the last query and key
        hidden = (distances < -right) | (distances > left)
        yield query_slice, key_slice, q, k, v, (q @ k.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)


def varlen_attention(
    *, query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale=None, window_size, seqused_k=None, **_
):
    assert max_q >= cu_seq_q.diff().max()
    assert max_k >= (cu_seq_k.diff() if seqused_k is None else seqused_k).max()
    scale, output = scale or query.shape[-1] ** -0.5, torch.empty_like(query)
    for query_slice, _, _, _, v, weights in _iter_attention_weights(
        query, key, value, cu_seq_q, cu_seq_k, scale, window_size, seqused_k
    ):
        output[query_slice] = (weights @ v).transpose(0, 1)
    return output, torch.zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)


def varlen_attention_backward(*, grad_out, query, key, value, cu_seq_q, cu_seq_k, scale=None, window_size, **_):
    scale, gradients = scale or query.shape[-1] ** -0.5, [torch.empty_like(t) for t in (query, key, value)]
    for query_slice, key_slice, q, k, v, weights in _iter_attention_weights(
        query, key, value, cu_seq_q, cu_seq_k, scale, window_size
    ):
        d_output = grad_out[query_slice].float().transpose(0, 1)
        d_weights = d_output @ v.mT
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) * scale
        parts = (query_slice, d_scores @ k), (key_slice, d_scores.mT @ q), (key_slice, weights.mT @ d_output)
        for gradient, (rows, values) in zip(gradients, parts, strict=True):
            gradient[rows] = values.unflatten(0, (gradient.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(gradients)


def count_integers(*, self, **bins):
    return torch.histc(self.float(), **bins).to(self.dtype)


BY_NAME = {
    "torch_attn::_varlen_attn": varlen_attention,
    "torch_attn::_varlen_attn_backward": varlen_attention_backward,
    "aten::histc": count_integers,
}


@contextmanager
def flash_on_cpu():
    """Register the flash kernels for CPU tensors, which the compiler can trace."""

    def bind(operator):
        names = [argument.name for argument in operator._schema.arguments]
        return lambda *args, **kwargs: BY_NAME[operator.name()](**dict(zip(names, args, strict=False)), **kwargs)

    with torch.library._scoped_library("torch_attn", "IMPL") as library:
        for operator in (torch.ops.torch_attn._varlen_attn, torch.ops.torch_attn._varlen_attn_backward):
            library.impl(operator.default, bind(operator.default), "CPU")
        yield


def fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """Run SDPA with the CPU flash kernel. On an unknown device it would materialize all scores, unlike on a GPU."""
    if query.is_cpu or dropout_p or query.shape[-1] != value.shape[-1]:
        return _SDPA(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    dtype = torch.get_autocast_dtype(query.device.type) if torch.is_autocast_enabled(query.device.type) else None
    *states, mask = (t.to(dtype) if dtype and t is not None else t for t in (query, key, value, attn_mask))
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(*states, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
