"""Log-probabilities and draws. Nothing is sorted or read back to the host.

A first kernel sums up each block of a row, with the whole GPU at work even for one row. A draw
without filters then needs only those summaries and one block, and no log-probabilities are written.

A filter's cut is found by bisection over the bits of a float, since floats of one sign order as
their bits. After each pass the bounds move on to the nearest values in the row, which saves most
passes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.interface import Filters, Sampled
from rollout.kernels.triton.launch import ceil_div, launch, next_power_of_2, wait_for_inputs
from rollout.kernels.triton.sums import pairwise_sum

LARGEST_BLOCK = 4096


@triton.jit
def _load(
    row: tl.tensor, start: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    ids = start + tl.arange(0, BLOCK)
    return tl.load(row + ids, ids < VOCABULARY, -float("inf"))


@triton.jit
def summarise_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    summaries: tl.tensor,  # [rows, BLOCKS, 2]: a block's largest logit, and its mass relative to it
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAPS)
    index, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    values = _load(logits + index * VOCABULARY, block * BLOCK, VOCABULARY, BLOCK)
    peak, scale = tl.max(values), 1 / tl.load(temperatures + index)
    weights = tl.exp((values - tl.where(peak == -float("inf"), 0.0, peak)) * scale)
    summary = summaries + (index * BLOCKS + block) * 2
    tl.store(summary, peak)
    tl.store(summary + 1, tl.sum(weights))


@triton.jit
def _read_summaries(
    summaries: tl.tensor,
    temperatures: tl.tensor,
    index: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Each block's largest logit and its weight, and the row's normaliser for `_normalise`."""
    blocks = tl.arange(0, BLOCKS)
    summary, inside = summaries + (index * BLOCKS + blocks) * 2, blocks * BLOCK < VOCABULARY
    peaks = tl.load(summary, inside, -float("inf"))
    peak, scale = tl.max(peaks), 1 / tl.load(temperatures + index)
    weights = tl.load(summary + 1, inside, 0.0) * tl.exp((peaks - peak) * scale)
    return peaks, weights, (peak, scale, tl.log(tl.sum(pairwise_sum(weights[None, :]))))


@triton.jit
def _normalise(logits: tl.tensor, normaliser: tl.tuple) -> tl.tensor:
    peak, scale, shift = normaliser
    return (logits - peak) * scale - shift


@triton.jit
def log_softmax_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    summaries: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAPS)
    index, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    _, _, normaliser = _read_summaries(summaries, temperatures, index, VOCABULARY, BLOCK, BLOCKS)
    row, ids = logits + index * VOCABULARY, start + tl.arange(0, BLOCK)
    logprobs = _normalise(_load(row, start, VOCABULARY, BLOCK), normaliser)
    tl.store(row + ids, logprobs, ids < VOCABULARY)


@triton.jit
def _kept_masses(
    row: tl.tensor,
    normaliser: tl.tuple,
    threshold: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """[BLOCKS]: the probability of each block's tokens at or above `threshold`."""
    masses = tl.zeros([BLOCKS], tl.float64)
    for start in range(0, VOCABULARY, BLOCK):
        values = _normalise(_load(row, start, VOCABULARY, BLOCK), normaliser)
        mass = tl.sum(tl.where(values >= threshold, tl.exp(values), 0.0).to(tl.float64))
        masses = tl.where(tl.arange(0, BLOCKS) * BLOCK == start, mass, masses)
    return masses


@triton.jit
def _depth(logprob: tl.tensor) -> tl.tensor:
    return logprob.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _highest_threshold(
    row: tl.tensor,
    normaliser: tl.tuple,
    lowest: tl.tensor,
    highest: tl.tensor,
    wanted: tl.tensor,
    COUNT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Bisect for the largest threshold whose kept tokens reach `wanted`: a mass, or a COUNT."""
    top, bottom = _depth(highest), _depth(lowest)
    while top < bottom:
        cut = -(top + (bottom - top) // 2).to(tl.float32, bitcast=True)
        sums = tl.zeros([BLOCK], tl.float32)
        last_kept, first_left = sums, sums - float("inf")
        for start in range(0, VOCABULARY, BLOCK):
            values = _normalise(_load(row, start, VOCABULARY, BLOCK), normaliser)
            sums += tl.where(values >= cut, 1.0 if COUNT else tl.exp(values), 0.0)
            last_kept = tl.minimum(last_kept, tl.where(values >= cut, values, 0.0))
            first_left = tl.maximum(first_left, tl.where(values < cut, values, -float("inf")))
        if tl.sum(sums.to(tl.float64), 0) >= wanted:
            bottom = _depth(tl.min(last_kept, 0))
        else:
            top = _depth(tl.max(first_left, 0))
    return -bottom.to(tl.float32, bitcast=True)


@triton.jit
def _invert(masses: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    """The index at which the masses pass this fraction of their sum, and the fraction of its own.

    If rounding leaves something over, the last index with any mass takes it.
    """
    indices, target = tl.arange(0, masses.shape[0]), fraction * tl.sum(masses)
    is_past = (masses > 0) & (tl.cumsum(masses, 0) > target)
    first_past = tl.min(tl.where(is_past, indices, masses.shape[0]))
    index = tl.minimum(first_past, tl.max(tl.where(masses > 0, indices, 0)))
    left = target - tl.sum(tl.where(indices < index, masses, 0.0))
    return index, left / tl.sum(tl.where(indices == index, masses, 0.0))


@triton.jit
def sample_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    summaries: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    thresholds: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAPS)
    index = tl.program_id(0).to(tl.int64)
    row, uniform = logits + index * VOCABULARY, tl.load(uniforms + index)
    top_k, top_p, min_p = tl.load(top_ks + index), tl.load(top_ps + index), tl.load(min_ps + index)
    peaks, weights, normaliser = _read_summaries(
        summaries, temperatures, index, VOCABULARY, BLOCK, BLOCKS
    )
    peaks = _normalise(peaks, normaliser)
    best, threshold = tl.max(peaks), tl.full([], -float("inf"), tl.float32)
    masses = weights.to(tl.float64) * tl.exp(best).to(tl.float64)
    if top_k == 1:  # the first of the best
        threshold, uniform = best, uniform * 0
        masses = (peaks >= best).to(tl.float64)
    elif (top_k < VOCABULARY) | (top_p < 1) | (min_p > 0):
        if top_k < VOCABULARY:
            threshold = _highest_threshold(
                row, normaliser, threshold, best, top_k.to(tl.float64), True, VOCABULARY, BLOCK
            )
            masses = _kept_masses(row, normaliser, threshold, VOCABULARY, BLOCK, BLOCKS)
        if top_p < 1:
            wanted = tl.maximum(top_p * tl.sum(masses), 1e-30)
            threshold = _highest_threshold(
                row, normaliser, threshold, best, wanted, False, VOCABULARY, BLOCK
            )
        if min_p > 0:
            threshold = tl.maximum(threshold, (best + tl.log(min_p)).to(tl.float32))
        if (top_p < 1) | (min_p > 0):
            masses = _kept_masses(row, normaliser, threshold, VOCABULARY, BLOCK, BLOCKS)

    block, within = _invert(masses, uniform)
    values = _normalise(_load(row, block * BLOCK, VOCABULARY, BLOCK), normaliser)
    offset, _ = _invert(tl.where(values >= threshold, tl.exp(values), 0.0).to(tl.float64), within)
    token = block * BLOCK + offset
    tl.store(tokens + index, token.to(tl.int64))
    tl.store(logprobs + index, _normalise(tl.load(row + token), normaliser))
    tl.store(thresholds + index, threshold)


def _summarise(logits: Tensor, temperatures: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """The summaries, and the constants of every kernel here."""
    rows, vocabulary = logits.shape
    block = min(next_power_of_2(vocabulary), LARGEST_BLOCK)
    blocks = ceil_div(vocabulary, block)
    shape: dict[str, Any] = {
        "VOCABULARY": vocabulary,
        "BLOCK": block,
        "BLOCKS": next_power_of_2(blocks),
    }
    summaries = logits.new_empty((rows, shape["BLOCKS"], 2))
    launch(summarise_kernel, (rows, blocks), logits, temperatures, summaries, **shape)
    return summaries, shape


def _normalise_in_place(
    logits: Tensor, temperatures: Tensor, summaries: Tensor, shape: dict[str, Any]
) -> None:
    grid = (len(logits), ceil_div(shape["VOCABULARY"], shape["BLOCK"]))
    launch(log_softmax_kernel, grid, logits, temperatures, summaries, **shape)


def log_softmax(logits: Tensor, temperatures: Tensor) -> Tensor:
    _normalise_in_place(logits, temperatures, *_summarise(logits, temperatures))
    return logits


def sample(
    logits: Tensor, temperatures: Tensor, filters: Filters, leaves_table: bool = False
) -> Sampled:
    rows, (summaries, shape) = len(logits), _summarise(logits, temperatures)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    drawn = Sampled(tokens, logits.new_empty(rows), logits.new_empty(rows))
    launch(
        sample_kernel,
        (rows,),
        *(logits, temperatures, summaries),
        *(filters.top_k, filters.top_p, filters.min_p, filters.uniform),
        *(drawn.tokens, drawn.logprobs, drawn.thresholds),
        **shape,
        num_warps=max(shape["BLOCK"] // 512, 1),
    )
    if leaves_table:
        _normalise_in_place(logits, temperatures, summaries, shape)
    return drawn
