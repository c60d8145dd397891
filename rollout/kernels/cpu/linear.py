"""GEMMs over packed weights.

A weight of [rows, columns] is packed as [panels, elements, PANEL]: PANEL rows side by side, so that
a GEMM reads it front to back. An element is one column, or in bfloat16 a pair of them. Zeros pad
the columns to a multiple of LANES. Each output is one chain of sums over the columns in order,
whatever the batch, the tile and the thread.

A thread first copies a block of tokens into the order in which it reads them:
[tiles, chunks of LANES columns, a tile's tokens, LANES]. Where the processor multiplies pairs, that
copy rounds them to bfloat16.
"""

from typing import Any

import numpy as np
from numba import prange
from numpy import ndarray

from rollout.kernels.cpu.jit import allocating_helper, helper, inlined, kernel, serial_kernel
from rollout.kernels.cpu.vector import (
    LANES,
    PANEL,
    TILE_ROWS,
    Tile,
    add_outer,
    claim,
    firsts,
    keep_order,
    lane,
    load_panel,
    load_up_to,
    new_operands,
    per_cache_line,
    per_element,
    prefetch,
    seconds,
    splat_panel,
    store,
    store_operands,
    tiled,
    tiles_for,
    transpose,
)

BLOCK_FLOATS = 48 * 1024  # activations that stay in a core's L2 cache while the weights stream by
UNROLLED = 4  # elements per iteration: on a core that is shared, every instruction saved counts
COUNTER_GAP = 16  # so that no two workers' counters share a cache line


@helper
def _pack_block(rows: ndarray, start: int, block: int, packed: ndarray) -> None:
    """Pack those of the rows that lie in the weight's `block`th LANES."""
    first, end = max(block * LANES, start), min((block + 1) * LANES, start + len(rows))
    panel, elements = first // PANEL, rows.shape[1]
    whole = elements - elements % LANES if end - first == LANES else 0
    for element in range(0, whole, LANES):
        source = (first - start) * elements + element
        target = (panel * elements + element) * PANEL + first % PANEL
        transpose(rows, source, elements, packed, target, PANEL)
    for row in range(first, end):
        for element in range(whole, elements):
            packed[panel, element, row % PANEL] = rows[row - start, element]


@kernel
def pack(rows: ndarray, start: int, packed: ndarray) -> None:
    """`rows` is [rows, elements]."""
    for block in prange(start // LANES, (start + len(rows) + LANES - 1) // LANES):
        _pack_block(rows, start, np.int64(block), packed)


@serial_kernel
def take_rows(packed: ndarray, indices: ndarray, out: ndarray) -> None:
    for index, row in enumerate(indices):
        source, place = packed[row // PANEL], row % PANEL
        for element in range(len(source)):
            out[index, element] = source[element, place]


@inlined
def _add_element(tile: Tile, operands: ndarray, offset: int, packed: ndarray, place: int) -> Tile:
    stride = LANES // per_element(operands)
    if per_element(operands) == per_element(packed):
        return add_outer(tile, operands, offset, stride, load_panel(packed, place))
    tile = add_outer(tile, operands, offset, stride, firsts(load_panel(packed, place)))
    keep_order()
    return add_outer(tile, operands, offset + 1, stride, seconds(load_panel(packed, place)))


@inlined
def _multiply_tile(tile: Tile, args: Any) -> None:
    operands, offset, packed, place, ahead, pace, out, token, first = args
    chunk, step = LANES // per_element(packed), per_element(packed) // per_element(operands)
    for _ in range(packed.shape[1] // chunk):
        for start in range(0, chunk, UNROLLED):
            for element in range(UNROLLED):
                for line in range(0, PANEL, per_cache_line(packed)):
                    prefetch(packed, ahead + line)
                tile = _add_element(
                    tile, operands, offset + (start + element) * step, packed, place
                )
                place, ahead = place + PANEL, ahead + pace
                keep_order()
        offset += len(tile) * chunk * step
    rows = out.shape[1]
    for index in range(len(tile)):
        if first + PANEL <= rows:
            store(out, (token + index) * rows + first, tile[index])
        else:
            for row in range(first, rows):
                out[token + index, row] = lane(tile[index], row - first)


_multiply = tiled(_multiply_tile)


@helper
def _copy_block(x: ndarray, block: ndarray, operands: ndarray) -> None:
    token, end, offset = block[0], block[1], 0
    for tiles_left in range(tiles_for(end - token), 0, -1):
        count = (end - token) // tiles_left
        for column in range(0, x.shape[1], LANES):
            for own in range(token, token + count):
                store_operands(operands, offset, load_up_to(x[own], column, 0.0))
                offset += LANES // per_element(operands)
        token += count


@helper
def _multiply_panel(
    operands: ndarray, block: ndarray, packed: ndarray, panel: int, out: ndarray
) -> None:
    token, end, offset = block[0], block[1], 0
    tiles, size = tiles_for(end - token), packed.shape[1] * PANEL
    place = (block[2] + panel) * size
    # Each tile prefetches a part of the next panel, so that memory and arithmetic overlap.
    ahead, pace = place + size, (PANEL + tiles - 1) // tiles
    for tiles_left in range(tiles, 0, -1):
        count = (end - token) // tiles_left
        args = (operands, offset, packed, place, ahead, pace, out, token, panel * PANEL)
        _multiply(count, splat_panel(0.0), args)
        token, ahead = token + count, ahead + size // tiles
        offset += count * operands.shape[1]


@helper
def _multiply_tasks(worker: int, following: ndarray, arrays: Any, operands: ndarray) -> None:
    """Each worker starts on its own range of panels, then steals from slower workers' ranges."""
    x, blocks, packed, out = arrays
    panels, workers = (out.shape[1] + PANEL - 1) // PANEL, len(following) // COUNTER_GAP
    copied = -1
    for turn in range(workers):
        owner = (worker + turn) % workers
        task = claim(following, owner * COUNTER_GAP)
        while task < len(blocks) * panels * (owner + 1) // workers:
            block, panel = divmod(task, panels)
            if block != copied:
                _copy_block(x, blocks[block], operands)
                copied = block
            _multiply_panel(operands, blocks[block], packed, panel, out)
            task = claim(following, owner * COUNTER_GAP)


@allocating_helper
def _work(worker: int, following: ndarray, most: int, arrays: Any) -> None:
    packed = arrays[2]
    columns = packed.shape[1] * per_element(packed)
    _multiply_tasks(worker, following, arrays, new_operands(most, columns, packed))


@allocating_helper
def _cut_blocks(starts: ndarray, most: int, panels_apart: int) -> ndarray:
    """[blocks, 3]: a range of one group's tokens, and the group's first panel."""
    blocks, count = np.empty((starts[-1] // most + len(starts), 3), np.int64), 0
    for group in range(len(starts) - 1):
        token, end = starts[group], starts[group + 1]
        for blocks_left in range((end - token + most - 1) // most, 0, -1):
            size = (end - token) // blocks_left
            blocks[count, 0], blocks[count, 1] = token, token + size
            blocks[count, 2] = group * panels_apart
            token, count = token + size, count + 1
    return blocks[:count]


@kernel
def grouped_linear(
    x: ndarray, packed: ndarray, starts: ndarray, workers: int, out: ndarray
) -> None:
    most = min(max(BLOCK_FLOATS // x.shape[1] // TILE_ROWS, 4) * TILE_ROWS, max(len(x), 1))
    blocks = _cut_blocks(starts, most, len(packed) // (len(starts) - 1))
    tasks = len(blocks) * ((out.shape[1] + PANEL - 1) // PANEL)
    following = np.empty(workers * COUNTER_GAP, np.int64)
    for worker in range(workers):
        following[worker * COUNTER_GAP] = tasks * worker // workers
    for worker in prange(workers):
        _work(np.int64(worker), following, most, (x, blocks, packed, out))


@serial_kernel
def linear(x: ndarray, packed: ndarray, workers: int, out: ndarray) -> None:
    grouped_linear(x, packed, np.array([0, len(x)]), workers, out)
