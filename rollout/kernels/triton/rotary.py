"""All that lies between the QKV GEMM and attention, in one pass.

It adds up the GEMM's terms, normalises and rotates queries and keys, and writes keys and values
to their pages.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.interface import ForwardBatch, HeadNorm, LayerCache
from rollout.kernels.triton.launch import ceil_div, launch, next_power_of_2, wait_for_inputs
from rollout.kernels.triton.sums import load_terms, pairwise_sum, term_layout

BLOCK = 8  # heads in one program


@triton.jit
def _load_halves(source: tl.tensor, mask: tl.tensor, apart: tl.tensor) -> tl.tensor:
    return tl.load(source, mask, 0.0), tl.load(source + apart, mask, 0.0)


@triton.jit
def _store_halves(
    target: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, apart: tl.tensor
) -> None:
    tl.store(target, low, mask)
    tl.store(target + apart, high, mask)


@triton.jit
def rotate_and_cache_kernel(
    qkv: tl.tensor,  # [TERMS, tokens, HEADS + 2 * KV_HEADS, 2 * HALF]
    rope_table: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    positions: tl.tensor,
    kv_indices: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    queries: tl.tensor,
    term_stride: tl.tensor,
    eps: tl.tensor,
    TERMS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROPE_PAIRS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = 2 * HALF
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    dtype = queries.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    pairs = tl.arange(0, PADDED)[None, :]
    if ROPE_PAIRS == HALF:
        lows, apart = pairs, HALF  # a pair is the features `lows` and `lows + apart`
    else:  # features without RoPE are paired likewise, after the rotated ones
        lows = tl.where(pairs < ROPE_PAIRS, pairs, pairs + ROPE_PAIRS)
        apart = tl.where(pairs < ROPE_PAIRS, ROPE_PAIRS, HALF - ROPE_PAIRS)
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    inside = (heads < ALL_HEADS) & (pairs < HALF)
    if query_norm is not None:
        query_low, query_high = _load_halves(query_norm + lows, pairs < HALF, apart)
        key_low, key_high = _load_halves(key_norm + lows, pairs < HALF, apart)
    wait_for_inputs(OVERLAPS)

    rope = rope_table + tl.load(positions + token) * 2 * ROPE_PAIRS + pairs
    cos = tl.load(rope, pairs < ROPE_PAIRS, 1.0)
    sin = tl.load(rope + ROPE_PAIRS, pairs < ROPE_PAIRS, 0.0)
    source = qkv + (token * ALL_HEADS + heads) * SIZE + lows
    raw_low = load_terms(source, term_stride, inside, TERMS).to(dtype)
    raw_high = load_terms(source + apart, term_stride, inside, TERMS).to(dtype)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(pairwise_sum(low * low + high * high) / SIZE + eps)
        low = low * scale * tl.where(is_query, query_low, key_low)
        high = high * scale * tl.where(is_query, query_high, key_high)
    low, high = (low * cos - high * sin).to(dtype), (high * cos + low * sin).to(dtype)

    to_query = queries + (token * HEADS + heads) * SIZE + lows
    stored = (tl.load(kv_indices + token) * KV_HEADS + heads - HEADS) * SIZE + lows
    to_key, to_value = keys + stored, values + (stored - KV_HEADS * SIZE)
    _store_halves(to_query, low, high, inside & is_query, apart)
    _store_halves(to_key, low, high, inside & ~is_query & ~is_value, apart)
    _store_halves(to_value, raw_low, raw_high, inside & is_value, apart)


def rotate_and_cache(
    qkv: Tensor, rope_table: Tensor, norm: HeadNorm | None, cache: LayerCache, batch: ForwardBatch
) -> Tensor:
    tokens, all_heads, size = qkv.shape[-3:]
    terms, term_stride = term_layout(qkv, dimensions=3)
    kv_heads = cache.keys.shape[1]
    heads = all_heads - 2 * kv_heads
    queries = cache.keys.new_empty((tokens, heads, size))
    launch(
        rotate_and_cache_kernel,
        (tokens, ceil_div(all_heads, BLOCK)),
        *(qkv, rope_table, *((norm.query, norm.key) if norm else (None, None))),
        *(batch.rotary_positions, batch.kv_indices, cache.keys, cache.values, queries),
        term_stride,
        norm.eps if norm else 0.0,
        TERMS=terms,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HALF=size // 2,
        ROPE_PAIRS=rope_table.shape[1] // 2,
        PADDED=next_power_of_2(size // 2),
        BLOCK=BLOCK,
        num_warps=2,
    )
    return queries
