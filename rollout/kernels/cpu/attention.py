"""Paged attention as two small matrix products per tile of query heads.

Keys are [pages, kv_heads, head_size, PAGE_SIZE], so a vector holds one feature of a page's tokens.
Values are [pages, kv_heads, PAGE_SIZE, padded head_size], so a vector holds features of one token.
A tile is up to TILE_ROWS (token, head) pairs that read the same keys. A row gives the tokens it may
not see a weight of exactly zero, so its result does not depend on the rows beside it.
"""

from typing import Any

import numpy as np
from numba import prange
from numpy import ndarray

from rollout.kernels.cpu.jit import helper, inlined, kernel
from rollout.kernels.cpu.vector import (
    LANES,
    TILE_ROWS,
    Tile,
    add_outer,
    claim,
    exp,
    largest,
    load,
    prefetch,
    splat,
    store,
    tiled,
    total,
)
from rollout.protocol.constants import PAGE_SIZE


@inlined
def _score_tile(zeros: Tile, args: Any) -> None:
    queries, keys, pages, kv_head, first, end, scores = args
    _, kv_heads, head_size, _ = keys.shape
    last_page = (end - 1) // PAGE_SIZE
    for page in range(first // PAGE_SIZE, last_page + 1):
        offset = (pages[page] * kv_heads + kv_head) * head_size * PAGE_SIZE
        following = (pages[min(page + 1, last_page)] * kv_heads + kv_head) * head_size * PAGE_SIZE
        tile = zeros
        for feature in range(head_size):
            prefetch(keys, following + feature * PAGE_SIZE)
            features = load(keys, offset + feature * PAGE_SIZE)
            tile = add_outer(tile, queries, feature, head_size, features)
        for row in range(len(tile)):
            store(scores, row * scores.shape[1] + page * PAGE_SIZE, tile[row])


@inlined
def _mix_tile(zeros: Tile, args: Any) -> None:
    weights, values, pages, kv_head, first, end, sums = args
    _, kv_heads, _, width = values.shape
    last_page = (end - 1) // PAGE_SIZE
    for page in range(first // PAGE_SIZE, last_page + 1):
        start = page * PAGE_SIZE
        offset = (pages[page] * kv_heads + kv_head) * PAGE_SIZE * width
        following = (pages[min(page + 1, last_page)] * kv_heads + kv_head) * PAGE_SIZE * width
        for feature in range(0, width, LANES):
            tile = zeros
            for slot in range(max(first - start, 0), min(end - start, PAGE_SIZE)):
                prefetch(values, following + feature * PAGE_SIZE + slot * LANES)
                features = load(values, offset + slot * width + feature)
                tile = add_outer(tile, weights, start + slot, weights.shape[1], features)
            for row in range(len(tile)):
                place = row * width + feature
                store(sums, place, load(sums, place) + tile[row])


_score, _mix = tiled(_score_tile), tiled(_mix_tile)


@helper
def _cap(scores: ndarray, cap: float) -> None:
    for offset in range(0, len(scores), LANES):
        grown = exp(load(scores, offset) * splat(2 / cap))
        store(scores, offset, splat(cap) * ((grown - splat(1.0)) / (grown + splat(1.0))))


@helper
def _exponentiate(scores: ndarray, first: int, end: int) -> float:
    """Turn whole pages of scores into weights, zero outside [first, end), and return their sum."""
    scores[:first] = -np.inf
    scores[end:] = -np.inf
    peak, sums = splat(largest(scores)), splat(0.0)
    for offset in range(0, len(scores), LANES):
        weights = exp(load(scores, offset) - peak)
        store(scores, offset, weights)
        sums = sums + weights
    return total(sums)


@helper
def _attend_tiles(taken: ndarray, args: Any) -> None:
    """One thread's work. It claims tile after tile, so long and short sequences spread evenly."""
    queries, keys, values, positions, slots, starts, page_table, window, softcap, out = args
    kv_heads, head_size = keys.shape[1], keys.shape[2]
    group = queries.shape[1] // kv_heads
    scale = np.float32(head_size**-0.5)
    scaled = np.empty((TILE_ROWS, head_size), np.float32)
    scores = np.empty((TILE_ROWS, (positions.max() // PAGE_SIZE + 1) * PAGE_SIZE), np.float32)
    sums = np.empty((TILE_ROWS, values.shape[3]), np.float32)
    normalisers = np.empty(TILE_ROWS, np.float32)

    turn, own = -1, claim(taken, 0)
    for sequence in range(len(starts) - 1):
        pages = page_table[slots[starts[sequence]]]
        stop = starts[sequence + 1] * group
        for kv_head in range(kv_heads):
            for pair in range(starts[sequence] * group, stop, TILE_ROWS):  # token * group + head
                turn += 1
                if turn != own:
                    continue
                rows = min(TILE_ROWS, stop - pair)
                first = max(positions[pair // group] + 1 - window, 0)
                end = positions[(pair + rows - 1) // group] + 1
                low, high = first - first % PAGE_SIZE, end + -end % PAGE_SIZE

                for row in range(rows):
                    token, head = divmod(pair + row, group)
                    query = queries[token, kv_head * group + head]
                    for feature in range(head_size):
                        scaled[row, feature] = query[feature] * scale
                _score(rows, splat(0.0), (scaled, keys, pages, kv_head, first, end, scores))
                for row in range(rows):
                    seen = positions[(pair + row) // group] + 1 - low
                    if softcap:
                        _cap(scores[row, low:high], softcap)
                    weight = _exponentiate(scores[row, low:high], max(seen - window, 0), seen)
                    normalisers[row] = 1 / weight
                sums[:] = 0
                _mix(rows, splat(0.0), (scores, values, pages, kv_head, first, end, sums))
                for row in range(rows):
                    token, head = divmod(pair + row, group)
                    result = out[token, kv_head * group + head]
                    for feature in range(head_size):
                        result[feature] = sums[row, feature] * normalisers[row]
                own = claim(taken, 0)


@kernel
def attend(
    queries: ndarray,
    keys: ndarray,
    values: ndarray,
    layout: Any,  # the batch's positions, slots, starts and page table
    window: int,
    softcap: float,
    workers: int,
    out: ndarray,
) -> None:
    positions, slots, starts, page_table = layout
    taken = np.empty(1, np.int64)
    taken[0] = 0  # `np.zeros` would be a parallel loop of its own
    for _ in prange(workers):
        args = (queries, keys, values, positions, slots, starts, page_table, window, softcap, out)
        _attend_tiles(taken, args)
