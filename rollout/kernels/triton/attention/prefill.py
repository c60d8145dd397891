"""Attention for chunks of several tokens: one program takes a tile of rows through all its keys."""

import triton
import triton.language as tl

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
from rollout.kernels.triton.launch import launch, wait_for_inputs
from rollout.kernels.triton.tiles import AttentionTiling


@triton.jit
def _first_tile(
    starts: tl.tensor, sequence: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Each sequence gets one tile more than its rows fill, which leaves room for its last."""
    return (tl.load(starts + sequence) * GROUP // ROWS + sequence).to(tl.int32)


@triton.jit(do_not_specialize=["decodes", "sequences", "table_width", "window"])
def prefill_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    decodes: tl.tensor,
    sequences: tl.tensor,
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
    SPLITS: tl.constexpr,  # without splits it is faster, but not a decode's equal to the bit
    SHORTEST: tl.constexpr,
    PER_DOUBLING: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAPS)
    # The last tiles of a prompt have the most keys, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    tile += _first_tile(starts, decodes, GROUP, ROWS)
    kv_head = tl.program_id(0) % KV_HEADS
    sequence, beyond = decodes, sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        is_before = _first_tile(starts, middle, GROUP, ROWS) <= tile
        sequence = tl.where(is_before, middle, sequence)
        beyond = tl.where(is_before, beyond, middle)
    start = tl.load(starts + sequence)
    count = (tl.load(starts + sequence + 1) - start).to(tl.int32)
    first_pair = (tile - _first_tile(starts, sequence, GROUP, ROWS)) * ROWS
    if first_pair >= count * GROUP:
        return
    origin = tl.load(positions + start).to(tl.int32)
    begin = tl.maximum(origin + first_pair // GROUP + 1 - window, 0)
    end = origin + tl.minimum((first_pair + ROWS - 1) // GROUP + 1, count)

    pairs, features = first_pair + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    heads = ((start + pairs // GROUP) * KV_HEADS + kv_head) * GROUP + pairs % GROUP  # 64 bits
    is_row = pairs < count * GROUP
    inside = is_row[:, None] & (features < SIZE)
    query, rope = load_queries(queries, heads, is_row, SIZE, PADDED, ROPE_DIM, ROPE_PADDED)
    own = origin + pairs // GROUP
    pages = page_table + tl.load(slots + start) * table_width
    if not ROPE_DIM:
        keys, values = keys + kv_head * SIZE, values + kv_head * SIZE

    peak, total, sums = first_state(sinks, kv_head * GROUP + pairs % GROUP, PADDED)
    split_peak, split_totals, split_sums = empty_split(ROWS, PADDED, False)
    next_split = 1
    while split_start(next_split, SHORTEST, PER_DOUBLING) <= begin:
        next_split += 1
    # One flat loop over all splits, which lets the compiler load ahead.
    for first in range(begin // KEYS * KEYS, end, KEYS):
        split_peak, split_totals, split_sums = add_block(
            *(split_peak, split_totals, split_sums, query, rope, own, keys, values, pages),
            *(first + tl.arange(0, KEYS), end, window),
            *(SCALE, CAP, KV_HEADS, SIZE, ROPE_DIM, PAGE, False),
        )
        if SPLITS:  # noqa: SIM102 (one condition is for the compiler, the other for the program)
            if first + KEYS == split_start(next_split, SHORTEST, PER_DOUBLING):
                split_total = tl.max(split_totals, 1)
                peak, total, sums = fold(peak, total, sums, split_peak, split_total, split_sums)
                split_peak, split_totals, split_sums = empty_split(ROWS, PADDED, False)
                next_split += 1
    peak, total, sums = fold(peak, total, sums, split_peak, tl.max(split_totals, 1), split_sums)
    result = (sums / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + heads[:, None] * SIZE + features, result, inside)


def attend(problem: Problem, tiling: AttentionTiling, is_exact: bool) -> None:
    """Compute attention for the prefills, which follow the batch's decodes."""
    batch, group = problem.batch, problem.group
    tokens, sequences, decodes = len(problem.queries), len(batch.starts) - 1, batch.decodes
    tiles = tokens * group // tiling.rows + sequences - (decodes * group // tiling.rows + decodes)
    launch(
        prefill_kernel,
        (tiles * problem.kv_heads,),
        **problem.arguments(),
        **split_constants(),
        slots=batch.slots,
        starts=batch.starts,
        sinks=problem.sinks,
        out=problem.out,
        decodes=decodes,
        sequences=sequences,
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        SPLITS=is_exact,
        fills_registers=tiling.rows >= 64,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
