"""The gated delta rule. A program takes some features through a run's tokens, one by one.

Decodes, drafts and prefills all run the same two compiled kernels, so they have the same bits. A
head's state is [value_size, key_size], and stays in registers for the whole run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.interface import DeltaRule, StateCache, StateRuns
from rollout.kernels.triton.launch import ceil_div, launch, next_power_of_2, wait_for_inputs

CHANNELS = 128  # in one program of the convolution
VALUES = 16  # features, in one program of the recurrence
_INDICES = ["starts", "reads", "writes"]


@triton.jit
def _if_row(row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`mask & (row >= 0)`, which Triton's interpreter cannot take with a scalar."""
    return tl.where(mask, row, -1) >= 0


@triton.jit(do_not_specialize_on_alignment=_INDICES)
def convolve_kernel(
    x: tl.tensor,  # [tokens, WIDTH]
    taps: tl.tensor,
    inputs: tl.tensor,  # [rows, 3, CHANNELS]
    starts: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    out: tl.tensor,  # [tokens, CHANNELS]
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAPS)
    run, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, row = channel < CHANNELS, tl.load(reads + run)
    first = tl.load(taps + channel, inside, 0.0)
    second = tl.load(taps + CHANNELS + channel, inside, 0.0)
    third = tl.load(taps + 2 * CHANNELS + channel, inside, 0.0)
    fourth = tl.load(taps + 3 * CHANNELS + channel, inside, 0.0)
    stored, is_stored = inputs + row * 3 * CHANNELS + channel, _if_row(row, inside)
    oldest = tl.load(stored, is_stored, 0.0)
    older = tl.load(stored + CHANNELS, is_stored, 0.0)
    old = tl.load(stored + 2 * CHANNELS, is_stored, 0.0)
    for token in tl.range(tl.load(starts + run), tl.load(starts + run + 1), num_stages=4):
        new = tl.load(x + token * WIDTH + channel, inside, 0.0).to(tl.float32)
        mixed = oldest * first + older * second + old * third + new * fourth
        tl.store(out + token * CHANNELS + channel, mixed / (1 + tl.exp(-mixed)), inside)
        oldest, older, old = older, old, new
        target = tl.load(writes + token)
        kept, is_kept = inputs + target * 3 * CHANNELS + channel, _if_row(target, inside)
        tl.store(kept, oldest, is_kept)
        tl.store(kept + CHANNELS, older, is_kept)
        tl.store(kept + 2 * CHANNELS, old, is_kept)


@triton.jit(do_not_specialize_on_alignment=_INDICES)
def recur_kernel(
    x: tl.tensor,
    mixed: tl.tensor,  # the convolution's result
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    matrices: tl.tensor,  # [rows, HEADS, VALUE_SIZE, KEY_SIZE]
    starts: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    STATE: tl.constexpr = HEADS * VALUE_SIZE * KEY_SIZE
    wait_for_inputs(OVERLAPS)
    head, run = tl.program_id(1), tl.program_id(2)
    key_feature, feature = tl.arange(0, PADDED), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_key, is_value = key_feature < KEY_SIZE, feature < VALUE_SIZE
    inside = is_value[:, None] & is_key[None, :]
    own = matrices + (head * VALUE_SIZE + feature[:, None]) * KEY_SIZE + key_feature[None, :]
    row = tl.load(reads + run)
    state = tl.load(own + row * STATE, _if_row(row, inside), 0.0)
    rate, step_bias = tl.exp(tl.load(log_rates + head)), tl.load(step_biases + head)
    for token in tl.range(tl.load(starts + run), tl.load(starts + run + 1), num_stages=2):
        channels = mixed + token * (2 * KEYS + HEADS * VALUE_SIZE)
        queries = channels + head // (HEADS // KEY_HEADS) * KEY_SIZE + key_feature
        query, key = tl.load(queries, is_key, 0.0), tl.load(queries + KEYS, is_key, 0.0)
        value = tl.load(channels + 2 * KEYS + head * VALUE_SIZE + feature, is_value, 0.0)
        steps = x + (token + 1) * WIDTH - HEADS + head
        strength = 1 / (1 + tl.exp(-tl.load(steps - HEADS).to(tl.float32)))
        raw = tl.load(steps).to(tl.float32) + step_bias
        softplus = tl.maximum(raw, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw)))
        query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_SIZE)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)

        state *= tl.exp(-rate * softplus)
        change = (value - tl.sum(state * key[None, :], 1)) * strength
        state += change[:, None] * key[None, :]
        result = tl.sum(state * query[None, :], 1).to(out.dtype.element_ty)
        tl.store(out + (token * HEADS + head) * VALUE_SIZE + feature, result, is_value)
        target = tl.load(writes + token)
        tl.store(own + target * STATE, state, _if_row(target, inside))


def gated_delta(x: Tensor, rule: DeltaRule, cache: StateCache, runs: StateRuns) -> Tensor:
    count, channels = len(runs.reads), rule.taps.shape[1]
    indices = runs.starts, runs.reads, runs.writes
    mixed = x.new_empty((len(x), channels), dtype=torch.float32)
    launch(
        convolve_kernel,
        (count, ceil_div(channels, CHANNELS)),
        *(x, rule.taps, cache.inputs, *indices, mixed),
        WIDTH=x.shape[1],
        CHANNELS=channels,
        BLOCK=CHANNELS,
        num_warps=1,
    )
    out = x.new_zeros((len(x), rule.value_heads, rule.value_size))  # a graph's padding stays zero
    launch(
        recur_kernel,
        (ceil_div(rule.value_size, VALUES), rule.value_heads, count),
        *(x, mixed, rule.log_rates, rule.step_biases, cache.matrices, *indices, out),
        WIDTH=x.shape[1],
        HEADS=rule.value_heads,
        KEY_HEADS=rule.key_heads,
        KEY_SIZE=rule.key_size,
        VALUE_SIZE=rule.value_size,
        PADDED=next_power_of_2(rule.key_size),
        BLOCK=VALUES,
        num_warps=1,
    )
    return out
