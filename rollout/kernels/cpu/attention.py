"""Paged attention as two small GEMMs per tile of query heads.

Keys are [pages, kv_heads, head_size, PAGE_SIZE], so a vector holds one feature of a page's tokens.
Values are [pages, kv_heads, PAGE_SIZE, padded head_size], so a vector holds features of one token.
Where the processor multiplies pairs of bfloat16, an element of the keys is two features, and an
element of the values is two tokens. Queries and softmax weights are then rounded to pairs too.

A thread takes one KV head of one bundle of tokens (see `sharing.py`). It fetches each page once,
and runs all the (token, head) rows that read it while it lies in the core's cache. A row's sums go
in the order of positions, cut at fixed ones, and it gives the tokens that it may not see a weight
of exactly zero. So its result does not depend on the rows beside it.

With latent attention, the keys are only the RoPE features. The values are the latents, and a page
holds them panel by panel: [pages, 1, panels * PAGE_SIZE, PANEL]. To score a page, they are
transposed into the keys' layout, a block at a time and once for all its rows.
"""

from typing import Any

import numpy as np
from numba import prange
from numpy import ndarray

from rollout.kernels.cpu.jit import allocating_helper, helper, inlined, kernel
from rollout.kernels.cpu.sharing import STRETCH
from rollout.kernels.cpu.vector import (
    LANES,
    PANEL,
    Tile,
    add_outer,
    aligned,
    claim,
    exp,
    largest,
    load,
    load_panel,
    load_parts,
    load_up_to,
    new_operands,
    per_cache_line,
    per_element,
    prefetch,
    splat,
    splat_panel,
    store,
    store_operands,
    tiled,
    tiles_for,
    total,
    transpose,
    without_seconds,
)
from rollout.protocol.constants import PAGE_SIZE

LATENT_BLOCK = 128  # features that are transposed at once, so that they stay in the L1 cache


@inlined
def _score_tile(tile: Tile, args: Any) -> None:
    queries, row, (first, count), keys, pages, stored, ahead, pace, scores, column = args
    head_size = queries.shape[1]
    for feature in range(count):
        prefetch(stored, ahead[0] + feature * pace)
        if PANEL > PAGE_SIZE:
            prefetch(stored, ahead[1] + feature * pace)
        features = load_parts(keys, pages[0] + feature * PAGE_SIZE, pages[1] + feature * PAGE_SIZE)
        tile = add_outer(tile, queries, row * head_size + first + feature, head_size, features)
    for index in range(len(tile)):
        place = (row + index) * scores.shape[1] + column
        store(scores, place, load_panel(scores, place) + tile[index] if first else tile[index])


@inlined
def _mix_tile(zeros: Tile, args: Any) -> None:
    weights, row, column, values, pages, slots, following, pace, sums = args
    width, slot_stride, count = sums.shape[1], values.shape[3], per_element(values)
    spread = 1 if slot_stride == width else PAGE_SIZE  # latents lie panel by panel
    stride = weights.shape[1]
    for feature in range(0, width, PANEL):
        tile = zeros
        for half in range(STRETCH // PAGE_SIZE):
            first, end = max(slots[0] - half * PAGE_SIZE, 0), slots[1] - half * PAGE_SIZE
            place = (pages[1] if half else pages[0]) + first // count * slot_stride
            place += feature * spread
            ahead = following[1] if half else following[0]
            ahead += feature // PANEL * (PAGE_SIZE // count) * pace
            weight = row * stride + (column + half * PAGE_SIZE + first) // count
            for _ in range(first // count, min(end, PAGE_SIZE) // count):
                for line in range(0, PANEL, per_cache_line(values)):
                    prefetch(values, ahead + line)
                features = load_parts(values, place, place + LANES)
                tile = add_outer(tile, weights, weight, stride, features)
                weight, ahead, place = weight + 1, ahead + pace, place + slot_stride
            if 0 < end < PAGE_SIZE and end % count:  # the pair's other half is a leftover, or NaN
                features = without_seconds(load_parts(values, place, place + LANES))
                tile = add_outer(tile, weights, weight, stride, features)
            if count == 1 or half:  # a sum takes 16 elements: a page, or two pages of pairs
                for index in range(len(tile)):
                    place = (row + index) * width + feature
                    store(sums, place, load_panel(sums, place) + tile[index])
                tile = zeros


_score, _mix = tiled(_score_tile), tiled(_mix_tile)


@inlined
def _divide(count: int, parts: int) -> Any:
    """A signed 64-bit division for each read would cost 3% of the attention."""
    return count if parts == 1 else np.int64(np.uint32(count) // np.uint32(parts))


@inlined
def _offsets(cache: ndarray, read: ndarray, kv_head: int) -> tuple[int, int]:
    kv_heads, size = cache.shape[1], cache.shape[2] * cache.shape[3]
    return (read[0] * kv_heads + kv_head) * size, (read[1] * kv_heads + kv_head) * size


@helper
def _prefetch_first(reads: ndarray, kv_head: int, cache: ndarray) -> None:
    """No tile comes early enough to prefetch the first read."""
    pages = _offsets(cache, reads[0], kv_head)
    for line in range(0, cache.shape[2] * cache.shape[3], per_cache_line(cache)):
        prefetch(cache, pages[0] + line)
        prefetch(cache, pages[1] + line)


@inlined
def _score_block(rows: Any, features: Any, source: Any, following: Any) -> None:
    """Each tile prefetches a part of the next read, so that memory and arithmetic overlap."""
    queries, row, end, scores, column = rows
    (keys, pages), (stored, ahead) = source, following
    tiles = tiles_for(end - row)
    pace, part = _divide(PAGE_SIZE + tiles - 1, tiles), _divide(features[1] * PAGE_SIZE, tiles)
    for tiles_left in range(tiles, 0, -1):
        count = _divide(end - row, tiles_left)
        args = (queries, row, features, keys, pages, stored, ahead, pace, scores, column)
        _score(count, splat_panel(0.0), args)
        row, ahead = row + count, (ahead[0] + part, ahead[1] + part)


@helper
def _score_latents(rows: Any, read: ndarray, following: ndarray, cache: Any) -> None:
    values, rank, transposed = cache
    pages, ahead = _offsets(values, read, 0), _offsets(values, following, 0)
    size = LATENT_BLOCK * PAGE_SIZE
    for first in range(0, rank, LATENT_BLOCK):
        count, done = min(LATENT_BLOCK, rank - first), first * PAGE_SIZE
        for half in range(STRETCH // PAGE_SIZE):
            for feature in range(0, count, LANES):
                panel, within = divmod(first + feature, PANEL)
                source = pages[half] + panel * PAGE_SIZE * PANEL + within
                target = half * size + feature * PAGE_SIZE
                transpose(values, source, PANEL, transposed, target, PAGE_SIZE)
        own_ahead = (ahead[0] + done, ahead[1] + done)
        _score_block(rows, (first, count), (transposed, (0, size)), (values, own_ahead))


@helper
def _score_reads(
    reads: ndarray, origin: Any, queries: ndarray, cache: Any, scores: ndarray
) -> None:
    kv_head, group, first_token, first_position = origin
    keys, values, transposed = cache
    rank = queries.shape[1] - keys.shape[2]  # of the latents, or 0
    for index in range(len(reads)):
        read, following = reads[index], reads[min(index + 1, len(reads) - 1)]
        row, end = (read[2] - first_token) * group, (read[3] - first_token) * group
        rows = (queries, row, end, scores, read[4] - first_position)
        if rank:
            _score_latents(rows, read, following, (values, rank, transposed))
        pages, ahead = _offsets(keys, read, kv_head), _offsets(keys, following, kv_head)
        _score_block(rows, (rank, keys.shape[2]), (keys, pages), (keys, ahead))


@helper
def _mix_reads(
    reads: ndarray, origin: Any, weights: ndarray, values: ndarray, sums: ndarray
) -> None:
    kv_head, group, first_token, first_position = origin
    size = values.shape[2] * values.shape[3]
    for index in range(len(reads)):
        read = reads[index]
        pages = _offsets(values, read, kv_head)
        following = _offsets(values, reads[min(index + 1, len(reads) - 1)], kv_head)
        row, end = (read[2] - first_token) * group, (read[3] - first_token) * group
        tiles, column = tiles_for(end - row), read[4] - first_position
        pace, part = _divide(PANEL + tiles - 1, tiles), _divide(size, tiles)
        slots = read[5] - read[4], read[6] - read[4]
        for tiles_left in range(tiles, 0, -1):
            count = _divide(end - row, tiles_left)
            args = (weights, row, column, values, pages, slots, following, pace, sums)
            _mix(count, splat_panel(0.0), args)
            row, following = row + count, (following[0] + part, following[1] + part)


@helper
def _cap(scores: ndarray, cap: float) -> None:
    for offset in range(0, len(scores), LANES):
        grown = exp(load(scores, offset) * splat(2 / cap))
        store(scores, offset, splat(cap) * ((grown - splat(1.0)) / (grown + splat(1.0))))


@helper
def _exponentiate(scores: ndarray, first: int, end: int, sink: float, weights: ndarray) -> float:
    """Turn whole pages of scores into weights, zero outside [first, end), and return their sum."""
    for place in range(first):
        scores[place] = -np.inf
    for place in range(end, len(scores)):
        scores[place] = -np.inf
    highest = max(largest(scores), sink)
    peak, sums = splat(highest), splat(0.0)
    for offset in range(0, len(scores), LANES):
        own = exp(load(scores, offset) - peak)
        store_operands(weights, offset // per_element(weights), own)
        sums = sums + own
    return total(sums) + (np.exp(sink - highest) if sink != -np.inf else 0.0)


@helper
def _attend_bundle(bundle: int, kv_head: int, args: Any, scratch: Any) -> None:
    queries, keys, values, (tokens, positions, bundles, reads), scoring, out = args
    window, softcap, factor, sinks = scoring
    scaled, transposed, scores, weights, sums, normalisers = scratch
    group, head_size = queries.shape[1] // keys.shape[1], queries.shape[2]
    scale, count = splat(factor), per_element(scaled)
    start, end = bundles[bundle, 0], bundles[bundle + 1, 0]
    own = reads[bundles[bundle, 1] : bundles[bundle + 1, 1]]
    origin = (kv_head, group, start, own[0, 4])
    rows = (end - start) * group
    _prefetch_first(own, kv_head, keys)
    for row in range(rows):
        query = queries[tokens[start + row // group], kv_head * group + row % group]
        for feature in range(0, head_size, LANES):  # the next row overwrites what spills over
            place = (row * head_size + feature) // count
            store_operands(scaled, place, load_up_to(query, feature, 0.0) * scale)
    _score_reads(own, origin, scaled, (keys, values, transposed), scores)
    _prefetch_first(own, kv_head, values)
    for row in range(rows):
        seen = positions[start + row // group] + 1
        first = max(seen - window, 0)
        low, high = first - first % STRETCH, seen + -seen % STRETCH
        column = low - own[0, 4]
        visible = scores[row, column : high - own[0, 4]]
        if softcap:
            _cap(visible, softcap)
        sink = sinks[kv_head * group + row % group] if len(sinks) else np.float32(-np.inf)
        target = weights[row, column // count :]
        normalisers[row] = 1 / _exponentiate(visible, first - low, seen - low, sink, target)
    for place in range(0, rows * sums.shape[1], LANES):
        store(sums, place, splat(0.0))
    _mix_reads(own, origin, weights, values, sums)
    for row in range(rows):
        result = out[tokens[start + row // group], kv_head * group + row % group]
        for feature in range(len(result)):
            result[feature] = sums[row, feature] * normalisers[row]


@allocating_helper
def _attend_bundles(taken: ndarray, args: Any) -> None:
    """One thread's work. It claims task after task, so long and short sequences spread evenly."""
    queries, keys, values, (_, _, bundles, reads) = args[:4]
    kv_heads = keys.shape[1]
    tokens = width = 0
    for bundle in range(len(bundles) - 1):
        tokens = max(tokens, bundles[bundle + 1, 0] - bundles[bundle, 0])
        width = max(width, reads[bundles[bundle + 1, 1] - 1, 4] - reads[bundles[bundle, 1], 4])
    rows = tokens * queries.shape[1] // kv_heads
    scaled = new_operands(rows + LANES, queries.shape[2], keys)
    transposed = aligned(LATENT_BLOCK, STRETCH, keys.dtype).reshape(-1, 1, LATENT_BLOCK, PAGE_SIZE)
    scores = aligned(rows, (width + STRETCH) | LANES)  # an odd count of cache lines
    weights = scores.view(scaled.dtype)  # which overwrite the scores, front to back
    sums = aligned(rows, values[0, 0].size * per_element(values) // PAGE_SIZE)
    scratch = (scaled, transposed, scores, weights, sums, np.empty(rows, np.float32))
    task = claim(taken, 0)
    while task < (len(bundles) - 1) * kv_heads:
        _attend_bundle(task // kv_heads, task % kv_heads, args, scratch)
        task = claim(taken, 0)


@kernel
def attend(
    queries: ndarray,
    keys: ndarray,
    values: ndarray,
    reads: Any,  # the fields of `Reads`
    scoring: Any,  # the window, the cap, the scale, and the sinks or an empty array
    workers: int,
    out: ndarray,
) -> None:
    tokens, positions, bundles, ranges = reads
    window, softcap, scale, sinks = scoring
    taken = np.empty(1, np.int64)
    taken[0] = 0  # `np.zeros` would be a parallel loop of its own
    for _ in prange(workers):
        own = (tokens, positions, bundles, ranges)
        _attend_bundles(taken, (queries, keys, values, own, (window, softcap, scale, sinks), out))
