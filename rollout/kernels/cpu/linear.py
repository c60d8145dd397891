"""GEMMs over packed weights.

A weight of [rows, columns] is packed as [panels, columns, PANEL]: PANEL rows side by side, so that
a GEMM reads it front to back. Each output is one chain of `fma` over the columns in order,
whatever the batch, the tile and the thread.
"""

from typing import Any

import numpy as np
from numba import prange
from numpy import ndarray

from rollout.kernels.cpu.jit import helper, inlined, kernel, serial_kernel
from rollout.kernels.cpu.vector import (
    PANEL,
    TILE_ROWS,
    Tile,
    add_outer,
    claim,
    keep_order,
    lane,
    load_panel,
    per_cache_line,
    prefetch,
    splat_panel,
    store,
    tiled,
)

BLOCK_FLOATS = 48 * 1024  # activations that stay in a core's L2 cache while the weights stream by
UNROLLED = 4  # columns per iteration: on a core that is shared, every instruction saved counts
COUNTER_GAP = 16  # so that no two workers' counters share a cache line


@inlined
def _place(row: int, paired: bool) -> int:
    """Where a row sits in its panel. `load_panel` unpacks bfloat16 as even places, then odd."""
    index = row % PANEL
    return 2 * index % PANEL + 2 * index // PANEL if paired else index


@kernel
def pack(rows: ndarray, start: int, paired: bool, packed: ndarray) -> None:
    end = start + len(rows)
    for panel in prange(start // PANEL, (end + PANEL - 1) // PANEL):
        first = int(np.int64(panel)) * PANEL
        target = packed[panel]
        for row in range(max(start, first), min(end, first + PANEL)):
            source, place = rows[row - start], _place(row, paired)
            for column in range(len(source)):
                target[column, place] = source[column]


@kernel
def pack_halves(rows: ndarray, paired: bool, packed: ndarray) -> None:
    """`pack` for whole panels of 16-bit weights, seen as 32-bit words: four weights at a time."""
    for panel in prange(len(packed)):
        first, target = np.int64(panel) * PANEL, packed[panel]
        for word in range(PANEL // 2):
            low = rows[first + (word if paired else 2 * word)]
            high = rows[first + (word + PANEL // 2 if paired else 2 * word + 1)]
            for pair in range(len(low)):
                target[pair, 0, word] = low[pair] & 0xFFFF | high[pair] << 16
                target[pair, 1, word] = low[pair] >> 16 | high[pair] & 0xFFFF0000


@serial_kernel
def take_rows(packed: ndarray, indices: ndarray, paired: bool, out: ndarray) -> None:
    for index, row in enumerate(indices):
        source, place = packed[row // PANEL], _place(row, paired)
        for column in range(len(source)):
            out[index, column] = source[column, place]


@inlined
def _add_column(tile: Tile, column: int, args: Any) -> Tile:
    x, token, packed, panel = args[:4]
    columns = x.shape[1]
    weights = load_panel(packed, (panel * columns + column) * PANEL)
    return add_outer(tile, x, token * columns + column, columns, weights)


@inlined
def _multiply_tile(tile: Tile, args: Any) -> None:
    x, token, packed, panel, out, ahead, pace = args
    columns, rows = x.shape[1], out.shape[1]
    whole = columns - columns % UNROLLED
    for start in range(0, whole, UNROLLED):
        for offset in range(UNROLLED):
            if offset * PANEL % per_cache_line(packed) == 0:
                prefetch(packed, ahead + (start + offset) * pace)
            tile = _add_column(tile, start + offset, args)
            keep_order()
    for column in range(whole, columns):
        tile = _add_column(tile, column, args)
    first = panel * PANEL
    for index in range(len(tile)):
        if first + PANEL <= rows:
            store(out, (token + index) * rows + first, tile[index])
        else:
            for row in range(first, rows):
                out[token + index, row] = lane(tile[index], row - first)


_multiply = tiled(_multiply_tile)


@helper
def _multiply_panel(x: ndarray, block: Any, packed: ndarray, panel: int, out: ndarray) -> None:
    token, end = block
    tiles, size = (end - token + TILE_ROWS - 1) // TILE_ROWS, x.shape[1] * PANEL
    # Each tile prefetches a part of the next panel, so that memory and arithmetic overlap.
    ahead, pace = (panel + 1) * size, (PANEL + tiles - 1) // tiles
    # Even tiles: 8 tokens are faster as 4 + 4 than as 6 + 2, since a tile of 2 waits on its sums.
    for tiles_left in range(tiles, 0, -1):
        count = (end - token) // tiles_left
        _multiply(count, splat_panel(0.0), (x, token, packed, panel, out, ahead, pace))
        token, ahead = token + count, ahead + size // tiles


@helper
def _multiply_tasks(worker: int, following: ndarray, blocks: int, arrays: Any) -> None:
    """Each worker starts on its own range of panels, then steals from slower workers' ranges."""
    x, packed, out = arrays
    tokens, panels, workers = len(x), len(packed), len(following) // COUNTER_GAP
    for turn in range(workers):
        owner = (worker + turn) % workers
        task = claim(following, owner * COUNTER_GAP)
        while task < blocks * panels * (owner + 1) // workers:
            block, panel = divmod(task, panels)
            bounds = (tokens * block // blocks, tokens * (block + 1) // blocks)
            _multiply_panel(x, bounds, packed, panel, out)
            task = claim(following, owner * COUNTER_GAP)


@kernel
def linear(x: ndarray, packed: ndarray, workers: int, out: ndarray) -> None:
    tokens, columns = x.shape
    most = max(BLOCK_FLOATS // columns // TILE_ROWS, 4) * TILE_ROWS
    blocks = (tokens + most - 1) // most
    following = np.empty(workers * COUNTER_GAP, np.int64)
    for worker in range(workers):
        following[worker * COUNTER_GAP] = blocks * len(packed) * worker // workers
    for worker in prange(workers):
        _multiply_tasks(np.int64(worker), following, blocks, (x, packed, out))


@kernel
def grouped_linear(x: ndarray, packed: ndarray, starts: ndarray, out: ndarray) -> None:
    stride, panels = len(packed) // (len(starts) - 1), (out.shape[1] + PANEL - 1) // PANEL
    chosen = np.nonzero(starts[1:] > starts[:-1])[0]  # skip idle experts, to load threads evenly
    for task in prange(len(chosen) * panels):
        place, panel = divmod(np.int64(task), panels)
        group = chosen[place]
        own = packed[group * stride : (group + 1) * stride]
        _multiply_panel(x, (starts[group], starts[group + 1]), own, panel, out)
