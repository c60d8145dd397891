"""Operations on one token at a time. torch's own round differently as the batch changes."""

from typing import Any

import numpy as np
from numba import prange
from numpy import ndarray

from rollout.kernels.cpu.jit import helper, inlined, kernel
from rollout.kernels.cpu.vector import (
    LANES,
    Vector,
    exp,
    fma,
    if_less,
    load_up_to,
    per_cache_line,
    per_element,
    prefetch,
    splat,
    store_number,
    store_up_to,
    total,
)
from rollout.protocol.constants import PAGE_SIZE

ACTIVATIONS = ("silu", "gelu", "sigmoid", "clamped")
_SILU, _GELU, _SIGMOID, _CLAMPED = range(4)
SILU_ARGUMENT = (_SILU, 0.0, 0.0)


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
def _rotate(head: ndarray, weight: ndarray, eps: float, cos_sin: ndarray, out: ndarray) -> None:
    if len(weight):
        _normalise(head, weight, eps, head)
    half = len(cos_sin) // 2
    low, high, cos, sin = head[:half], head[half:], cos_sin[:half], cos_sin[half:]
    out_low, out_high = out[:half], out[half:]
    for index in range(half):
        first, second = low[index], high[index]  # `out` may be `head`
        out_low[index] = first * cos[index] - second * sin[index]
        out_high[index] = second * cos[index] + first * sin[index]
    for index in range(2 * half, len(head)):
        out[index] = head[index]


@helper
def _rotate_and_cache_token(token: int, position: int, kv_indices: ndarray, args: Any) -> None:
    qkv, rope_table, query_norm, key_norm, eps, keys, values, queries = args
    heads, kv_heads, head_size = queries.shape[1], keys.shape[1], queries.shape[2]
    page, slot = divmod(kv_indices[token], PAGE_SIZE)
    key_size, value_size = keys.shape[2] * PAGE_SIZE, values.shape[2] * values.shape[3]
    # A key is spread over all of its page, which is in no cache unless the last token wrote there.
    if token == 0 or kv_indices[token - 1] // PAGE_SIZE != page:
        for line in range(0, kv_heads * key_size, per_cache_line(keys)):
            prefetch(keys, page * kv_heads * key_size + line)
    cos_sin = rope_table[position]
    for head in range(heads):
        _rotate(qkv[token, head], query_norm, eps, cos_sin, queries[token, head])
    for head in range(kv_heads):
        key, value = qkv[token, heads + head], qkv[token, heads + kv_heads + head]
        _rotate(key, key_norm, eps, cos_sin, key)
        place, count = (page * kv_heads + head) * key_size + slot, per_element(keys)
        for element in range(head_size // count):
            for half in range(count):
                store_number(keys, place + element * PAGE_SIZE, half, key[element * count + half])
        place = (page * kv_heads + head) * value_size + slot // count * values.shape[3]
        for feature in range(head_size):
            store_number(values, place + feature, slot % count, value[feature])


@kernel
def rotate_and_cache(
    qkv: ndarray,
    rope_table: ndarray,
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
        args = (qkv, rope_table, query_norm, key_norm, eps, keys, values, queries)
        _rotate_and_cache_token(np.int64(token), positions[token], kv_indices, args)


@inlined
def over_one_plus_exp_minus(top: Vector, x: Vector) -> Vector:
    """`top` times the sigmoid of `x`."""
    return top / (splat(1.0) + exp(splat(0.0) - x))


@inlined
def _activated(gate: Vector, up: Vector, activation: Any) -> Vector:
    kind, alpha, limit = activation
    if kind == _SILU:
        return over_one_plus_exp_minus(gate, gate) * up
    if kind == _SIGMOID:
        return over_one_plus_exp_minus(up, gate)
    if kind == _GELU:  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        inner = gate * fma(gate * gate, splat(0.044715), splat(1.0)) * splat(1.5957691216057308)
        return over_one_plus_exp_minus(gate, inner) * up
    high, low = splat(limit), splat(-limit)
    gate = if_less(high, gate, high, gate)
    up = if_less(up, low, low, if_less(high, up, high, up))
    return over_one_plus_exp_minus(gate, gate * splat(alpha)) * (up + splat(1.0))


@helper
def _gate(token: int, gate_up: ndarray, activation: Any, results: ndarray) -> None:
    out = results[token]
    gates, ups = gate_up[token, : len(out)], gate_up[token, len(out) :]
    for offset in range(0, len(out), LANES):
        gate, up = load_up_to(gates, offset, 0.0), load_up_to(ups, offset, 0.0)
        store_up_to(out, offset, _activated(gate, up, activation))


@kernel
def activate(gate_up: ndarray, activation: Any, out: ndarray) -> None:
    """`activation` is an index into ACTIVATIONS, its alpha and its limit."""
    kind, alpha, limit = activation
    for token in prange(len(out)):
        _gate(np.int64(token), gate_up, (kind, alpha, limit), out)
