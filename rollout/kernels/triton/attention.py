"""Paged attention with an online softmax, for any mix of prefill and decode.

A tile is ROWS (token, head) pairs of one sequence that read the same keys, so grouped heads fill
the tensor cores even in a decode. Blocks of keys begin at fixed positions, and a block that a row
may not see leaves its sums exactly as they were: the rows beside it change no bit.

A few long decodes would leave most of a GPU idle. So their keys are split every SPLIT positions
and dealt round to WORKERS programs, whose partial results a second kernel merges in order. A large
batch fills the GPU by itself, and is split only so that its longest sequence does not hold it up.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.constants import PAGE_SIZE
from rollout.kernels.interface import Batch, LayerCache
from rollout.kernels.triton.launch import launch


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int = 4
    stages: int = 2
    split: int = 256
    workers: int = 1


@triton.jit
def segment_of(
    tile: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Sequence s begins at tile `starts[s] * GROUP // ROWS + s`, which leaves room for its last."""
    low, high = sequences * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(starts + middle) * GROUP // ROWS + middle <= tile
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return low


@triton.jit(do_not_specialize=["sequences", "table_width", "window"])
def attend_kernel(
    queries: tl.tensor,  # [tokens, heads, SIZE]
    keys: tl.tensor,  # [slots, KV_HEADS, SIZE]
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,  # [tokens, heads, SIZE]
    parts: tl.tensor,  # [tokens, heads, WORKERS, SIZE], for decodes that are split
    log_totals: tl.tensor,  # [tokens, heads, WORKERS]
    sequences: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CAP: tl.constexpr,
    SPLIT: tl.constexpr,
    WORKERS: tl.constexpr,
) -> None:
    # The last tiles of a prompt have the most keys, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    kv_head, worker = tl.program_id(0) % KV_HEADS, tl.program_id(1)
    if WORKERS > 1:  # each sequence has one token, so there is nothing to search
        TILES: tl.constexpr = (GROUP + ROWS - 1) // ROWS
        sequence, first_pair = tile // TILES, tile % TILES * ROWS
        start, count = sequence.to(tl.int64), 1
    else:
        sequence = segment_of(tile, starts, sequences, GROUP, ROWS)
        start = tl.load(starts + sequence)
        count = (tl.load(starts + sequence + 1) - start).to(tl.int32)
        first_pair = (tile - (start * GROUP // ROWS + sequence).to(tl.int32)) * ROWS
    origin = tl.load(positions + start).to(tl.int32)
    end = origin + tl.minimum((first_pair + ROWS - 1) // GROUP + 1, count)
    if (first_pair >= count * GROUP) | (worker * SPLIT >= end):
        return
    begin = tl.maximum(origin + first_pair // GROUP + 1 - window, 0)

    pairs, features = first_pair + tl.arange(0, ROWS), tl.arange(0, PADDED)
    is_row, is_feature = pairs < count * GROUP, (features < SIZE)[None, :]
    own = origin + pairs // GROUP
    heads = ((start + pairs // GROUP) * KV_HEADS + kv_head) * GROUP + pairs % GROUP  # 64 bits
    query = tl.load(queries + heads[:, None] * SIZE + features, is_row[:, None] & is_feature, 0.0)
    pages = page_table + tl.load(slots + start) * table_width

    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so that an unseen block scales by exactly 1
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, PADDED], tl.float32)
    # One flat loop over this worker's blocks, which lets the compiler load ahead.
    ROUND: tl.constexpr = SPLIT * WORKERS
    BLOCKS: tl.constexpr = SPLIT // KEYS
    begun = tl.minimum(tl.maximum(begin % ROUND - worker * SPLIT, 0), SPLIT) // KEYS
    ended = tl.cdiv(tl.minimum(tl.maximum(end % ROUND - worker * SPLIT, 0), SPLIT), KEYS)
    for block in range(begin // ROUND * BLOCKS + begun, end // ROUND * BLOCKS + ended):
        seen = block // BLOCKS * ROUND + worker * SPLIT + block % BLOCKS * KEYS + tl.arange(0, KEYS)
        stored = tl.load(pages + seen // PAGE, seen < end, 0) * PAGE + seen % PAGE  # 64 bits
        places = (stored[:, None] * KV_HEADS + kv_head) * SIZE + features
        is_stored = (seen < end)[:, None] & is_feature
        key = tl.load(keys + places, is_stored, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        distance = own[:, None] - seen[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        value = tl.load(values + places, is_stored, 0.0)
        sums = tl.dot(
            weights.to(value.dtype), value, sums * shrink[:, None], input_precision="ieee"
        )
        peak, total = new_peak, total * shrink + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)  # a worker may have had no key inside the window
    result, is_result = sums / total[:, None], is_row[:, None] & is_feature
    if WORKERS > 1 and end > SPLIT:
        part = heads * WORKERS + worker
        tl.store(parts + part[:, None] * SIZE + features, result, is_result)
        tl.store(log_totals + part, peak + tl.log2(total), is_row)
    else:
        tl.store(out + heads[:, None] * SIZE + features, result.to(out.dtype.element_ty), is_result)


@triton.jit
def merge_kernel(
    parts: tl.tensor,
    log_totals: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLIT: tl.constexpr,
    WORKERS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    if position < SPLIT:
        return  # one worker had all the keys, and wrote the result itself
    head = token * HEADS + tl.program_id(1)
    workers = tl.arange(0, WORKERS)
    features = tl.arange(0, PADDED)
    has_run, places = workers * SPLIT <= position, head * WORKERS + workers
    logs = tl.load(log_totals + places, has_run, -float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    part = tl.load(
        parts + places[:, None] * SIZE + features, has_run[:, None] & (features < SIZE), 0.0
    )
    result = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * SIZE + features, result.to(out.dtype.element_ty), features < SIZE)


def choose_tiling(decodes: int, head_bytes: int, is_exact: bool) -> Tiling:
    """`decodes` counts (sequence, KV head) pairs, and is 0 for a batch that has a prefill.

    If `is_exact`, one specialisation serves every batch, so no bit depends on the batch.
    """
    keys = 32 if head_bytes > 256 else 64  # more would spill registers
    if is_exact:
        return Tiling(16, keys)
    if not decodes:
        return Tiling(64, 32, 8 if head_bytes > 256 else 4)
    if decodes < 256:
        return Tiling(16, keys, split=128, workers=16)
    return Tiling(16, keys, split=1024, workers=4)


def attend(
    queries: Tensor, cache: LayerCache, batch: Batch, window: int, softcap: float, is_exact: bool
) -> Tensor:
    tokens, heads, size = queries.shape
    sequences, kv_heads = len(batch.starts) - 1, cache.keys.shape[1]
    group, padded = heads // kv_heads, max(triton.next_power_of_2(size), 16)
    decodes = sequences * kv_heads if tokens == sequences else 0
    tiling = choose_tiling(decodes, padded * queries.element_size(), is_exact)
    tiles, workers = tokens * group // tiling.rows + sequences, tiling.workers
    out, parts, log_totals = torch.empty_like(queries), None, None
    if workers > 1:
        tiles = sequences * triton.cdiv(group, tiling.rows)
        parts = queries.new_empty((tokens, heads, workers, size), dtype=torch.float32)
        log_totals = parts.new_empty((tokens, heads, workers))
    shape = {"SIZE": size, "PADDED": padded, "SPLIT": tiling.split, "WORKERS": workers}
    launch(
        attend_kernel,
        (tiles * kv_heads, workers),
        *(queries, cache.keys, cache.values, batch.positions, batch.slots, batch.starts),
        *(batch.page_table, out, parts, log_totals, sequences, batch.page_table.stride(0), window),
        size**-0.5 * math.log2(math.e),
        **shape,
        KV_HEADS=kv_heads,
        GROUP=group,
        PAGE=PAGE_SIZE,
        CAP=softcap * math.log2(math.e),  # scores are to base 2
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if workers > 1:
        merged = (parts, log_totals, batch.positions, out)
        launch(merge_kernel, (tokens, heads), *merged, **shape, HEADS=heads, num_warps=1)
    return out
