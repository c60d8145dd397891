"""A batch's rows as a prefix tree without padding, so that what they share is computed once.

Rows branch only at whole pages, as in a server's prefix cache. A segment is a run of tokens that
the same rows share. Segments are laid end to end by depth, so a parent comes before its children.
"""

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.protocol.constants import PAGE_SIZE


@dataclass(frozen=True)
class Segment:
    path: tuple[int, ...]  # the segments from its root down to itself
    position: int  # of its first token in the rows
    start: int  # of that token among the packed ones
    length: int


@dataclass(frozen=True)
class PrefixTree:
    segments: list[Segment]
    tokens: Tensor  # [packed]
    positions: Tensor  # [packed]
    places: Tensor  # [rows, width]: where each column lies among the packed tokens, or else 0
    lengths: list[int]  # of the rows, as far as they are in the tree

    def indices_of(self, segment: Segment) -> Tensor:
        """The packed indices of all tokens from the root to the end of `segment`."""
        own = (self.segments[index] for index in segment.path)
        return torch.cat([torch.arange(x.start, x.start + x.length) for x in own])

    @functools.cached_property
    def leaf_paths(self) -> tuple[Tensor, Tensor]:
        """[leaves, longest] packed indices, and [packed]: each token's place among those."""
        parents = {segment.path[-2] for segment in self.segments if segment.path[1:]}
        paths = [self.indices_of(x) for x in self.segments if x.path[-1] not in parents]
        rows = torch.nn.utils.rnn.pad_sequence(paths, batch_first=True)
        places = torch.empty(len(self.tokens), dtype=torch.int64)
        for row, path in enumerate(paths):
            places[path] = row * rows.shape[1] + torch.arange(len(path))
        return rows.to(self.tokens.device), places.to(self.tokens.device)


def pack(input_ids: Tensor, lengths: list[int], salts: Sequence[Hashable] = ()) -> PrefixTree:
    """Build the tree of the first `lengths[row]` tokens of each row.

    Rows with different `salts`, such as their images, share nothing.
    """
    rows = [own[:length] for own, length in zip(input_ids.tolist(), lengths, strict=True)]

    def by_next_page(members: list[int], position: int) -> list[list[int]]:
        branches = defaultdict(list)
        for row in members:
            page = tuple(rows[row][position : position + PAGE_SIZE])
            branches[page, salts[row] if salts else None].append(row)
        return list(branches.values())

    places = torch.zeros(input_ids.shape, dtype=torch.int64)
    segments, tokens, positions = list[Segment](), list[int](), list[int]()
    root: tuple[int, ...] = ()
    queue = deque((own, 0, root) for own in by_next_page(list(range(len(rows))), 0))
    while queue:
        members, position, path = queue.popleft()
        first = rows[members[0]]
        if position >= len(first):
            continue
        for end in itertools.count(position + PAGE_SIZE, PAGE_SIZE):
            if len(branches := by_next_page(members, end)) > 1 or end >= len(first):
                break
        end, path = min(end, len(first)), (*path, len(segments))
        segments.append(Segment(path, position, len(tokens), end - position))
        places[members, position:end] = torch.arange(len(tokens), len(tokens) + end - position)
        tokens += first[position:end]
        positions += range(position, end)
        queue += ((own, end, path) for own in branches)
    device = input_ids.device
    packed = (torch.tensor(each, device=device) for each in (tokens, positions))
    return PrefixTree(segments, next(packed), next(packed), places.to(device), lengths)
