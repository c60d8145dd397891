"""A dense layer in one call. It restates `models/blocks/layer.py`, bit for bit.

Streaming the weights empties the caches, so Python between two kernels runs cold. In a small batch
that costs a quarter of the step.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from rollout.kernels.cpu.attention import attend
from rollout.kernels.cpu.jit import allocating_helper, serial_kernel
from rollout.kernels.cpu.linear import linear
from rollout.kernels.cpu.rowwise import SILU_ARGUMENT, activate, add_norm, rotate_and_cache
from rollout.kernels.cpu.vector import per_element


@allocating_helper
def _project(x: ndarray, projection: Any, workers: int, out: ndarray) -> ndarray:
    packed, _, bias = projection
    linear(x, packed, workers, out)
    for token in range(len(out)):
        for index in range(len(bias)):
            out[token, index] += bias[index]
    return out


@serial_kernel
def dense_layer(
    norms: Any,  # those that a model lacks are empty
    projections: Any,  # each is the packed weight, its count of rows and a bias that may be empty
    rope_table: ndarray,
    window: int,
    eps: float,
    keys: ndarray,
    values: ndarray,
    x: ndarray,
    residual: ndarray,
    kv_indices: ndarray,
    positions: ndarray,
    workers: int,
    reads: Any,  # the fields of `Reads`
) -> None:
    attention_norm, query_norm, key_norm, mlp_norm = norms
    to_qkv, output, gate_up, down = projections
    tokens, kv_heads, head_size = len(x), keys.shape[1], keys.shape[2] * per_element(keys)

    add_norm(x, residual, attention_norm, eps, x)
    qkv = _project(x, to_qkv, workers, np.empty((tokens, to_qkv[1]), np.float32))
    heads = qkv.reshape(tokens, -1, head_size)
    queries = np.empty((tokens, heads.shape[1] - 2 * kv_heads, head_size), np.float32)
    rotate_and_cache(
        heads, rope_table, query_norm, key_norm, eps, positions, kv_indices, keys, values, queries
    )
    mixed = np.empty_like(queries)
    scoring = (window, 0.0, head_size**-0.5, np.empty(0, np.float32))
    attend(queries, keys, values, reads, scoring, workers, mixed)
    _project(mixed.reshape(tokens, -1), output, workers, x)

    add_norm(x, residual, mlp_norm, eps, x)
    both = _project(x, gate_up, workers, np.empty((tokens, gate_up[1]), np.float32))
    gated = np.empty((tokens, gate_up[1] // 2), np.float32)
    activate(both, SILU_ARGUMENT, gated)
    _project(gated, down, workers, x)
