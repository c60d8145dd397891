"""LoRA for a batch in which every token may have another adapter, or none.

A token carries the address of its adapter's directory, and the kernels find the matrices and their
rank there. So one graph serves any adapters, also those that are loaded after its capture.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.interface import LORA_RANK_UNIT, LoraBatch
from rollout.kernels.triton.launch import ceil_div, launch, wait_for_inputs
from rollout.kernels.triton.matmul import multiply, span_of, store_tile
from rollout.kernels.triton.sums import add_terms

SPLITS = 8  # of the columns: the first GEMM has very few rows


@triton.jit
def _look_up(handle: tl.tensor, entry: tl.tensor, like: tl.tensor) -> tl.tensor:
    """An adapter's two matrices for one projection, and their rank, which is 0 if it has none."""
    fields = handle.to(tl.pointer_type(tl.int64)) + 3 * entry
    down = tl.multiple_of(tl.load(fields).to(like.dtype), 16)
    up = tl.multiple_of(tl.load(fields + 1).to(like.dtype), 16)
    return down, up, tl.load(fields + 2).to(tl.int32) // 16 * 16  # so that it is known to align


@triton.jit(do_not_specialize=["tokens", "entry"])
def lora_down_kernel(
    x: tl.tensor,  # [tokens, columns]
    handles: tl.tensor,
    out: tl.tensor,  # [terms, tokens, widest]
    tokens: tl.tensor,
    entry: tl.tensor,
    columns: tl.tensor,
    span: tl.tensor,
    widest: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAPS)
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    row_tile, term = tl.program_id(1), tl.program_id(2)
    first, end = term * span, tl.minimum(term * span + span, columns)
    waiting = tl.load(handles + token, token < tokens, 0)
    while tl.max(waiting) > 0:  # once for each adapter in the tile
        handle = tl.max(waiting)
        is_own = waiting == handle
        down, _, rank = _look_up(handle, entry, x)
        if row_tile * ROWS < rank:
            weights = down + (row_tile * ROWS + tl.arange(0, ROWS)) * columns
            sums = multiply(weights, x + token * columns, is_own, first, end, 128, False)
            store_tile(out + (term * tokens + token) * widest, sums, is_own, row_tile, rank, False)
        waiting = tl.where(is_own, 0, waiting)


@triton.jit(do_not_specialize=["tokens", "entry"])
def lora_up_kernel(
    x: tl.tensor,  # [tokens, widest]
    handles: tl.tensor,
    out: tl.tensor,  # [tokens, rows], which it adds to
    tokens: tl.tensor,
    entry: tl.tensor,
    rows: tl.tensor,
    widest: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAPS)
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    waiting = tl.load(handles + token, token < tokens, 0)
    while tl.max(waiting) > 0:
        handle = tl.max(waiting)
        is_own = waiting == handle
        _, up, rank = _look_up(handle, entry, x)
        weights = up + tl.minimum(row, rows - 1) * rank
        sums = multiply(weights, x + token * widest, is_own, 0, rank, 32, False)
        places = out + token[None, :] * rows + row[:, None]
        inside = is_own[None, :] & (row < rows)[:, None]
        tl.store(places, (tl.load(places, inside, 0.0) + sums).to(out.dtype.element_ty), inside)
        waiting = tl.where(is_own, 0, waiting)


def add_lora(out: Tensor, x: Tensor, lora: LoraBatch, projection: int) -> None:
    (tokens, columns), rows = x.shape, out.shape[1]
    widest, span = lora.ranks[projection], span_of(columns, SPLITS)
    tile = 32
    terms = x.new_empty((ceil_div(columns, span), tokens, widest), dtype=torch.float32)
    launch(
        lora_down_kernel,
        (ceil_div(tokens, tile), widest // LORA_RANK_UNIT, len(terms)),
        *(x, lora.handles, terms, tokens, projection, columns, span, widest),
        TOKENS=tile,
        ROWS=LORA_RANK_UNIT,
    )
    launch(
        lora_up_kernel,
        (ceil_div(tokens, tile), ceil_div(rows, 128)),
        *(add_terms(terms, x.dtype), lora.handles, out, tokens, projection, rows, widest),
        TOKENS=tile,
        ROWS=128,
    )
