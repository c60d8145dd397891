"""A matrix product with one tiling for every batch size, so that a row's bits never change."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.triton.launch import launch

TOKENS, ROWS, DEPTH = 64, 64, 64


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
    sums = tl.zeros([TOKENS, ROWS], tl.float32)
    for start in range(0, columns, DEPTH):
        column = start + tl.arange(0, DEPTH)
        left = tl.load(x + token[:, None] * columns + column, is_token & (column < columns), 0.0)
        places = row[None, :] * columns + column[:, None]
        right = tl.load(weight + places, is_row & (column < columns)[:, None], 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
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
