"""Which of a step's tokens read which pages together. It is worked out once, for all layers.

Sequences are sorted by their pages, so that those with a common prefix lie side by side, at any
depth. Their tokens are cut into bundles where they have least in common. For each stretch of
positions, a bundle's tokens that hold the same pages there make one read. A prefill's tokens and a
sample's drafts hold the same pages throughout, and so need no case of their own.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from rollout.kernels.cpu.jit import allocating_helper, helper, serial_kernel
from rollout.kernels.cpu.vector import PANEL
from rollout.kernels.interface import ForwardBatch
from rollout.protocol.constants import PAGE_SIZE

STRETCH = PANEL  # positions, so one page or two
SCORE_FLOATS = 128 * 1024  # of one bundle, so that they stay in a core's L2 cache
FEWEST_ROWS, MOST_ROWS = 24, 192  # what that may make the limit on a bundle's (token, head) rows


class Reads(NamedTuple):
    tokens: ndarray  # the batch's, in sorted order
    positions: ndarray  # of those
    bundles: ndarray  # [bundles + 1, 2]: where each begins in `tokens` and in `reads`
    reads: ndarray  # [reads, 7]: two pages, a range of tokens, its stretch's and its keys' range


@allocating_helper
def _common_pages(slots: ndarray, positions: ndarray, table: ndarray) -> ndarray:
    """How many leading pages each token has in common with the one before it."""
    common = np.zeros(len(slots), np.int64)
    for index in range(1, len(slots)):
        own, other = table[slots[index]], table[slots[index - 1]]
        if slots[index] == slots[index - 1]:
            common[index] = table.shape[1]
            continue
        most = min(positions[index], positions[index - 1]) // PAGE_SIZE + 1
        while common[index] < most and own[common[index]] == other[common[index]]:
            common[index] += 1
    return common


@allocating_helper
def _cut(common: ndarray, most: int) -> list[int]:
    """Where bundles of at most so many tokens begin, and then where the last one ends."""
    cuts = [0]
    ends = [len(common)]
    while ends:
        start, end = cuts[-1], ends[-1]
        weakest = start + 1
        for index in range(start + 2, end):
            is_nearer = abs(2 * index - start - end) < abs(2 * weakest - start - end)
            if common[index] < common[weakest] or (common[index] == common[weakest] and is_nearer):
                weakest = index
        if end - start > 1 and (end - start > most or common[weakest] == 0):
            ends.append(weakest)
        else:
            cuts.append(ends.pop())
    return cuts


@helper
def _pages_in(stretch: int, pages: ndarray, position: int, window: int) -> tuple[int, int]:
    """Return a token's two pages in a stretch, one of them twice, or -1 if it sees none."""
    if stretch > position or stretch + STRETCH <= position + 1 - window:
        return -1, -1
    return pages[stretch // PAGE_SIZE], pages[min(stretch + STRETCH - 1, position) // PAGE_SIZE]


@serial_kernel
def _plan(
    slots: ndarray, positions: ndarray, prefixes: ndarray, table: ndarray, window: int, most: int
) -> tuple[ndarray, ndarray]:
    cuts = _cut(_common_pages(slots, positions, prefixes), most)
    bundles = np.empty((len(cuts), 2), np.int64)
    reads = np.empty((1024, 7), np.int64)
    count = 0
    for bundle, (start, end) in enumerate(zip(cuts[:-1], cuts[1:])):  # noqa: B905, RUF007
        bundles[bundle] = start, count
        lowest = max(positions[start:end].min() + 1 - window, 0)
        for stretch in range(lowest - lowest % STRETCH, positions[start:end].max() + 1, STRETCH):
            before = (-1, -1)
            for token in range(start, end):
                position = positions[token]
                pages = _pages_in(stretch, table[slots[token]], position, window)
                first, last = (
                    max(position + 1 - window, stretch),
                    min(position + 1, stretch + STRETCH),
                )
                if pages[0] >= 0 and pages == before:
                    read = reads[count - 1]
                    read[3], read[5], read[6] = token + 1, min(read[5], first), max(read[6], last)
                elif pages[0] >= 0:
                    if count == len(reads):
                        reads = np.concatenate((reads, reads))
                    reads[count] = pages[0], pages[1], token, token + 1, stretch, first, last
                    count += 1
                before = pages
    bundles[-1] = len(slots), count
    return bundles, reads[:count]


def find_reads(batch: ForwardBatch, window: int, group: int, kv_heads: int, workers: int) -> Reads:
    """`group` query heads share each KV head."""
    table, starts = batch.prefix_table.numpy(), batch.starts.numpy()
    slots, positions = batch.slots.numpy(), batch.positions.numpy()
    lasts = starts[1:] - 1
    ends = zip(slots[lasts].tolist(), (positions[lasts] // PAGE_SIZE + 1).tolist(), strict=True)
    pages = [table[slot, :count].tobytes() for slot, count in ends]
    order = sorted(range(len(pages)), key=pages.__getitem__)
    tokens = np.argsort(np.repeat(np.argsort(order), np.diff(starts)), kind="stable")
    context = min(int(positions.max()) + 1, window)
    rows = min(max(SCORE_FLOATS // context, FEWEST_ROWS), MOST_ROWS)
    most = max(min(rows // group, -(-len(tokens) * kv_heads // workers)), 1)  # no worker is idle
    plan = _plan(slots[tokens], positions[tokens], table, batch.page_table.numpy(), window, most)
    return Reads(tokens, positions[tokens], *plan)
