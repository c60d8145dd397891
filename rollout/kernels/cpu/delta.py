"""The gated delta rule. One thread takes a channel, or a head, through a run's tokens in order.

A head's state is [panels, key_size, PANEL], since the values' features are independent. A panel
then streams in from memory once, and is updated while it is still in the core's cache.
"""

from typing import Any

import numpy as np
from numba import prange
from numpy import ndarray

from rollout.kernels.cpu.jit import allocating_helper, helper, kernel
from rollout.kernels.cpu.rowwise import over_one_plus_exp_minus
from rollout.kernels.cpu.vector import (
    LANES,
    PANEL,
    claim,
    fma,
    load_panel,
    load_up_to,
    prefetch,
    splat,
    splat_panel,
    store,
    store_up_to,
    total,
)

CHANNELS = 32 * LANES  # in one task of the convolution


@helper
def _convolve_channels(run: int, first: int, args: Any) -> None:
    x, taps, inputs, starts, reads, writes, out = args
    channels, row = taps.shape[1], reads[run]
    for offset in range(first, min(first + CHANNELS, channels), LANES):
        oldest = older = old = splat(0.0)
        if row >= 0:
            oldest = load_up_to(inputs[row, 0], offset, 0.0)
            older = load_up_to(inputs[row, 1], offset, 0.0)
            old = load_up_to(inputs[row, 2], offset, 0.0)
        for token in range(starts[run], starts[run + 1]):
            new = load_up_to(x[token, :channels], offset, 0.0)
            mixed = oldest * load_up_to(taps[0], offset, 0.0)
            mixed = fma(older, load_up_to(taps[1], offset, 0.0), mixed)
            mixed = fma(old, load_up_to(taps[2], offset, 0.0), mixed)
            mixed = fma(new, load_up_to(taps[3], offset, 0.0), mixed)
            store_up_to(out[token], offset, over_one_plus_exp_minus(mixed, mixed))
            oldest, older, old = older, old, new
            if writes[token] >= 0:
                store_up_to(inputs[writes[token], 0], offset, oldest)
                store_up_to(inputs[writes[token], 1], offset, older)
                store_up_to(inputs[writes[token], 2], offset, old)


@kernel
def convolve(x: ndarray, taps: ndarray, inputs: ndarray, runs: Any, out: ndarray) -> None:
    starts, reads, writes = runs
    count = len(reads)
    # Every thread gets channels of every run, so that a prefill among decodes is shared out.
    for task in prange((taps.shape[1] + CHANNELS - 1) // CHANNELS * count):
        block, run = divmod(np.int64(task), count)
        _convolve_channels(run, block * CHANNELS, (x, taps, inputs, starts, reads, writes, out))


@helper
def _dot(left: ndarray, right: ndarray) -> float:
    sums = splat(0.0)
    for offset in range(0, len(left), LANES):
        sums = fma(load_up_to(left, offset, 0.0), load_up_to(right, offset, 0.0), sums)
    return total(sums)


@helper
def _step(source: ndarray, target: ndarray, query: ndarray, key: ndarray, args: Any) -> None:
    """`values` become the output. `source` and `target` may be the same state."""
    values, decay, strength = args
    to_key = 1 / np.sqrt(_dot(key, key) + 1e-6)  # what gives it a length of 1
    to_query = 1 / np.sqrt((_dot(query, query) + 1e-6) * len(key))
    overlap = splat_panel(_dot(query, key) * to_query)
    size, decays = len(key) * PANEL, splat_panel(decay)
    for panel in range(len(source)):
        first = panel * size
        by_key = by_query = splat_panel(0.0)
        for index in range(len(key)):
            row = load_panel(source, first + index * PANEL)
            by_key = fma(splat_panel(key[index]), row, by_key)
            by_query = fma(splat_panel(query[index]), row, by_query)
        missing = load_panel(values, panel * PANEL) - by_key * splat_panel(decay * to_key)
        change = missing * splat_panel(strength * to_key)
        store(values, panel * PANEL, fma(overlap, change, by_query * splat_panel(decay * to_query)))
        for index in range(len(key)):
            place = first + index * PANEL
            for line in range(0, PANEL, LANES):
                prefetch(source, place + size + line)
            decayed = load_panel(source, place) * decays
            store(target, place, fma(splat_panel(key[index]), change, decayed))


@helper
def _recur_head(run: int, head: int, args: Any, scratch: ndarray, values: ndarray) -> None:
    x, mixed, log_rates, step_biases, matrices, starts, reads, writes, out = args
    _, heads, value_size = out.shape
    key_size = matrices.shape[3]
    keys = (mixed.shape[1] - heads * value_size) // 2
    first_key = head // (heads * key_size // keys) * key_size
    first_value = 2 * keys + head * value_size
    state = scratch
    if reads[run] >= 0:
        state = matrices[reads[run], head]
    elif starts[run] < starts[run + 1]:
        for place in range(0, scratch.size, LANES):
            store(scratch, place, splat(0.0))
    for token in range(starts[run], starts[run + 1]):
        strength = 1 / (1 + np.exp(-np.float64(x[token, head - 2 * heads])))
        raw = np.float64(x[token, head - heads]) + step_biases[head]
        softplus = max(raw, 0.0) + np.log1p(np.exp(-abs(raw)))
        decay = np.exp(-np.exp(np.float64(log_rates[head])) * softplus)
        for index in range(len(values)):
            values[index] = mixed[token, first_value + index] if index < value_size else 0
        query = mixed[token, first_key : first_key + key_size]
        key = mixed[token, keys + first_key : keys + first_key + key_size]
        target = matrices[writes[token], head] if writes[token] >= 0 else scratch
        _step(state, target, query, key, (values, decay, strength))
        state = target
        for index in range(value_size):
            out[token, head, index] = values[index]


@allocating_helper
def _recur_heads(taken: ndarray, args: Any) -> None:
    matrices, reads = args[4], args[6]
    heads, panels, key_size = matrices.shape[1:4]
    scratch = np.empty((panels, key_size, PANEL), np.float32)
    values = np.empty(panels * PANEL, np.float32)
    task = claim(taken, 0)
    while task < len(reads) * heads:
        _recur_head(
            len(reads) - 1 - task // heads, task % heads, args, scratch, values
        )  # prefills first
        task = claim(taken, 0)


@kernel
def recur(
    x: ndarray,
    mixed: ndarray,  # the convolution's result
    log_rates: ndarray,
    step_biases: ndarray,
    matrices: ndarray,
    runs: Any,
    workers: int,
    out: ndarray,
) -> None:
    starts, reads, writes = runs
    taken = np.empty(1, np.int64)
    taken[0] = 0
    for _ in prange(workers):
        _recur_heads(
            taken, (x, mixed, log_rates, step_biases, matrices, starts, reads, writes, out)
        )
