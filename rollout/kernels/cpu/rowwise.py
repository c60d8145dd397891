"""Operations on one token at a time. torch's own round differently as the batch changes."""

from typing import Any

import numpy as np
from numba import prange
from numpy import ndarray

from rollout.kernels.cpu.jit import helper, kernel
from rollout.kernels.cpu.vector import (
    LANES,
    exp,
    fma,
    load_up_to,
    narrowed,
    per_cache_line,
    prefetch,
    splat,
    store_up_to,
    total,
)
from rollout.protocol.constants import PAGE_SIZE


@helper
def _normalise(row: ndarray, weight: ndarray, eps: float, out: ndarray) -> None:
    squares = splat(0.0)
    for offset in range(0, len(row), LANES):
        values = load_up_to(row, offset, 0.0)
        squares = fma(values, values, squares)
    scale = np.float32(1 / np.sqrt(total(squares) / len(row) + eps))
    for index in range(len(row)):
        out[index] = row[index] * scale * weight[index]


@helper
def _add_norm_token(token: int, x: ndarray, residual: ndarray, norm: Any, out: ndarray) -> None:
    own, added = residual[token], x[token]
    for index in range(len(own)):
        own[index] += added[index]
    _normalise(own, norm[0], norm[1], out[token])


@kernel
def add_norm(x: ndarray, residual: ndarray, weight: ndarray, eps: float, out: ndarray) -> None:
    for token in prange(len(x)):
        _add_norm_token(np.int64(token), x, residual, (weight, eps), out)


@helper
def _rotate(head: ndarray, weight: ndarray, eps: float, angles: ndarray, out: ndarray) -> None:
    if len(weight):
        _normalise(head, weight, eps, head)
    half = len(head) // 2
    low, high, cos, sin = head[:half], head[half:], angles[:half], angles[half:]
    out_low, out_high = out[:half], out[half:]
    for index in range(half):
        first, second = low[index], high[index]  # `out` may be `head`
        out_low[index] = first * cos[index] - second * sin[index]
        out_high[index] = second * cos[index] + first * sin[index]


@helper
def _rotate_and_cache_token(token: int, position: int, kv_index: int, args: Any) -> None:
    qkv, angles, query_norm, key_norm, eps, keys, values, queries = args
    heads, kv_heads, head_size = queries.shape[1], keys.shape[1], keys.shape[2]
    page, slot = divmod(kv_index, PAGE_SIZE)
    # A key is spread over all of its page, which is seldom in any cache.
    page_size = kv_heads * head_size * PAGE_SIZE
    for offset in range(page * page_size, (page + 1) * page_size, per_cache_line(keys)):
        prefetch(keys, offset)
    turn = angles[position]
    for head in range(heads):
        _rotate(qkv[token, head], query_norm, eps, turn, queries[token, head])
    for head in range(kv_heads):
        key, value = qkv[token, heads + head], qkv[token, heads + kv_heads + head]
        _rotate(key, key_norm, eps, turn, key)
        for feature in range(head_size):
            keys[page, head, feature, slot] = narrowed(keys, key[feature])
        for feature in range(head_size):
            values[page, head, slot, feature] = narrowed(values, value[feature])


@kernel
def rotate_and_cache(
    qkv: ndarray,
    angles: ndarray,
    query_norm: ndarray,  # empty if there is none
    key_norm: ndarray,
    eps: float,
    positions: ndarray,
    kv_indices: ndarray,
    keys: ndarray,
    values: ndarray,
    queries: ndarray,
) -> None:
    for token in prange(len(qkv)):
        args = (qkv, angles, query_norm, key_norm, eps, keys, values, queries)
        _rotate_and_cache_token(np.int64(token), positions[token], kv_indices[token], args)


@helper
def _gate(token: int, gate_up: ndarray, results: ndarray) -> None:
    out = results[token]
    gates, ups = gate_up[token, : len(out)], gate_up[token, len(out) :]
    for offset in range(0, len(out), LANES):
        gate, up = load_up_to(gates, offset, 0.0), load_up_to(ups, offset, 0.0)
        store_up_to(out, offset, gate / (splat(1.0) + exp(splat(0.0) - gate)) * up)


@kernel
def gated_silu(gate_up: ndarray, out: ndarray) -> None:
    for token in prange(len(out)):
        _gate(np.int64(token), gate_up, out)
