"""Sums whose order is fixed by the source, so that every specialisation gives the same bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.triton.launch import ceil_div, launch, wait_for_inputs

BLOCK = 512


@triton.jit
def pairwise_sum(x: tl.tensor) -> tl.tensor:
    """[rows, width] to [rows, 1], as a binary tree.

    The order of `tl.sum` follows the way that the compiler spreads a tensor over threads, which
    depends on the dtypes that a kernel loads.
    """
    for _ in tl.static_range(16):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]), 2)
    return x


@triton.jit
def load_terms(
    first: tl.tensor, stride: tl.tensor, inside: tl.tensor, TERMS: tl.constexpr
) -> tl.tensor:
    """The float32 sum of the terms at `first`, `first + stride` and so on, in that order."""
    total = tl.load(first, inside, 0.0).to(tl.float32)
    for _ in tl.static_range(1, TERMS):
        first += stride
        total += tl.load(first, inside, 0.0).to(tl.float32)
    return total


def term_layout(x: Tensor, dimensions: int = 2) -> tuple[int, int]:
    """The number of terms in `x` and their stride, where their sum has so many `dimensions`."""
    return (x.shape[0], x.stride(0)) if x.dim() > dimensions else (1, 0)


@triton.jit
def add_terms_kernel(
    terms: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAPS)
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = load_terms(terms + places, size, places < size, TERMS)
    tl.store(out + places, total.to(out.dtype.element_ty), places < size)


def add_terms(x: Tensor, dtype: torch.dtype) -> Tensor:
    """[terms, tokens, width] to [tokens, width]. A matrix is left as it is."""
    if x.dim() == 2:
        return x
    out = x.new_empty(x.shape[1:], dtype=dtype)
    size = out.numel()
    launch(add_terms_kernel, (ceil_div(size, BLOCK),), x, out, size, TERMS=len(x), BLOCK=BLOCK)
    return out
