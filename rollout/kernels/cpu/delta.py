"""The gated delta rule in chunks. One thread takes a key head and its value heads through a run.

A state holds the matrix S of the last chunk boundary, and the open chunk's keys k and changes d.
With G the decay since that boundary, and r[j] the decay since token j, a token computes

    d = strength * (v - G k S - sum of r[j] (k . k[j]) d[j] over the earlier j)
    o = G q S + sum of r[j] (q . k[j]) d[j] over the earlier j and itself

and a full chunk is folded in: S = G S + sum of r[j] outer(k[j], d[j]). The products with S and with
the keys are GEMMs over a piece's tokens. Each result is one chain of `fma` in a fixed order, so a
decode computes one row of what a prefill does, and writes S only once in a chunk. No sum includes
a slot after the token's own, so leftovers there are harmless.

A key head's state, where a group is its value heads and `width` is a value's size in whole panels:

    inputs    [3, 2 * key_size + group * value_size]
    matrices  [group, panels, key_size, PANEL]
    keys      [key_size, DELTA_CHUNK]
    changes   [group, DELTA_CHUNK, width]
    gates     [group, 2, DELTA_CHUNK]: r, and then G
"""

from typing import Any

import numpy as np
from numba import prange
from numpy import ndarray

from rollout.kernels.cpu.jit import allocating_helper, helper, inlined, kernel
from rollout.kernels.cpu.rowwise import over_one_plus_exp_minus
from rollout.kernels.cpu.vector import (
    LANES,
    PANEL,
    TILE_ROWS,
    Tile,
    add_outer,
    aligned,
    claim,
    fma,
    if_less,
    keep_order,
    load,
    load_panel,
    load_up_to,
    prefetch,
    splat,
    splat_panel,
    store,
    store_up_to,
    tiled,
    tiles_for,
    total,
    with_lane,
)
from rollout.kernels.interface import DELTA_CHUNK

assert DELTA_CHUNK == LANES, "a vector holds one number for each token of a chunk"
FORGOTTEN = 1e-20  # a decay below this counts as zero, since subnormal products are slow


@helper
def _convolve(x: ndarray, taps: ndarray, channel: int, inputs: ndarray, place: Any) -> None:
    """Convolve one head's channels of a piece's tokens, and move the head's `inputs` on."""
    kept, size, out = place  # where the head begins in `inputs`, its size, and [tokens, >= size]
    end, kept_end = channel + size, kept + size
    for offset in range(0, size, LANES):
        first, second, third, fourth = (
            load_up_to(taps[0, channel:end], offset, 0.0),
            load_up_to(taps[1, channel:end], offset, 0.0),
            load_up_to(taps[2, channel:end], offset, 0.0),
            load_up_to(taps[3, channel:end], offset, 0.0),
        )
        oldest = load_up_to(inputs[0, kept:kept_end], offset, 0.0)
        older = load_up_to(inputs[1, kept:kept_end], offset, 0.0)
        old = load_up_to(inputs[2, kept:kept_end], offset, 0.0)
        for token in range(len(x)):
            prefetch(x, (token + DELTA_CHUNK) * x.shape[1] + channel + offset)
            new = load_up_to(x[token, channel:end], offset, 0.0)
            mixed = fma(new, fourth, fma(old, third, fma(older, second, oldest * first)))
            store(out, token * out.shape[1] + offset, over_one_plus_exp_minus(mixed, mixed))
            oldest, older, old = older, old, new
        store_up_to(inputs[0, kept:kept_end], offset, oldest)
        store_up_to(inputs[1, kept:kept_end], offset, older)
        store_up_to(inputs[2, kept:kept_end], offset, old)


@helper
def _normalise(row: ndarray, divisor: int) -> None:
    """Give a row of whole vectors a squared length of 1 / divisor."""
    squares = splat(0.0)
    for offset in range(0, len(row), LANES):
        squares = fma(load(row, offset), load(row, offset), squares)
    scale = splat(1 / np.sqrt((total(squares) + 1e-6) * divisor))
    for offset in range(0, len(row), LANES):
        store(row, offset, load(row, offset) * scale)


@inlined
def _overlap_tile(tile: Tile, args: Any) -> None:
    probes, row, keys, overlaps = args
    width = probes.shape[1]
    for feature in range(len(keys)):
        tile = add_outer(tile, probes, row * width + feature, width, load(keys, feature * LANES))
        keep_order()
    for index in range(len(tile)):
        store(overlaps, (row + index) * LANES, tile[index])


@inlined
def _recall_tile(tile: Tile, args: Any) -> None:
    probes, row, matrix, panel, recalled = args
    width, size = probes.shape[1], matrix.shape[1]
    for feature in range(size):
        place = (panel * size + feature) * PANEL
        if len(tile) < 5:  # with few rows, the time is that of reading the matrix
            for line in range(0, PANEL, LANES):
                prefetch(matrix, place + size * PANEL + line)
        tile = add_outer(tile, probes, row * width + feature, width, load_panel(matrix, place))
        keep_order()
    for index in range(len(tile)):
        store(recalled, (row + index) * recalled.shape[1] + panel * PANEL, tile[index])


@inlined
def _fold_tile(tile: Tile, args: Any) -> None:
    keys, feature, changes, decay, matrix, panel = args
    for slot in range(DELTA_CHUNK):
        change = load_panel(changes, slot * changes.shape[1] + panel * PANEL)
        tile = add_outer(tile, keys, feature * DELTA_CHUNK + slot, DELTA_CHUNK, change)
        keep_order()
    for index in range(len(tile)):
        place = (panel * len(keys) + feature + index) * PANEL
        store(matrix, place, fma(load_panel(matrix, place), splat_panel(decay), tile[index]))


_overlap, _recall, _fold = tiled(_overlap_tile), tiled(_recall_tile), tiled(_fold_tile)


@helper
def _overlap_keys(probes: ndarray, keys: ndarray, overlaps: ndarray) -> None:
    for row in range(0, len(probes), TILE_ROWS):
        _overlap(len(probes) - row, splat(0.0), (probes, row, keys, overlaps))


@helper
def _recall_values(probes: ndarray, matrix: ndarray, recalled: ndarray) -> None:
    tiles = tiles_for(len(probes))
    for panel in range(len(matrix)):
        row = 0
        for tiles_left in range(tiles, 0, -1):
            count = (len(probes) - row) // tiles_left
            _recall(count, splat_panel(0.0), (probes, row, matrix, panel, recalled))
            row += count


@helper
def _fold_chunk(keys: ndarray, changes: ndarray, gates: ndarray, matrix: ndarray) -> None:
    for slot in range(DELTA_CHUNK):
        for place in range(slot * changes.shape[1], (slot + 1) * changes.shape[1], LANES):
            store(changes, place, load(changes, place) * splat(gates[0, slot]))
    for panel in range(len(matrix)):
        for feature in range(0, len(keys), TILE_ROWS):
            args = (keys, feature, changes, gates[1, 0], matrix, panel)
            _fold(len(keys) - feature, splat_panel(0.0), args)


@helper
def _decay(gates: ndarray, slot: int, step: float, log_rate: float) -> None:
    softplus = max(step, 0.0) + np.log1p(np.exp(-abs(step)))
    decay = splat(np.exp(-np.exp(log_rate) * softplus))
    since_tokens = load(gates, 0) * decay if slot else splat(0.0)
    since_boundary = load(gates, LANES) * decay if slot else decay
    for place, own in ((0, with_lane(since_tokens, 1.0, slot)), (LANES, since_boundary)):
        store(gates, place, if_less(own, splat(FORGOTTEN), splat(0.0), own))


@helper
def _substitute(slot: int, strength: float, rows: Any, state: Any, weights: ndarray) -> None:
    """One step of forward substitution: store the token's change. Its value becomes its output."""
    value, by_key, by_query, key_overlaps, query_overlaps = rows
    changes, gates = state
    store(weights, 0, load(key_overlaps, 0) * load(gates, 0))
    store(weights, LANES, load(query_overlaps, 0) * load(gates, 0))
    width, decay = changes.shape[1], splat_panel(gates[1, 0])
    for first in range(0, width, PANEL):
        sums = (load_panel(by_key, first) * decay, load_panel(by_query, first) * decay)
        for earlier in range(slot):
            change = load_panel(changes, earlier * width + first)
            sums = add_outer(sums, weights, earlier, LANES, change)
        change = (load_panel(value, first) - sums[0]) * splat_panel(strength)
        store(changes, slot * width + first, change)
        store(value, first, fma(splat_panel(weights[1, slot]), change, sums[1]))


@helper
def _advance(piece: ndarray, key_head: int, state: Any, args: Any, scratch: Any) -> None:
    """Take a key head's state through a piece, in place."""
    all_x, taps, log_rates, step_biases, out = args
    inputs, matrices, keys, changes, gates = state
    all_probes, values, recalled, overlaps, weights = scratch
    first, count, first_slot = piece[0], piece[1], piece[2]
    x, probes = all_x[first : first + count], all_probes[: 2 * count]  # the keys, then the queries
    _, heads, value_size = out.shape
    group, key_size = len(matrices), len(keys)
    all_keys = heads // group * key_size
    _convolve(x, taps, key_head * key_size, inputs, (0, key_size, probes[count:]))
    _convolve(x, taps, all_keys + key_head * key_size, inputs, (key_size, key_size, probes))
    for token in range(count):
        _normalise(probes[token], 1)
        _normalise(probes[count + token], key_size)
        for feature in range(key_size):
            keys[feature, first_slot + token] = probes[token, feature]
    _overlap_keys(probes, keys, overlaps)
    for member in range(group):
        head = key_head * group + member
        place = (2 * key_size + member * value_size, value_size, values)
        _convolve(x, taps, 2 * all_keys + head * value_size, inputs, place)
        _recall_values(probes, matrices[member], recalled)
        for token in range(count):
            slot, query = first_slot + token, count + token
            step = np.float64(x[token, head - heads]) + step_biases[head]
            _decay(gates[member], slot, step, np.float64(log_rates[head]))
            strength = 1 / (1 + np.exp(-np.float64(x[token, head - 2 * heads])))
            value = values[token]
            rows = (value, recalled[token], recalled[query], overlaps[token], overlaps[query])
            _substitute(slot, strength, rows, (changes[member], gates[member]), weights)
            for offset in range(0, value_size, LANES):
                store_up_to(out[first + token, head], offset, load(value, offset))
        if first_slot + count == DELTA_CHUNK:
            _fold_chunk(keys, changes[member], gates[member], matrices[member])


@inlined
def _fill(target: ndarray, stored: ndarray, row: int, key_head: int) -> None:
    """Copy a key head's part of a row. Row -1 has zeros."""
    source, flat = stored[max(row, 0), key_head].flat, target.flat
    for index in range(target.size):
        flat[index] = source[index] if row >= 0 else 0


@helper
def _run_head(run: int, key_head: int, cache: Any, runs: Any, spare: Any, work: Any) -> None:
    """The state moves to the row that is written next, and is advanced there."""
    inputs, matrices, keys, changes, gates = cache
    starts, pieces, writes = runs
    first, end = starts[run], starts[run + 1]
    source = pieces[first, 4] if first < end else -1
    while first < end:
        last = first
        while writes[last] < 0 and last + 1 < end:
            last += 1
        target, state = writes[last], spare
        if target >= 0:
            own = (target, key_head)
            state = (inputs[own], matrices[own], keys[own], changes[own], gates[own])
        if target < 0 or target != source:
            _fill(state[0], inputs, source, key_head)
            _fill(state[1], matrices, source, key_head)
            _fill(state[2], keys, source, key_head)
            _fill(state[3], changes, source, key_head)
            _fill(state[4], gates, source, key_head)
        for piece in range(first, last + 1):
            _advance(pieces[piece], key_head, state, work[0], work[1])
        first, source = last + 1, target


@allocating_helper
def _run_heads(taken: ndarray, cache: Any, runs: Any, args: Any) -> None:
    inputs, matrices, keys, changes, gates = cache
    key_heads, key_size, width = keys.shape[1], keys.shape[2], changes.shape[4]
    spare = (  # for tokens after which no state is written
        np.empty_like(inputs[0, 0]),
        np.empty_like(matrices[0, 0]),
        np.empty_like(keys[0, 0]),
        np.empty_like(changes[0, 0]),
        np.empty_like(gates[0, 0]),
    )
    values = aligned(DELTA_CHUNK, width)
    values[:] = 0  # the convolution does not reach all of a last panel
    scratch = (
        aligned(2 * DELTA_CHUNK, key_size + -key_size % LANES),
        values,
        aligned(2 * DELTA_CHUNK, width),
        aligned(2 * DELTA_CHUNK, LANES),
        aligned(2, LANES),
    )
    count, task = len(runs[0]) - 1, claim(taken, 0)
    while task < count * key_heads:
        run = count - 1 - task // key_heads  # prefills come last in a step, and take longest
        _run_head(run, task % key_heads, cache, runs, spare, (args, scratch))
        task = claim(taken, 0)


@kernel
def gated_delta(x: ndarray, rule: Any, cache: Any, runs: Any, workers: int, out: ndarray) -> None:
    taps, log_rates, step_biases = rule
    inputs, matrices, keys, changes, gates = cache
    starts, pieces, writes = runs
    taken = np.empty(1, np.int64)
    taken[0] = 0
    for _ in prange(workers):
        own = (inputs, matrices, keys, changes, gates)
        _run_heads(taken, own, (starts, pieces, writes), (x, taps, log_rates, step_biases, out))
