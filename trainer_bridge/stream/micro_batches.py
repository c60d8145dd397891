"""Cut a rank's rows into micro-batches that keep groups together, under a budget of tokens."""

import os

from rollout.errors import InvalidInput
from rollout.protocol.constants import PAGE_SIZE


def packed_tokens(rows: list[list[int]]) -> int:
    """The tokens of a group's rows, counting the whole pages that all of them share once."""
    shared = len(os.path.commonprefix(rows)) // PAGE_SIZE * PAGE_SIZE
    return sum(map(len, rows)) - shared * (len(rows) - 1)


def within_budget(groups: list[list[list[int]]], budget: int) -> list[list[int]]:
    """The row numbers of each micro-batch. Only a group above the budget is split."""
    pieces, first = [], 0
    for rows in groups:
        start = 0
        for end in range(1, len(rows) + 1):
            if len(rows[end - 1]) > budget:
                raise InvalidInput(f"tokens={budget} cannot hold a row of {len(rows[end - 1])}")
            if end == len(rows) or packed_tokens(rows[start : end + 1]) > budget:
                pieces.append((packed_tokens(rows[start:end]), range(first + start, first + end)))
                start = end
        first += len(rows)
    batches, room = list[list[int]](), list[int]()
    for tokens, numbers in sorted(pieces, key=lambda piece: -piece[0]):
        index = next((i for i, left in enumerate(room) if left >= tokens), len(batches))
        if index == len(batches):
            batches.append([])
            room.append(budget)
        batches[index] += numbers
        room[index] -= tokens
    return batches


def split_further(batches: list[list[int]], count: int) -> list[list[int]]:
    """Halve the largest micro-batch until there are `count`. Some may be left empty."""
    batches = list(batches)
    while len(batches) < count:
        largest = max(batches, key=len)
        half = -(-len(largest) // 2)
        batches[batches.index(largest)] = largest[:half]
        batches.append(largest[half:])
    return batches
