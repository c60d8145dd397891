"""Normalise and rotate queries and keys, and write keys and values to their pages, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.interface import Batch, HeadNorm, LayerCache
from rollout.kernels.triton.launch import launch


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    turn: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    places: tl.tensor,
    pairs: tl.tensor,
    inside: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    low = tl.load(source + places, inside, 0.0).to(tl.float32)
    high = tl.load(source + places + HALF, inside, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low = low * scale * tl.load(norm + pairs, pairs < HALF, 0.0)
        high = high * scale * tl.load(norm + pairs + HALF, pairs < HALF, 0.0)
    cos = tl.load(turn + pairs, pairs < HALF, 0.0)
    sin = tl.load(turn + pairs + HALF, pairs < HALF, 0.0)
    tl.store(target + places, (low * cos - high * sin).to(target.dtype.element_ty), inside)
    tl.store(target + places + HALF, (high * cos + low * sin).to(target.dtype.element_ty), inside)


@triton.jit
def rotate_and_cache_kernel(
    qkv: tl.tensor,
    angles: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    queries: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = 2 * HALF
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    pairs = tl.arange(0, PADDED)[None, :]
    places, is_pair = heads * SIZE + pairs, pairs < HALF
    source = qkv + token * (HEADS + 2 * KV_HEADS) * SIZE
    turn = angles + tl.load(positions + token) * SIZE
    target = queries + token * HEADS * SIZE
    _rotate(source, target, turn, query_norm, eps, places, pairs, is_pair & (heads < HEADS), HALF)
    if tl.program_id(1) * BLOCK < KV_HEADS:
        slot, inside = tl.load(slots + token) * KV_HEADS * SIZE, is_pair & (heads < KV_HEADS)
        _rotate(
            source + HEADS * SIZE, keys + slot, turn, key_norm, eps, places, pairs, inside, HALF
        )
        for half in tl.static_range(2):
            value = tl.load(source + (HEADS + KV_HEADS) * SIZE + half * HALF + places, inside)
            tl.store(values + slot + half * HALF + places, value, inside)


def rotate_and_cache(
    qkv: Tensor, angles: Tensor, norm: HeadNorm | None, cache: LayerCache, batch: Batch
) -> Tensor:
    tokens, all_heads, size = qkv.shape
    kv_heads, block = cache.keys.shape[1], 8
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty((tokens, heads, size))
    launch(
        rotate_and_cache_kernel,
        (tokens, triton.cdiv(heads, block)),
        *(qkv, angles, *((norm.query, norm.key) if norm else (None, None))),
        *(batch.positions, batch.kv_indices, cache.keys, cache.values, queries),
        norm.eps if norm else 0.0,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HALF=size // 2,
        PADDED=triton.next_power_of_2(size // 2),
        BLOCK=block,
    )
    return queries
