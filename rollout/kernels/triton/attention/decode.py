"""Attention for single tokens: a program for each split of the keys, and then one to fold them.

A tile holds the heads of all tokens that share a split's pages, as far as they fit, so those pages
are read once. Only the device knows the number of tiles. A fixed grid of programs therefore takes
them in turn, and the same launch serves any context in a graph.
"""

import torch
import triton
import triton.language as tl

from rollout.kernels.triton.attention.sharing import FIELDS, find_tiles
from rollout.kernels.triton.attention.softmax import (
    Problem,
    add_block,
    empty_split,
    first_state,
    fold,
    load_queries,
    split_constants,
    split_start,
)
from rollout.kernels.triton.launch import (
    ceil_div,
    current_chip,
    launch,
    next_power_of_2,
    wait_for_inputs,
)
from rollout.kernels.triton.tiles import AttentionTiling

PROGRAMS_PER_TOKEN = 2  # and KV head, if that is more than a GPU runs at once
FOLDED_HEADS = 4  # in one program
FOLDED_AT_ONCE = 8  # splits whose loads are under way together


@triton.jit(do_not_specialize=["decodes", "capacity", "table_width", "window"])
def decode_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    order: tl.tensor,
    records: tl.tensor,
    counts: tl.tensor,
    split_sums: tl.tensor,  # [splits, decodes, heads, SIZE]
    split_scales: tl.tensor,  # [splits, decodes, heads, 2]: the peak and the total
    decodes: tl.tensor,
    capacity: tl.tensor,  # of `records`
    table_width: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ROPE_PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SWAPS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    pairs, features = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    whole = tl.load(counts)
    for job in range(
        tl.program_id(0), (whole + tl.load(counts + 1)) * KV_HEADS, tl.num_programs(0)
    ):
        tile, kv_head = job // KV_HEADS, job % KV_HEADS
        record = records + tl.where(tile < whole, tile, capacity - 1 - (tile - whole)) * FIELDS
        split, place, members = tl.load(record), tl.load(record + 1), tl.load(record + 2)
        pages = page_table + tl.load(record + 3).to(tl.int64) * table_width
        begin = tl.maximum(tl.load(record + 4) + 1 - window, tl.load(record + 5))
        end = tl.load(record + 6)
        is_row = pairs < members * GROUP
        token = tl.load(order + place + pairs // GROUP, is_row, 0)
        own = tl.load(positions + token).to(tl.int32)
        wait_for_inputs(OVERLAPS)

        heads = (token * KV_HEADS + kv_head) * GROUP + pairs % GROUP
        inside = is_row[:, None] & (features < SIZE)
        query, rope = load_queries(queries, heads, is_row, SIZE, PADDED, ROPE_DIM, ROPE_PADDED)
        offset = 0 if ROPE_DIM else kv_head * SIZE
        peak, totals, sums = empty_split(ROWS, PADDED, SWAPS)
        for first in range(begin // KEYS * KEYS, end, KEYS):
            peak, totals, sums = add_block(
                *(peak, totals, sums, query, rope, own, keys + offset, values + offset, pages),
                *(first + tl.arange(0, KEYS), end, window),
                *(SCALE, CAP, KV_HEADS, SIZE, ROPE_DIM, PAGE, SWAPS),
            )
        results = split.to(tl.int64) * decodes * KV_HEADS * GROUP + heads
        tl.store(split_sums + results[:, None] * SIZE + features, sums, inside)
        tl.store(split_scales + 2 * results, peak, is_row)
        tl.store(split_scales + 2 * results + 1, tl.max(totals, 1), is_row)


@triton.jit
def fold_kernel(
    split_sums: tl.tensor,
    split_scales: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
    SHORTEST: tl.constexpr,
    PER_DOUBLING: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    token, decodes = tl.program_id(0), tl.num_programs(0)
    head, features = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, PADDED)[None, :]
    position = tl.load(positions + token)
    last = tl.where(head < HEADS, position, -1)
    wait_for_inputs(OVERLAPS)
    peak, total, sums = first_state(sinks, head % HEADS, PADDED)
    first = 0
    while split_start(first, SHORTEST, PER_DOUBLING) <= position:
        for offset in tl.static_range(AT_ONCE):
            split = first + offset
            has_run = last >= split_start(split, SHORTEST, PER_DOUBLING)
            results = (split.to(tl.int64) * decodes + token) * HEADS + head
            places = split_sums + results[:, None] * SIZE + features
            next_sums = tl.load(places, has_run[:, None] & (features < SIZE), 0.0)
            next_peak = tl.load(split_scales + 2 * results, has_run, -1e30)
            next_total = tl.load(split_scales + 2 * results + 1, has_run, 0.0)
            peak, total, sums = fold(peak, total, sums, next_peak, next_total, next_sums)
        first += AT_ONCE
    result = (sums / total[:, None]).to(out.dtype.element_ty)
    places = out + (token * HEADS + head)[:, None] * SIZE + features
    tl.store(places, result, (head < HEADS)[:, None] & (features < SIZE))


def attend(problem: Problem, tiling: AttentionTiling) -> None:
    """Compute attention for the batch's decodes."""
    batch, (_, heads, size) = problem.batch, problem.out.shape
    rows = max(tiling.rows, next_power_of_2(problem.group))
    per_tile = rows // problem.group
    is_planned = per_tile in batch.attention_tiles
    if not is_planned:
        batch.attention_tiles[per_tile] = find_tiles(batch, per_tile)
    tiles = batch.attention_tiles[per_tile]
    splits, decodes = tiles.order.shape
    split_sums = problem.queries.new_empty((splits, decodes, heads, size), dtype=torch.float32)
    split_scales = split_sums.new_empty((splits, decodes, heads, 2))
    resident = current_chip().multiprocessors * tiling.resident
    programs = max(resident, decodes * problem.kv_heads * PROGRAMS_PER_TOKEN)
    launch(
        decode_kernel,
        (min(programs, splits * decodes * problem.kv_heads),),
        **problem.arguments(),
        order=tiles.order,
        records=tiles.records,
        counts=tiles.counts,
        split_sums=split_sums,
        split_scales=split_scales,
        decodes=decodes,
        capacity=splits * decodes,
        ROWS=rows,
        KEYS=tiling.keys,
        SWAPS=tiling.swaps,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        may_overlap=is_planned,  # it reads the tiles before it waits
    )
    launch(
        fold_kernel,
        (decodes, ceil_div(heads, FOLDED_HEADS)),
        *(split_sums, split_scales, batch.positions, problem.sinks, problem.out),
        **split_constants(),
        HEADS=heads,
        SIZE=size,
        PADDED=problem.padded_size,
        BLOCK=FOLDED_HEADS,
        AT_ONCE=min(FOLDED_AT_ONCE // ceil_div(size, 256), next_power_of_2(splits)),
    )
