"""Find the decodes that read the same keys, and put them in tiles together.

The samples of a group hold the same pages for their prompt, and a draft's tokens hold all the same
pages. Whoever shares a page shares all pages before it. So two tokens read the same keys in a split
if the last page that they read there is the same. This runs on the device, once for all layers.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.interface import ForwardBatch
from rollout.kernels.triton.attention.softmax import count_splits, split_constants, split_start
from rollout.kernels.triton.launch import ceil_div, launch
from rollout.protocol.constants import PAGE_SIZE

FIELDS = tl.constexpr(8)  # of a tile: see the end of `share_kernel`


@dataclass(slots=True)
class Tiles:
    """Tiles that read a whole split fill `records` from the front, and the others from the back.

    Starting the long ones first keeps a GPU full until the end.
    """

    order: Tensor  # [splits, decodes]: the tokens, with those that share side by side
    records: Tensor  # [splits * decodes, FIELDS]
    counts: Tensor  # [2]: whole and partial tiles


@triton.jit
def _last_read(
    token: tl.tensor,
    decodes: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_width: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """Each token's position, and the last page that it reads in [first, end), or -1 if none."""
    position = tl.load(positions + token, token < decodes, -1).to(tl.int32)
    pages = page_table + tl.load(slots + token, token < decodes, 0) * table_width
    page = tl.load(pages + tl.minimum(position, end - 1) // PAGE, position >= first, -1)
    return position, page.to(tl.int32)


@triton.jit(do_not_specialize=["decodes", "table_width"])
def share_kernel(
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    order: tl.tensor,
    records: tl.tensor,
    counts: tl.tensor,
    decodes: tl.tensor,
    table_width: tl.tensor,
    PER_TILE: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
    PAGE: tl.constexpr,
    SHORTEST: tl.constexpr,
    PER_DOUBLING: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Each token finds its place in a split's order by comparing itself with all others."""
    token, split = tl.program_id(0) * OWN + tl.arange(0, OWN), tl.program_id(1)
    first = split_start(split, SHORTEST, PER_DOUBLING)
    end = split_start(split + 1, SHORTEST, PER_DOUBLING)
    earliest, page = _last_read(
        token, decodes, positions, slots, page_table, table_width, first, end, PAGE
    )
    if tl.max(page) < 0:
        return
    latest = earliest  # both become the positions of all tokens that share with this one
    lower, rank, sharers = tl.zeros_like(token), tl.zeros_like(token), tl.zeros_like(token)
    for start in range(0, decodes, OTHERS):
        other = start + tl.arange(0, OTHERS)[None, :]
        other_position, other_page = _last_read(
            other, decodes, positions, slots, page_table, table_width, first, end, PAGE
        )
        shares = other_page == page[:, None]
        lower += tl.sum(((other_page >= 0) & (other_page < page[:, None])).to(tl.int32), 1)
        rank += tl.sum((shares & (other < token[:, None])).to(tl.int32), 1)
        sharers += tl.sum(shares.to(tl.int32), 1)
        earliest = tl.minimum(earliest, tl.min(tl.where(shares, other_position, 2**30), 1))
        latest = tl.maximum(latest, tl.max(tl.where(shares, other_position, 0), 1))
    place = split * decodes + lower + rank
    tl.store(order + place, token, page >= 0)

    leads = (page >= 0) & (rank % PER_TILE == 0)
    is_partial = latest + 1 < end
    index = tl.atomic_add(counts + is_partial.to(tl.int32), 1, leads, sem="relaxed")
    index = tl.where(is_partial, tl.num_programs(1) * decodes - 1 - index, index)
    record = records + index * FIELDS
    tl.store(record, split, leads)
    tl.store(record + 1, place, leads)  # of the tile's first token in `order`
    tl.store(record + 2, tl.minimum(sharers - rank, PER_TILE), leads)  # its number of tokens
    tl.store(record + 3, tl.load(slots + token, leads, 0), leads)
    tl.store(record + 4, earliest, leads)
    tl.store(record + 5, first, leads)
    tl.store(record + 6, tl.minimum(latest + 1, end), leads)


def find_tiles(batch: ForwardBatch, per_tile: int) -> Tiles:
    table_width, constants = batch.page_table.shape[1], split_constants()
    splits, decodes = count_splits(table_width * PAGE_SIZE, *constants.values()), batch.decodes
    order = batch.tokens.new_empty((splits, decodes), dtype=torch.int32)
    tiles = Tiles(order, order.new_empty((splits * decodes, FIELDS.value)), order.new_zeros(2))
    launch(
        share_kernel,
        (ceil_div(decodes, 16), splits),
        *(batch.positions, batch.slots, batch.prefix_table, order, tiles.records, tiles.counts),
        *(decodes, table_width),
        **constants,
        PER_TILE=per_tile,
        OWN=16,
        OTHERS=256,
        PAGE=PAGE_SIZE,
        num_warps=8,
        may_overlap=False,
    )
    return tiles
