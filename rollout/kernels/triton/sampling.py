"""Log-probabilities and draws, one program per row. Nothing is sorted or read back to the host.

A cut is found by bisection over the bits of a float, since floats of one sign order as their bits.
After each pass the bounds move on to the nearest values in the row, which saves most passes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.interface import Filters
from rollout.kernels.triton.launch import launch

LARGEST_BLOCK = 4096


@triton.jit
def _load(
    row: tl.tensor, start: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    ids = start + tl.arange(0, BLOCK)
    return tl.load(row + ids, ids < VOCABULARY, -float("inf"))


@triton.jit
def _largest(row: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    peaks = tl.full([BLOCK], -float("inf"), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        peaks = tl.maximum(peaks, _load(row, start, VOCABULARY, BLOCK))
    return tl.max(peaks, 0)


@triton.jit
def log_softmax_kernel(
    logits: tl.tensor, temperatures: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * VOCABULARY
    peak, scale = _largest(row, VOCABULARY, BLOCK), 1 / tl.load(temperatures + tl.program_id(0))
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        sums += tl.exp((_load(row, start, VOCABULARY, BLOCK) - peak) * scale)
    shift = tl.log(tl.sum(sums, 0))
    for start in range(0, VOCABULARY, BLOCK):
        ids, values = start + tl.arange(0, BLOCK), _load(row, start, VOCABULARY, BLOCK)
        tl.store(row + ids, (values - peak) * scale - shift, ids < VOCABULARY)


@triton.jit
def _mass(
    row: tl.tensor, floor: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The probability of the tokens at or above `floor`."""
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        values = _load(row, start, VOCABULARY, BLOCK)
        sums += tl.where(values >= floor, tl.exp(values), 0.0)
    return tl.sum(sums.to(tl.float64), 0)


@triton.jit
def _depth(logprob: tl.tensor) -> tl.tensor:
    return logprob.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _highest_floor(
    row: tl.tensor,
    peak: tl.tensor,
    floor: tl.tensor,
    wanted: tl.tensor,
    COUNT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """From `floor` up, the highest that keeps the `wanted` probability, or with COUNT, number."""
    top, bottom = _depth(peak), _depth(floor)
    while top < bottom:
        cut = -(top + (bottom - top) // 2).to(tl.float32, bitcast=True)
        sums = tl.zeros([BLOCK], tl.float32)
        last_kept, first_left = sums, sums - float("inf")
        for start in range(0, VOCABULARY, BLOCK):
            values = _load(row, start, VOCABULARY, BLOCK)
            sums += tl.where(values >= cut, 1.0 if COUNT else tl.exp(values), 0.0)
            last_kept = tl.minimum(last_kept, tl.where(values >= cut, values, 0.0))
            first_left = tl.maximum(first_left, tl.where(values < cut, values, -float("inf")))
        if tl.sum(sums.to(tl.float64), 0) >= wanted:
            bottom = _depth(tl.min(last_kept, 0))
        else:
            top = _depth(tl.max(first_left, 0))
    return -bottom.to(tl.float32, bitcast=True)


@triton.jit
def sample_kernel(
    logprobs: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    floors: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = logprobs + index.to(tl.int64) * VOCABULARY
    top_k, top_p, min_p = tl.load(top_ks + index), tl.load(top_ps + index), tl.load(min_ps + index)
    floor, target = tl.full([], -float("inf"), tl.float32), tl.full([], 0, tl.float64)
    peak = floor
    if (top_k < VOCABULARY) | (top_p < 1) | (min_p > 0):
        peak = _largest(row, VOCABULARY, BLOCK)
    if top_k == 1:  # with a target of 0, the first of the best
        floor = peak
    else:
        if top_k < VOCABULARY:
            floor = _highest_floor(row, peak, floor, top_k.to(tl.float64), True, VOCABULARY, BLOCK)
        if top_p < 1:
            wanted = tl.maximum(top_p * _mass(row, floor, VOCABULARY, BLOCK), 1e-30)
            floor = _highest_floor(row, peak, floor, wanted, False, VOCABULARY, BLOCK)
        if min_p > 0:
            floor = tl.maximum(floor, (peak + tl.log(min_p)).to(tl.float32))
        target = tl.load(uniforms + index) * _mass(row, floor, VOCABULARY, BLOCK)

    # The block in which the target falls, then the token. If rounding leaves some of the target
    # over, the last kept token takes it.
    block, within = tl.full([], 0, tl.int32), target
    for start in range(0, VOCABULARY, BLOCK):
        values = _load(row, start, VOCABULARY, BLOCK)
        mass = tl.sum(tl.where(values >= floor, tl.exp(values), 0.0).to(tl.float64), 0)
        is_reached = (target >= 0) & (mass > 0)
        block, within = tl.where(is_reached, start, block), tl.where(is_reached, target, within)
        target -= mass
    values, ids = _load(row, block, VOCABULARY, BLOCK), block + tl.arange(0, BLOCK)
    weights = tl.where(values >= floor, tl.exp(values), 0.0).to(tl.float64)
    first_past = tl.min(
        tl.where((weights > 0) & (tl.cumsum(weights, 0) > within), ids, VOCABULARY), 0
    )
    token = tl.minimum(first_past, tl.max(tl.where(weights > 0, ids, 0), 0))
    tl.store(tokens + index, token.to(tl.int64))
    tl.store(floors + index, floor)


def _shape(rows: Tensor) -> dict[str, int]:
    block = min(triton.next_power_of_2(rows.shape[1]), LARGEST_BLOCK)
    return {"VOCABULARY": rows.shape[1], "BLOCK": block, "num_warps": max(block // 128, 1)}


def log_softmax(logits: Tensor, temperatures: Tensor) -> Tensor:
    launch(log_softmax_kernel, (len(logits),), logits, temperatures, **_shape(logits))
    return logits


def sample(logprobs: Tensor, filters: Filters) -> tuple[Tensor, Tensor]:
    rows = len(logprobs)
    tokens, floors = logprobs.new_empty(rows, dtype=torch.int64), logprobs.new_empty(rows)
    given = (filters.top_k, filters.top_p, filters.min_p, filters.uniform)
    launch(sample_kernel, (rows,), logprobs, *given, tokens, floors, **_shape(logprobs))
    return tokens, floors
