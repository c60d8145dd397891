"""The arithmetic that prefill and decode share, and where a context is split.

A tile's rows are (token, head) pairs that read the same keys. Its state is each row's largest score
(`peak`), the sum of its weights (`total`) and its weighted values (`sums`). A key that a row may
not see leaves that state exactly as it was, and so does folding in an empty one.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.interface import ForwardBatch, LayerCache
from rollout.kernels.triton.launch import next_power_of_2
from rollout.protocol.constants import PAGE_SIZE

SHORTEST_SPLIT = 256  # positions; a multiple of every tiling's block of keys
# After the first 32 splits, their length doubles with every 16. So a context of 131,072 has only
# 96, which bounds the memory for their results and the time to fold them.
SPLITS_PER_DOUBLING = 16


@triton.jit
def split_start(split: tl.tensor, SHORTEST: tl.constexpr, PER_DOUBLING: tl.constexpr) -> tl.tensor:
    doublings = tl.maximum(split // PER_DOUBLING - 1, 0)
    return (split - doublings * PER_DOUBLING) * SHORTEST << doublings


@functools.cache
def count_splits(context: int, shortest: int, per_doubling: int) -> int:
    if context <= 2 * per_doubling * shortest:
        return -(-context // shortest)
    return per_doubling + count_splits(context, 2 * shortest, per_doubling)


@dataclass(slots=True)
class Problem:
    """With latents, the key cache holds only the RoPE features. The value cache has the rest."""

    queries: Tensor  # [tokens, heads, size + rope_dim]
    cache: LayerCache  # each [KV indices, kv_heads, size]
    batch: ForwardBatch
    window: int
    softcap: float
    out: Tensor  # [tokens, heads, size]
    sinks: Tensor | None = None
    scale: float | None = None

    @property
    def rope_dim(self) -> int:
        return self.queries.shape[2] - self.out.shape[2]

    @property
    def group(self) -> int:
        """All heads read the same latents, but are dealt into groups that fit a tile."""
        heads = self.queries.shape[1]
        if self.rope_dim:
            return max(size for size in range(1, 17) if heads % size == 0)
        return heads // self.cache.keys.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.queries.shape[1] // self.group

    @property
    def padded_size(self) -> int:
        return max(next_power_of_2(self.out.shape[2]), 16)

    def arguments(self) -> dict[str, Any]:
        """Return the arguments that decode and prefill share. Scores are to base 2."""
        size = self.out.shape[2]
        return {
            "queries": self.queries,
            "keys": self.cache.keys,
            "values": self.cache.values,
            "positions": self.batch.positions,
            "page_table": self.batch.page_table,
            "table_width": self.batch.page_table.shape[1],
            "window": self.window,
            "SCALE": (self.scale or size**-0.5) * math.log2(math.e),
            "CAP": self.softcap * math.log2(math.e),
            "KV_HEADS": self.kv_heads,
            "GROUP": self.group,
            "SIZE": size,
            "PADDED": self.padded_size,
            "ROPE_DIM": self.rope_dim,
            "ROPE_PADDED": max(next_power_of_2(self.rope_dim), 16),
            "PAGE": PAGE_SIZE,
        }


def split_constants() -> dict[str, Any]:
    return {"SHORTEST": SHORTEST_SPLIT, "PER_DOUBLING": SPLITS_PER_DOUBLING}


@triton.jit
def empty_state(ROWS: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """The peak is finite, so that a block without a visible key scales by exactly 1."""
    peak = tl.full([ROWS], -1e30, tl.float32)
    return peak, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, PADDED], tl.float32)


@triton.jit
def first_state(sinks: tl.tensor, heads: tl.tensor, PADDED: tl.constexpr) -> tl.tensor:
    """A sink is a key before all others, with a value of zero. `sinks` may be None."""
    peak, total, sums = empty_state(heads.shape[0], PADDED)
    if sinks is not None:
        peak, total = tl.load(sinks + heads) * 1.4426950408889634, total + 1
    return peak, total, sums


@triton.jit
def load_queries(
    queries: tl.tensor,
    heads: tl.tensor,
    is_row: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ROPE_PADDED: tl.constexpr,
) -> tl.tensor:
    """Load each row's query, and for latents its RoPE features."""
    firsts, is_row = queries + heads[:, None] * (SIZE + ROPE_DIM), is_row[:, None]
    features, rope = tl.arange(0, PADDED)[None, :], tl.arange(0, ROPE_PADDED)[None, :]
    query = tl.load(firsts + features, is_row & (features < SIZE), 0.0)
    return query, tl.load(firsts + SIZE + rope, is_row & (rope < ROPE_DIM), 0.0)


@triton.jit
def empty_split(ROWS: tl.constexpr, PADDED: tl.constexpr, SWAPS: tl.constexpr) -> tl.tensor:
    """Within a split, `total` has several equal columns: see `add_block`.

    The compiler lays out all three GEMMs as it does that one, and it deals the warps out over
    the longer side. So a narrow tile gets more columns than rows.
    """
    COLUMNS: tl.constexpr = 64 if SWAPS else 16 if ROWS >= 64 else 2 * ROWS
    peak, _, sums = empty_state(ROWS, PADDED)
    return peak, tl.zeros([ROWS, COLUMNS], tl.float32), sums


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor, SWAPS: tl.constexpr) -> tl.tensor:
    """Hopper's matrix instruction wants 64 rows. A narrower tile can be its columns instead."""
    if SWAPS:
        result = tl.dot(right.T, left.T, sums.T, input_precision="ieee").T
    else:
        result = tl.dot(left, right, sums, input_precision="ieee")
    return result


@triton.jit
def add_block(
    peak: tl.tensor,
    totals: tl.tensor,
    sums: tl.tensor,
    query: tl.tensor,  # [ROWS, PADDED]
    rope_query: tl.tensor,
    own: tl.tensor,  # [ROWS], each row's position
    keys: tl.tensor,  # where the KV head begins
    values: tl.tensor,
    pages: tl.tensor,
    seen: tl.tensor,  # [KEYS], the block's positions
    end: tl.tensor,  # nothing is stored from this position on
    window: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    SWAPS: tl.constexpr,
) -> tl.tensor:
    features = tl.arange(0, query.shape[1])[None, :]
    kv_indices = tl.load(pages + seen // PAGE, seen < end, 0) * PAGE + seen % PAGE  # 64 bits
    places = kv_indices[:, None] * (SIZE if ROPE_DIM else KV_HEADS * SIZE) + features
    is_stored = (seen < end)[:, None] & (features < SIZE)
    key = tl.load((values if ROPE_DIM else keys) + places, is_stored, 0.0)
    scores = _dot(query, key.T, tl.zeros([own.shape[0], seen.shape[0]], tl.float32), SWAPS)
    if ROPE_DIM:
        rope = tl.arange(0, rope_query.shape[1])[None, :]
        is_rope = (seen < end)[:, None] & (rope < ROPE_DIM)
        rope_key = tl.load(keys + kv_indices[:, None] * ROPE_DIM + rope, is_rope, 0.0)
        scores = _dot(rope_query, rope_key.T, scores, SWAPS)
    scores *= SCALE
    if CAP > 0:
        scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
    distance = (own[:, None] - seen[None, :]).to(tl.uint32)  # a later key wraps round to far away
    scores = tl.where(distance < window.to(tl.uint32), scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shrink = tl.exp2(peak - new_peak)[:, None]
    weights = tl.exp2(scores - new_peak[:, None]).to(key.dtype)
    value = key if ROPE_DIM else tl.load(values + places, is_stored, 0.0)
    sums = _dot(weights, value, sums * shrink, SWAPS)
    # The order of `tl.sum` would depend on the tiling. That of a GEMM with ones does not.
    ones = tl.full([seen.shape[0], totals.shape[1]], 1, tl.float32).to(key.dtype)
    return new_peak, _dot(weights, ones, totals * shrink, SWAPS), sums


@triton.jit
def fold(
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_sums: tl.tensor,
) -> tl.tensor:
    """Add the next split's state to that of all before it."""
    new_peak = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    return new_peak, total * old + next_total * new, sums * old[:, None] + next_sums * new[:, None]
