"""GEMMs in which a row's bits do not depend on the batch.

A decode has too few outputs to fill a GPU, so the columns are cut into spans. The cuts follow from
the weight's shape alone, whereas cuBLAS chooses them by the batch. With few tokens, each span has
programs of its own, and the kernel that reads the result adds these terms up. With many, one
program folds the spans in the same order. Within a span, every tiling adds the columns in order.

Tiles are [rows of the weight, tokens]: the tensor cores want 64 rows, but as few as 8 columns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.interface import Matrix
from rollout.kernels.triton.activation import activated
from rollout.kernels.triton.launch import ceil_div, launch, wait_for_inputs
from rollout.kernels.triton.tiles import GemmTiling

SPAN_UNIT = 128  # spans begin at multiples of this
_SILU = tl.constexpr("silu")  # Triton 3.6 takes no plain string as a default


@triton.jit
def tile_rows(
    tile: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """The rows of the weight that a tile multiplies. Beyond the end, the last one is repeated.

    A gated weight has `rows` gates and then as many up projections. Its tiles take eight of each
    in turn, which puts a gate and its partner in the registers of one thread.
    """
    index = tl.arange(0, ROWS)
    if GATED:
        gate = tl.minimum(tile * (ROWS // 2) + index // 16 * 8 + index % 8, rows - 1)
        chosen = gate + index // 8 % 2 * rows
    else:
        chosen = tl.minimum(tile * ROWS + index, rows - 1)
    return chosen.to(tl.int64)


@triton.jit
def multiply(
    weights: tl.tensor,  # [ROWS], where each row of the weight begins
    inputs: tl.tensor,  # [TOKENS], where each token begins
    is_token: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,  # DEPTH divides `end - first`
) -> tl.tensor:
    """[ROWS, TOKENS]: the sums over the columns from `first` to `end`."""
    sums = tl.zeros([weights.shape[0], inputs.shape[0]], tl.float32)
    for start in range(first, end, DEPTH):
        column = tl.multiple_of(start, 16) + tl.arange(0, DEPTH)
        lefts, rights = weights[:, None] + column[None, :], inputs[None, :] + column[:, None]
        if EVEN:
            left, right = tl.load(lefts), tl.load(rights, is_token[None, :], 0.0)
        else:
            left = tl.load(lefts, (column < end)[None, :], 0.0)
            right = tl.load(rights, is_token[None, :] & (column < end)[:, None], 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    return sums


@triton.jit
def store_tile(
    outputs: tl.tensor,  # [TOKENS], where each token's result begins
    sums: tl.tensor,
    is_token: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    GATED: tl.constexpr,
    KIND: tl.constexpr = _SILU,
    ALPHA: tl.constexpr = 0.0,
    LIMIT: tl.constexpr = 0.0,
) -> None:
    """The activation takes rounded values, so it has the bits of a kernel of its own."""
    result = sums.to(outputs.dtype.element_ty)
    if GATED:
        both = tl.reshape(result, [sums.shape[0] // 16, 2, 8, sums.shape[1]])
        gate, up = tl.split(tl.permute(both, [0, 2, 3, 1]))
        result = activated(gate, up, KIND, ALPHA, LIMIT)
        result = tl.reshape(result, [sums.shape[0] // 2, sums.shape[1]])
    row = (tile * result.shape[0] + tl.arange(0, result.shape[0]))[:, None]
    tl.store(outputs[None, :] + row, result, is_token[None, :] & (row < rows))


@triton.jit
def _prefetch(weights: tl.tensor, first: tl.tensor, end: tl.tensor) -> None:
    """Start some columns of a tile on their way into L2, while the kernel before still runs."""
    LINE: tl.constexpr = 1024 // weights.dtype.element_ty.primitive_bitwidth
    for start in tl.range(first, end, 8 * LINE, num_stages=1):
        column = tl.minimum(start + tl.arange(0, 8) * LINE, end - 1)
        lines = weights[:, None] + column[None, :]
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1
        )


@triton.jit(do_not_specialize=["tokens", "ahead"])
def matmul_kernel(
    x: tl.tensor,  # [tokens, columns]
    weight: tl.tensor,  # [rows, columns], or with GATED [2 * rows, columns]
    bias: tl.tensor,
    out: tl.tensor,  # [terms, tokens, rows]
    tokens: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    span: tl.tensor,
    ahead: tl.tensor,  # columns to prefetch
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    FOLDS: tl.constexpr,
    GATED: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    # Neighbouring programs share tiles of both inputs, which are then read from memory once.
    token_tiles = tl.cdiv(tokens, TOKENS)
    row_tiles = tl.num_programs(0) // token_tiles
    program, term = tl.program_id(0), tl.program_id(1)
    token_tile, row_tile = tl.swizzle2d(
        program // row_tiles, program % row_tiles, token_tiles, row_tiles, 8
    )
    token = token_tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    row = tile_rows(row_tile, rows, ROWS, GATED)
    weights, inputs, is_token = weight + row * columns, x + token * columns, token < tokens
    first = term * span
    end = tl.minimum(first + span, columns)
    if OVERLAPS:
        _prefetch(weights, first, tl.minimum(first + ahead, end))
    wait_for_inputs(OVERLAPS)

    if FOLDS:
        sums = tl.zeros([ROWS, TOKENS], tl.float32)
        if bias is not None:
            sums += tl.load(bias + row).to(tl.float32)[:, None]
        for start in range(0, columns, span):
            stop = tl.minimum(start + span, columns)
            sums += multiply(weights, inputs, is_token, start, stop, DEPTH, EVEN)
    else:
        sums = multiply(weights, inputs, is_token, first, end, DEPTH, EVEN)
        if bias is not None:
            sums += tl.where(term == 0, tl.load(bias + row).to(tl.float32), 0.0)[:, None]
    outputs = out + (term * tokens + token) * rows
    store_tile(outputs, sums, is_token, row_tile, rows, GATED)


def span_of(columns: int, splits: int) -> int:
    return ceil_div(columns, splits * SPAN_UNIT) * SPAN_UNIT


def matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    tiling: GemmTiling,
    splits: int = 1,
    is_gated: bool = False,
) -> Tensor:
    """[tokens, rows] in `dtype`, or float32 terms of that if the tiling leaves the spans apart."""
    tokens, columns = x.shape
    rows = weight.shape[0] // 2 if is_gated else weight.shape[0]
    span = span_of(columns, splits)
    terms = 1 if tiling.folds else ceil_div(columns, span)
    if terms > 1:
        out = x.new_empty((terms, tokens, rows), dtype=torch.float32)
    else:
        out = x.new_empty((tokens, rows), dtype=dtype)
    launch(
        matmul_kernel,
        (ceil_div(tokens, tiling.tokens) * ceil_div(weight.shape[0], tiling.rows), terms),
        *(x, weight, bias, out, tokens, rows, columns, span, tiling.ahead),
        TOKENS=tiling.tokens,
        ROWS=tiling.rows,
        DEPTH=tiling.depth,
        EVEN=columns % tiling.depth == span % tiling.depth == 0,
        FOLDS=tiling.folds and span < columns,
        GATED=is_gated,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def head_matmul_kernel(
    x: tl.tensor,  # [tokens, heads, columns]
    weight: tl.tensor,  # [heads, stride, columns]
    out: tl.tensor,  # [tokens, heads, rows]
    tokens: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    row_tile, head = tl.program_id(1), tl.program_id(2)
    pair = token * tl.num_programs(2) + head
    weights = weight + (head * stride + tile_rows(row_tile, rows, ROWS, False)) * columns
    wait_for_inputs(OVERLAPS)
    sums = multiply(weights, x + pair * columns, token < tokens, 0, columns, DEPTH, EVEN)
    store_tile(out + pair * rows, sums, token < tokens, row_tile, rows, False)


def linear_by_head(x: Tensor, matrix: Matrix, rows: int) -> Tensor:
    tokens, heads, columns = x.shape
    out, depth = x.new_empty((tokens, heads, rows)), 128 // x.element_size()
    launch(
        head_matmul_kernel,
        (ceil_div(tokens, 32), ceil_div(rows, 64), heads),
        *(x.contiguous(), matrix.data, out, tokens, matrix.rows // heads, rows, columns),
        TOKENS=32,
        ROWS=64,
        DEPTH=depth,
        EVEN=columns % depth == 0,
    )
    return out
