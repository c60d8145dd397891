"""Operations on one token at a time. torch's own round differently as the batch changes."""

import numpy as np
from numba import prange
from numpy import ndarray

from rollout.kernels.cpu.jit import helper, kernel
from rollout.kernels.cpu.vector import LANES, exp, fma, load_up_to, splat, store_up_to, total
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


@kernel
def add_norm(x: ndarray, residual: ndarray, weight: ndarray, eps: float, out: ndarray) -> None:
    for token in prange(len(x)):
        for index in range(x.shape[1]):
            residual[token, index] += x[token, index]
        _normalise(residual[token], weight, eps, out[token])


@helper
def _rotate(head: ndarray, weight: ndarray, eps: float, angles: ndarray, out: ndarray) -> None:
    if len(weight):
        _normalise(head, weight, eps, head)
    half = len(head) // 2
    low, high, cos, sin = head[:half], head[half:], angles[:half], angles[half:]
    out_low, out_high = out[:half], out[half:]
    for index in range(half):
        out_low[index] = low[index] * cos[index] - high[index] * sin[index]
        out_high[index] = high[index] * cos[index] + low[index] * sin[index]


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
    heads, kv_heads, head_size = queries.shape[1], keys.shape[1], keys.shape[2]
    for token in prange(len(qkv)):
        turn = angles[positions[token]]
        page, slot = divmod(kv_indices[token], PAGE_SIZE)
        for head in range(heads):
            _rotate(qkv[token, head], query_norm, eps, turn, queries[token, head])
        for head in range(kv_heads):
            _rotate(qkv[token, heads + head], key_norm, eps, turn, keys[page, head, :, slot])
            for feature in range(head_size):
                values[page, head, slot, feature] = qkv[token, heads + kv_heads + head, feature]


@helper
def _gate(gates: ndarray, ups: ndarray, out: ndarray) -> None:
    for offset in range(0, len(out), LANES):
        gate, up = load_up_to(gates, offset, 0.0), load_up_to(ups, offset, 0.0)
        store_up_to(out, offset, gate / (splat(1.0) + exp(splat(0.0) - gate)) * up)


@kernel
def gated_silu(gate_up: ndarray, out: ndarray) -> None:
    width = out.shape[1]
    for token in prange(len(out)):
        _gate(gate_up[token, :width], gate_up[token, width:], out[token])
