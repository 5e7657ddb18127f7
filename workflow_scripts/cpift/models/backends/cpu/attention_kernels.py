"""Causal attention kernels for variable-length sequences without padding, used in training and generation.

`queries` is [new tokens, heads, head_dim], with the query heads first. `key_values` is [rows, heads, head_dim], and
ends with the key heads followed by the value heads. `rows` and `spans` are the fields of `PackedTokens`. `head_config`
is (KV head count, query heads per KV head, sliding window size).

The unit of parallel work is one sequence and one KV head. Its queries are processed in blocks of `LANE_COUNT`, one per
SIMD lane. Scores are stored as [key, query], so that the softmax needs no reduction across lanes.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from cpift.models.backends.cpu.launch import parallel_kernel
from cpift.models.backends.cpu.simd import (
    LANE_COUNT,
    NEAR_MIN_FLOAT,
    Vector,
    broadcast,
    exp,
    inline_jit,
    load_broadcast,
    load_vector,
    reduce_max,
    reduce_sum,
    select_if_less,
    store_vector,
)

_TILE_ROWS = 8
_jit = njit(error_model="numpy")


@_jit
def _matmul_tile(out: Any, a: Any, b: Any, rows: range, depth: range, accumulate: bool) -> None:
    """Compute `out[rows] = a[rows, depth] @ b[depth]`, or add that product to `out[rows]` if `accumulate` is true.

    Eight rows are computed together to hide the latency of multiply-adds, so up to seven rows past `rows` are also
    written.
    """
    for r in range(rows.start, rows.stop, _TILE_ROWS):
        for offset in range(0, out.shape[1], LANE_COUNT):
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = broadcast(0)
            for k in depth:
                v = load_vector(b, (k, offset))
                s0, s1 = s0 + load_broadcast(a, (r, k)) * v, s1 + load_broadcast(a, (r + 1, k)) * v
                s2, s3 = s2 + load_broadcast(a, (r + 2, k)) * v, s3 + load_broadcast(a, (r + 3, k)) * v
                s4, s5 = s4 + load_broadcast(a, (r + 4, k)) * v, s5 + load_broadcast(a, (r + 5, k)) * v
                s6, s7 = s6 + load_broadcast(a, (r + 6, k)) * v, s7 + load_broadcast(a, (r + 7, k)) * v
            for i, values in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
                store_vector(out, (r + i, offset), values + load_vector(out, (r + i, offset)) if accumulate else values)


@inline_jit
def _allocate_aligned(row_count: int, column_count: int) -> Any:
    """Allocate an uninitialized fp32 matrix aligned to a 64-byte cache line, which numba does not guarantee."""
    buffer = np.empty(row_count * column_count + 16, np.float32)
    alignment_offset = np.int64(-np.int64(buffer.ctypes.data) % 64) // 4
    return buffer[alignment_offset : alignment_offset + row_count * column_count].reshape(row_count, column_count)


@_jit
def _gather_head(key_values: Any, rows: Any, head: int) -> Any:
    """Copy `key_values[rows, head]` to a contiguous fp32 matrix, followed by `_TILE_ROWS` rows of zeros."""
    values = _allocate_aligned(len(rows) + _TILE_ROWS, key_values.shape[2])
    values[len(rows) :] = 0
    for position, row in enumerate(rows):
        for offset in range(0, key_values.shape[2], LANE_COUNT):
            store_vector(values, (position, offset), load_vector(key_values, (row, head, offset)))
    return values


@_jit
def _load_query_block(source: Any, query_indices: Any, count: int, factor: float, block: Any, transposed: Any) -> None:
    """Copy `count` (token, head) vectors of `source`, scaled by `factor`, to `block` and to its transpose."""
    for lane in range(LANE_COUNT):
        for offset in range(0, source.shape[2], LANE_COUNT):
            values = (
                load_vector(source, (query_indices[lane, 0], query_indices[lane, 1], offset)) * factor
                if lane < count
                else broadcast(0)
            )
            store_vector(block, (lane, offset), values)
    for column in range(source.shape[2]):
        for lane in range(count):
            transposed[column, lane] = block[lane, column]


@_jit
def _store_query_block(target: Any, query_indices: Any, count: int, factor: float, block: Any) -> None:
    """Write the first `count` rows of `block`, scaled by `factor`, to their (token, head) indices in `target`."""
    for lane in range(count):
        for offset in range(0, target.shape[2], LANE_COUNT):
            store_vector(
                target,
                (query_indices[lane, 0], query_indices[lane, 1], offset),
                load_vector(block, (lane, offset)) * factor,
            )


@_jit
def _index_query_block(
    span: Any, head: int, group_size: int, first: int, window: int, query_indices: Any, positions: Any
) -> Any:
    """Fill `query_indices` with the (token, head) and `positions` with the position of each query in a block.

    The block starts at query number `first`. Return its query count, and the range of keys visible to any of its
    queries.
    """
    _, prefix_length, length, token = span
    count = min(LANE_COUNT, (length - prefix_length) * group_size - first)
    for lane in range(LANE_COUNT):
        token_offset, head_in_group = divmod(first + min(lane, count - 1), group_size)
        query_indices[lane, 0] = token + token_offset
        query_indices[lane, 1] = head * group_size + head_in_group
        positions[lane] = prefix_length + token_offset
    return count, range(max(0, int(positions[0]) - window + 1), int(positions[-1]) + 1)


@_jit
def _softmax_columns(scores: Any, visible_keys: range, positions: Any, window: int) -> None:
    """Apply the causal and sliding-window masks to `scores` [key, query], then a softmax over keys, in place."""
    last_visible = load_vector(positions, (0,))
    first_visible, max_scores, sums = last_visible - (window - 1), broadcast(NEAR_MIN_FLOAT), broadcast(0)
    for key in visible_keys:
        score = select_if_less(
            last_visible,
            key,
            NEAR_MIN_FLOAT,
            select_if_less(key, first_visible, NEAR_MIN_FLOAT, load_vector(scores, (key, 0))),
        )
        store_vector(scores, (key, 0), score)
        max_scores = select_if_less(max_scores, score, score, max_scores)
    for key in visible_keys:
        weight = exp(load_vector(scores, (key, 0)) - max_scores)
        store_vector(scores, (key, 0), weight)
        sums = sums + weight
    inverse_sum: Vector = 1 / sums
    for key in visible_keys:
        store_vector(scores, (key, 0), load_vector(scores, (key, 0)) * inverse_sum)
    scores[visible_keys.stop : visible_keys.stop + _TILE_ROWS] = 0


@_jit
def _attend_kv_head(
    queries: Any, key_values: Any, rows: Any, span: Any, head: int, head_config: Any, scale: float, out: Any
) -> None:
    """Compute attention for the sequence in `span` and the query heads that share the KV head `head`."""
    kv_head_count, group_size, window = head_config
    head_dim = queries.shape[2]
    sequence_rows = rows[span[0] : span[0] + span[2]]
    keys = _gather_head(key_values, sequence_rows, key_values.shape[1] - 2 * kv_head_count + head)
    values = _gather_head(key_values, sequence_rows, key_values.shape[1] - kv_head_count + head)
    query_indices, positions = np.empty((LANE_COUNT, 2), np.int64), np.empty(LANE_COUNT, np.float32)
    block = _allocate_aligned(LANE_COUNT, head_dim)
    transposed = _allocate_aligned(head_dim, LANE_COUNT)
    weights = _allocate_aligned(len(keys), LANE_COUNT)
    transposed[:] = 0
    for first in range(0, (span[2] - span[1]) * group_size, LANE_COUNT):
        count, visible_keys = _index_query_block(span, head, group_size, first, window, query_indices, positions)
        _load_query_block(queries, query_indices, count, scale, block, transposed)
        _matmul_tile(weights, keys, transposed, visible_keys, range(head_dim), False)
        _softmax_columns(weights, visible_keys, positions, window)
        _matmul_tile(block, weights.T, values, range(count), visible_keys, False)
        _store_query_block(out, query_indices, count, 1.0, block)


@_jit
def _attend_kv_head_backward(
    states: Any, rows: Any, span: Any, head: int, head_config: Any, scale: float, d_out: Any, d_states: Any
) -> None:
    """Write the query, key and value gradients of one sequence and one KV head to `d_states`."""
    kv_head_count, group_size, window = head_config
    head_dim = states.shape[2]
    start, prefix_length, length, token = span
    key_head, value_head = kv_head_count * group_size + head, kv_head_count * (group_size + 1) + head
    keys = _gather_head(states, rows[start:][:length], key_head)
    values = _gather_head(states, rows[start:][:length], value_head)
    query_indices, positions = np.empty((LANE_COUNT, 2), np.int64), np.empty(LANE_COUNT, np.float32)
    q = _allocate_aligned(LANE_COUNT, head_dim)
    d_outputs = _allocate_aligned(LANE_COUNT, head_dim)
    transposed = _allocate_aligned(head_dim, LANE_COUNT)
    weights, d_scores = _allocate_aligned(len(keys), LANE_COUNT), _allocate_aligned(len(keys), LANE_COUNT)
    d_keys, d_values = _allocate_aligned(len(keys), head_dim), _allocate_aligned(len(keys), head_dim)
    d_keys[:] = d_values[:] = transposed[:] = 0
    for first in range(0, (length - prefix_length) * group_size, LANE_COUNT):
        count, visible_keys = _index_query_block(span, head, group_size, first, window, query_indices, positions)
        _load_query_block(states, query_indices, count, scale, q, transposed)
        _matmul_tile(weights, keys, transposed, visible_keys, range(head_dim), False)
        _softmax_columns(weights, visible_keys, positions, window)
        _load_query_block(d_out, query_indices, count, 1.0, d_outputs, transposed)
        _matmul_tile(d_scores, values, transposed, visible_keys, range(head_dim), False)
        mean_d_score = broadcast(0)
        for key in visible_keys:
            mean_d_score = mean_d_score + load_vector(weights, (key, 0)) * load_vector(d_scores, (key, 0))
        for key in visible_keys:
            store_vector(
                d_scores, (key, 0), load_vector(weights, (key, 0)) * (load_vector(d_scores, (key, 0)) - mean_d_score)
            )
        d_scores[visible_keys.stop : visible_keys.stop + _TILE_ROWS] = 0
        _matmul_tile(d_values, weights, d_outputs, visible_keys, range(count), True)
        _matmul_tile(d_keys, d_scores, q, visible_keys, range(count), True)
        _matmul_tile(q, d_scores.T, keys, range(count), visible_keys, False)
        _store_query_block(d_states, query_indices, count, scale, q)
    for position in range(length):
        row = token + position - prefix_length if position >= prefix_length else len(states) + start - token + position
        for offset in range(0, head_dim, LANE_COUNT):
            store_vector(d_states, (row, key_head, offset), load_vector(d_keys, (position, offset)))
            store_vector(d_states, (row, value_head, offset), load_vector(d_values, (position, offset)))


@inline_jit
def _get_four_rows(rows: Any, first: int) -> tuple[int, int, int, int]:
    """Return `rows[first : first + 4]`, repeating the last entry of `rows` for indices past the end."""
    last = len(rows) - 1
    return rows[first], rows[min(first + 1, last)], rows[min(first + 2, last)], rows[min(first + 3, last)]


@inline_jit
def _softmax_row(scores: Any, row: int, count: int) -> None:
    """Apply a softmax to `scores[row, :count]` in place, and zero the padding in the last vector."""
    scores[row, count:] = NEAR_MIN_FLOAT
    max_scores, sums = broadcast(NEAR_MIN_FLOAT), broadcast(0)
    for offset in range(0, count, LANE_COUNT):
        max_scores = select_if_less(
            max_scores, load_vector(scores, (row, offset)), load_vector(scores, (row, offset)), max_scores
        )
    max_score = reduce_max(max_scores)
    for offset in range(0, count, LANE_COUNT):
        weight = exp(load_vector(scores, (row, offset)) - max_score)
        store_vector(scores, (row, offset), weight)
        sums = sums + weight
    inverse_sum = 1 / reduce_sum(sums)
    for offset in range(0, count, LANE_COUNT):
        store_vector(scores, (row, offset), load_vector(scores, (row, offset)) * inverse_sum)


@_jit
def _attend_single_token(query: Any, key_values: Any, rows: Any, kv_head_count: int, scale: float, out: Any) -> None:
    """Compute attention for one token's `query` over the `rows` of `key_values`.

    One token has too few queries to fill a vector, so this vectorizes over `head_dim` and reads four keys or values at
    a time without copying them.
    """
    heads, head_dim = out.shape
    group_size = len(out) // kv_head_count
    first_key_head = key_values.shape[1] - 2 * kv_head_count
    q = _allocate_aligned(heads, head_dim)
    sums = _allocate_aligned(heads, head_dim)
    weights = _allocate_aligned(heads, -(-len(rows) // LANE_COUNT) * LANE_COUNT)
    for head in range(heads):
        for offset in range(0, head_dim, LANE_COUNT):
            store_vector(q, (head, offset), load_vector(query, (head, offset)) * scale)
    for key in range(0, len(rows), 4):
        a, b, c, d = _get_four_rows(rows, key)
        for kv_head in range(kv_head_count):
            k = first_key_head + kv_head
            for head in range(kv_head * group_size, (kv_head + 1) * group_size):
                s0 = s1 = s2 = s3 = broadcast(0)
                for offset in range(0, key_values.shape[2], LANE_COUNT):
                    v = load_vector(q, (head, offset))
                    s0 = s0 + v * load_vector(key_values, (a, k, offset))
                    s1 = s1 + v * load_vector(key_values, (b, k, offset))
                    s2 = s2 + v * load_vector(key_values, (c, k, offset))
                    s3 = s3 + v * load_vector(key_values, (d, k, offset))
                weights[head, key], weights[head, key + 1] = reduce_sum(s0), reduce_sum(s1)
                weights[head, key + 2], weights[head, key + 3] = reduce_sum(s2), reduce_sum(s3)
    for head in range(heads):
        _softmax_row(weights, head, len(rows))
    sums[:] = 0
    for key in range(0, len(rows), 4):
        a, b, c, d = _get_four_rows(rows, key)
        for kv_head in range(kv_head_count):
            k = first_key_head + kv_head_count + kv_head
            for head in range(kv_head * group_size, (kv_head + 1) * group_size):
                w0, w1 = load_broadcast(weights, (head, key)), load_broadcast(weights, (head, key + 1))
                w2, w3 = load_broadcast(weights, (head, key + 2)), load_broadcast(weights, (head, key + 3))
                for offset in range(0, key_values.shape[2], LANE_COUNT):
                    v = (
                        load_vector(sums, (head, offset))
                        + w0 * load_vector(key_values, (a, k, offset))
                        + w1 * load_vector(key_values, (b, k, offset))
                    )
                    store_vector(
                        sums,
                        (head, offset),
                        v + w2 * load_vector(key_values, (c, k, offset)) + w3 * load_vector(key_values, (d, k, offset)),
                    )
    for head in range(heads):
        for offset in range(0, head_dim, LANE_COUNT):
            store_vector(out, (head, offset), load_vector(sums, (head, offset)))


@parallel_kernel
def attention_decode(
    queries: Any, key_values: Any, rows: Any, spans: Any, head_config: Any, scale: float, thread_count: int, out: Any
) -> None:
    """Compute the same result as `attention_forward`, for batches in which each sequence has one new token."""
    for thread in prange(thread_count):
        for example in range(np.int64(thread), len(spans), thread_count):
            start, _, length, token = spans[example]
            visible_keys = rows[start + max(0, length - head_config[2]) : start + length]
            _attend_single_token(queries[token], key_values, visible_keys, head_config[0], scale, out[token])


@parallel_kernel
def attention_forward(
    queries: Any, key_values: Any, rows: Any, spans: Any, head_config: Any, scale: float, thread_count: int, out: Any
) -> None:
    """Write the causal attention output for `queries` to `out`."""
    for thread in prange(thread_count):
        for work_index in range(np.int64(thread), len(spans) * head_config[0], thread_count):
            _attend_kv_head(
                queries,
                key_values,
                rows,
                spans[work_index // head_config[0]],
                work_index % head_config[0],
                head_config,
                scale,
                out,
            )


@parallel_kernel
def attention_backward(
    states: Any, rows: Any, spans: Any, head_config: Any, scale: float, thread_count: int, d_out: Any, d_states: Any
) -> None:
    """Write the gradient of `states`, which holds the queries, keys and values, to `d_states`.

    To avoid a data race on prefix tokens that several sequences share, `d_states` has an extra row for each entry of
    `PackedTokens.shared_prefix_indices`. The caller must add those rows to the rows of the shared tokens.
    """
    for thread in prange(thread_count):
        for work_index in range(np.int64(thread), len(spans) * head_config[0], thread_count):
            _attend_kv_head_backward(
                states,
                rows,
                spans[work_index // head_config[0]],
                work_index % head_config[0],
                head_config,
                scale,
                d_out,
                d_states,
            )


@parallel_kernel
def apply_rotary_embedding(source: Any, cosines: Any, sines: Any, rotated_head_count: int, target: Any) -> None:
    """Copy `source` [tokens, heads, 2, head_dim / 2] to `target`, rotating the first `rotated_head_count` heads."""
    for token in prange(len(target)):
        for head in range(source.shape[1]):
            for offset in range(0, source.shape[3], LANE_COUNT):
                a, b = load_vector(source, (token, head, 0, offset)), load_vector(source, (token, head, 1, offset))
                if head < rotated_head_count:
                    cosine, sine = load_vector(cosines, (token, offset)), load_vector(sines, (token, offset))
                    a, b = a * cosine - b * sine, b * cosine + a * sine
                store_vector(target, (token, head, 0, offset), a)
                store_vector(target, (token, head, 1, offset), b)
