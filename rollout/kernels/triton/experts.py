"""A mixture of experts in four launches after the router's GEMM, with nothing read back.

A pair is a token and one of its experts, numbered `choice * tokens + token`. The pairs are grouped
into tiles of one expert each, and both GEMMs take a tile at a time. The grids cover the most
tiles that any routing could need, so they suit a graph; spare programs end at once. The second
GEMM scales each pair by its gate value, and so leaves one term of the result for each choice.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.interface import ExpertWeights, RouterWeights, Routing
from rollout.kernels.triton.activation import constants_of
from rollout.kernels.triton.launch import ceil_div, launch, next_power_of_2, wait_for_inputs
from rollout.kernels.triton.matmul import multiply, store_tile, tile_rows
from rollout.kernels.triton.sums import load_terms, pairwise_sum, term_layout
from rollout.kernels.triton.tiles import GemmTiling

GROUPING_BLOCK = 1024  # pairs that a program looks at in one go


@triton.jit
def _best(merits: tl.tensor, is_free: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """The highest merit among the free ones, and the lowest of their numbers that has it."""
    best = tl.max(tl.where(is_free, merits, -float("inf")))
    return best, tl.min(tl.where(is_free & (merits == best), numbers, 2**30))


@triton.jit
def _in_best_groups(
    ranked: tl.tensor, groups: tl.tensor, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    """A group is as good as its best two experts together."""
    experts, merits = tl.arange(0, ranked.shape[1])[None, :], tl.zeros_like(ranked)
    for group in range(GROUPS):
        best, winner = _best(ranked, groups == group, experts)
        second, winner = _best(ranked, (groups == group) & (experts != winner), experts)
        merits = tl.where(groups == group, best + second, merits)
    is_left_out = groups < GROUPS
    for _ in range(KEPT):
        best, winner = _best(merits, is_left_out, groups)
        is_left_out &= groups != winner
    return ~is_left_out


@triton.jit(do_not_specialize=["term_stride"])
def route_kernel(
    logits: tl.tensor,  # [TERMS, tokens, EXPERTS]
    corrections: tl.tensor,  # [EXPERTS] for sigmoid routing, or else None
    chosen: tl.tensor,  # [CHOICES, tokens]
    gates: tl.tensor,
    term_stride: tl.tensor,
    TERMS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    CHOICES: tl.constexpr,
    NORMALISES: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    SCALE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAPS)
    token, experts = tl.program_id(0), tl.arange(0, PADDED)[None, :]
    is_expert = experts < EXPERTS
    scores = load_terms(logits + token * EXPERTS + experts, term_stride, is_expert, TERMS)
    if corrections is not None:
        weights = tl.where(is_expert, 1 / (1 + tl.exp(-scores)), 0.0)
        scores = weights + tl.load(corrections + experts, is_expert, 0.0)
    # Even a row of NaNs must choose real and distinct experts. Its gate values stay NaN.
    ranked = tl.where(is_expert & (scores == scores), scores, -float("inf"))
    if corrections is None:
        weights = tl.where(is_expert, tl.exp(scores - tl.max(ranked)), 0.0)
    if KEPT < GROUPS:
        is_expert &= _in_best_groups(ranked, experts // (EXPERTS // GROUPS), GROUPS, KEPT)
    choices = tl.full([1, PADDED], CHOICES, tl.int32)  # each expert's place among the best
    for choice in range(CHOICES):
        winner = _best(ranked, is_expert & (choices == CHOICES), experts)[1]
        choices = tl.where(experts == winner, choice, choices)
    is_chosen = choices < CHOICES
    total = pairwise_sum(tl.where(is_chosen, weights, 0.0) if NORMALISES else weights)
    if corrections is None:
        weights /= total
    else:
        weights = (weights / (total + 1e-20) if NORMALISES else weights) * SCALE
    pairs = choices * tl.num_programs(0) + token
    tl.store(chosen + pairs, experts, is_chosen)
    tl.store(gates + pairs, weights, is_chosen)


def route(logits: Tensor, router: RouterWeights) -> Routing:
    tokens, experts = logits.shape[-2:]
    per_token, sigmoid = router.spec.per_token, router.spec.sigmoid
    terms, term_stride = term_layout(logits)
    chosen = logits.new_empty((per_token, tokens), dtype=torch.int32)
    gates = logits.new_empty((per_token, tokens))
    launch(
        route_kernel,
        (tokens,),
        *(logits, router.corrections, chosen, gates, term_stride),
        TERMS=terms,
        EXPERTS=experts,
        PADDED=next_power_of_2(experts),
        CHOICES=per_token,
        NORMALISES=router.spec.normalises,
        GROUPS=sigmoid.n_group if sigmoid else 1,
        KEPT=sigmoid.topk_group if sigmoid else 1,
        SCALE=sigmoid.routed_scaling_factor if sigmoid else 1.0,
        num_warps=1,
    )
    return Routing(chosen.T, gates.T)


@triton.jit(do_not_specialize=["pairs", "most_tiles"])
def group_kernel(
    chosen: tl.tensor,  # [pairs]
    members: tl.tensor,  # [most_tiles, TOKENS]: each tile's pairs, and then -1
    tile_experts: tl.tensor,  # [most_tiles]: each tile's expert, or -1 if it is spare
    pairs: tl.tensor,
    most_tiles: tl.tensor,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A program for each expert. Each scans all (token, expert) pairs, so none has to wait."""
    wait_for_inputs(OVERLAPS)
    expert, experts, block = tl.program_id(0), tl.arange(0, PADDED), tl.arange(0, BLOCK)
    counts = tl.zeros([PADDED], tl.int32)
    for start in range(0, pairs, BLOCK):
        inside = start + block < pairs
        counts += tl.histogram(tl.load(chosen + start + block, inside, 0), PADDED, inside)
    tiles = tl.cdiv(counts, TOKENS)
    if expert == 0:
        for start in range(tl.sum(tiles), most_tiles, BLOCK):
            tl.store(tile_experts + start + block, -1, start + block < most_tiles)

    place = tl.sum(tl.where(experts < expert, tiles, 0)) * TOKENS
    for start in range(0, pairs, BLOCK):
        is_own = tl.load(chosen + start + block, start + block < pairs, -1) == expert
        places = place + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(members + places, start + block, is_own)
        tl.store(tile_experts + places // TOKENS, expert, is_own & (places % TOKENS == 0))
        place += tl.sum(is_own.to(tl.int32))
    padding = place + tl.arange(0, TOKENS)
    tl.store(members + padding, -1, padding < tl.cdiv(place, TOKENS) * TOKENS)


@triton.jit(do_not_specialize=["inputs"])
def expert_matmul_kernel(
    x: tl.tensor,  # [inputs, columns]: a row for each token, or for each pair
    weight: tl.tensor,  # [experts, stride, columns]
    biases: tl.tensor,  # [experts, rows of the weight], or None
    members: tl.tensor,
    tile_experts: tl.tensor,
    gates: tl.tensor,  # [pairs] for the second GEMM; None for the first, which is gated
    out: tl.tensor,  # [pairs, rows]
    inputs: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    GATED: tl.constexpr = gates is None
    row_tiles = tl.cdiv(2 * rows if GATED else rows, ROWS)
    tile, row_tile = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles
    wait_for_inputs(OVERLAPS)
    expert = tl.load(tile_experts + tile)
    pair = tl.load(members + tile * TOKENS + tl.arange(0, TOKENS))
    if expert >= 0:
        is_pair = pair >= 0
        row = tile_rows(row_tile, rows, ROWS, GATED)
        weights = weight + (expert * stride + row) * columns
        own = x + (pair % inputs).to(tl.int64) * columns
        sums = multiply(weights, own, is_pair, 0, columns, DEPTH, EVEN)
        if biases is not None:
            sums += tl.load(biases + expert * (2 * rows if GATED else rows) + row)[:, None]
        if not GATED:
            sums *= tl.load(gates + pair, is_pair, 0.0)[None, :]
        outputs = out + pair.to(tl.int64) * rows
        store_tile(outputs, sums, is_pair, row_tile, rows, GATED, KIND, ALPHA, LIMIT)


def mix(x: Tensor, weights: ExpertWeights, routing: Routing, tiling: GemmTiling) -> Tensor:
    """The experts' weighted outputs, not yet summed: [choices, tokens, hidden]."""
    chosen, gates = routing.experts.T.contiguous(), routing.gates.T.contiguous()
    pairs, hidden = chosen.numel(), x.shape[1]
    most_tiles = min(pairs, pairs // tiling.tokens + weights.count)
    members = chosen.new_empty((most_tiles, tiling.tokens))
    tile_experts = chosen.new_empty(most_tiles)
    block = GROUPING_BLOCK if pairs > GROUPING_BLOCK // 8 else GROUPING_BLOCK // 8
    launch(
        group_kernel,
        (weights.count,),
        *(chosen, members, tile_experts, pairs, most_tiles),
        PADDED=max(next_power_of_2(weights.count), 32),
        TOKENS=tiling.tokens,
        BLOCK=block,
        num_warps=ceil_div(block, 128),
    )
    first_biases, second_biases = weights.biases or (None, None)
    for matrix, biases, rows, scales in (
        (weights.gate_up, first_biases, weights.inner, None),
        (weights.down, second_biases, hidden, gates),
    ):
        out = x.new_empty((pairs, rows))
        row_tiles = ceil_div(2 * rows if scales is None else rows, tiling.rows)
        launch(
            expert_matmul_kernel,
            (most_tiles * row_tiles,),
            *(x, matrix.data, biases, members, tile_experts, scales, out),
            *(len(x), matrix.rows // weights.count, rows, matrix.columns),
            **constants_of(weights.activation),
            TOKENS=tiling.tokens,
            ROWS=tiling.rows,
            DEPTH=tiling.depth,
            EVEN=matrix.columns % tiling.depth == 0,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        x = out
    return x.view(*chosen.shape, hidden)
