"""A matrix product with one tiling for every batch size, so that a row's bits never change."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.interface import Matrix
from rollout.kernels.triton.attention import segment_of
from rollout.kernels.triton.launch import launch

TOKENS, ROWS, DEPTH = 64, 64, 64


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


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    tokens, (rows, columns) = len(x), weight.shape
    out = x.new_empty((tokens, rows), dtype=dtype)
    grid = (triton.cdiv(tokens, TOKENS), triton.cdiv(rows, ROWS))
    tile = {"TOKENS": TOKENS, "ROWS": ROWS, "DEPTH": DEPTH}
    launch(matmul_kernel, grid, x, weight, bias, out, tokens, rows, columns, **tile, num_stages=4)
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
    groups, out, tokens = len(starts) - 1, x.new_empty((len(x), rows)), 32  # experts get few each
    grid = (len(x) // tokens + groups, triton.cdiv(rows, ROWS))
    sizes = (groups, matrix.rows // groups, rows, matrix.columns)
    tile = {"ROWS": ROWS, "DEPTH": DEPTH}
    launch(grouped_matmul_kernel, grid, x, matrix.data, starts, out, *sizes, **tile, TOKENS=tokens)
    return out
