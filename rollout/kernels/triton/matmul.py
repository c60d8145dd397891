"""Matrix products in which a row's bits do not depend on the batch.

One program owns each output and adds its columns in order, with the same instruction in every
tiling. cuBLAS, in contrast, splits the columns when the batch is small.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.interface import Matrix
from rollout.kernels.triton.attention import segment_of
from rollout.kernels.triton.launch import launch


class Tiling(NamedTuple):
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int


@triton.jit
def _product(
    lefts: tl.tensor,  # [TOKENS, 1], where each token begins
    rights: tl.tensor,  # [1, ROWS], where each row of the weight begins
    is_token: tl.tensor,
    is_row: tl.tensor,
    columns: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([lefts.shape[0], rights.shape[1]], tl.float32)
    for start in range(0, columns, DEPTH):
        column = start + tl.arange(0, DEPTH)
        left = tl.load(lefts + column, is_token & (column < columns), 0.0)
        right = tl.load(rights + column[:, None], is_row & (column < columns)[:, None], 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["tokens"])
def matmul_kernel(
    x: tl.tensor,  # [tokens, columns]
    weight: tl.tensor,  # [rows, columns]
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Neighbouring programs share a tile of the weight, which is then read from memory once.
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_token, is_row = (token < tokens)[:, None], (row < rows)[None, :]
    own = weight + row[None, :] * columns
    sums = _product(x + token[:, None] * columns, own, is_token, is_row, columns, DEPTH)
    if bias is not None:
        sums += tl.load(bias + row[None, :], is_row, 0.0).to(tl.float32)
    tl.store(out + token[:, None] * rows + row, sums.to(out.dtype.element_ty), is_token & is_row)


def choose_tiling(tokens: int, rows: int, item_size: int) -> Tiling:
    """The largest tiles of which there are enough to fill a GPU."""
    # Other tiles of float32 would overflow shared memory, and a router has too few rows to gain.
    if item_size > 2 or rows < 128:
        return Tiling(64, 64, 64, 4, 4)
    if tokens > 64 and triton.cdiv(tokens, 128) * triton.cdiv(rows, 128) >= 192:
        return Tiling(128, 128, 64, 8, 3)
    if triton.cdiv(tokens, 64) * triton.cdiv(rows, 128) >= 128:
        return Tiling(64, 128, 64, 4, 4)
    return Tiling(64, 32, 128, 4, 4)


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    tokens, (rows, columns) = len(x), weight.shape
    out = x.new_empty((tokens, rows), dtype=dtype)
    tiling = choose_tiling(tokens, rows, x.element_size())
    launch(
        matmul_kernel,
        (triton.cdiv(tokens, tiling.tokens), triton.cdiv(rows, tiling.rows)),
        *(x, weight, bias, out, tokens, rows, columns),
        TOKENS=tiling.tokens,
        ROWS=tiling.rows,
        DEPTH=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


@triton.jit(do_not_specialize=["groups"])
def grouped_matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,  # [groups, stride, columns]
    starts: tl.tensor,
    out: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    group = segment_of(tl.program_id(0), starts, groups, 1, TOKENS)
    start, end = tl.load(starts + group), tl.load(starts + group + 1)
    first = start + (tl.program_id(0) - start // TOKENS - group) * TOKENS
    if first >= end:
        return
    token, row = first + tl.arange(0, TOKENS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    is_token, is_row = (token < end)[:, None], (row < rows)[None, :]
    own = weight + (group.to(tl.int64) * stride + row[None, :]) * columns
    sums = _product(x + token[:, None] * columns, own, is_token, is_row, columns, DEPTH)
    tl.store(out + token[:, None] * rows + row, sums.to(out.dtype.element_ty), is_token & is_row)


def grouped_matmul(x: Tensor, matrix: Matrix, starts: Tensor, rows: int) -> Tensor:
    groups, out = len(starts) - 1, x.new_empty((len(x), rows))
    tile = {"TOKENS": 32, "ROWS": 64, "DEPTH": 64}  # experts get few tokens each
    grid = (len(x) // tile["TOKENS"] + groups, triton.cdiv(rows, tile["ROWS"]))
    sizes = (groups, matrix.rows // groups, rows, matrix.columns)
    launch(grouped_matmul_kernel, grid, x, matrix.data, starts, out, *sizes, **tile)
    return out
