"""Cut a rank's rows into parts that keep groups together, under a budget of tokens."""

import os

from rollout.errors import InvalidInput
from rollout.protocol.constants import PAGE_SIZE


def packed_tokens(rows: list[list[int]]) -> int:
    """What a group's rows take at most, if the whole pages that all of them share count once."""
    shared = len(os.path.commonprefix(rows)) // PAGE_SIZE * PAGE_SIZE
    return sum(map(len, rows)) - shared * (len(rows) - 1)


def within_budget(groups: list[list[list[int]]], budget: int) -> list[list[int]]:
    """Each part's rows, numbered through all groups. Only a group above the budget is split."""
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
    parts, room = list[list[int]](), list[int]()
    for tokens, numbers in sorted(pieces, key=lambda piece: -piece[0]):
        index = next((i for i, left in enumerate(room) if left >= tokens), len(parts))
        if index == len(parts):
            parts.append([])
            room.append(budget)
        parts[index] += numbers
        room[index] -= tokens
    return parts


def as_many(parts: list[list[int]], count: int) -> list[list[int]]:
    """Halve the largest until there are `count`. Parts are empty if the rows do not suffice."""
    parts = list(parts)
    while len(parts) < count:
        largest = max(parts, key=len)
        half = -(-len(largest) // 2)
        parts[parts.index(largest)] = largest[:half]
        parts.append(largest[half:])
    return parts
