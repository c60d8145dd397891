"""The sequences that wait for a slot: first in, first out, but with groups kept whole."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator

from rollout.engine.scheduling.sequence import Sequence

LARGEST_GATHERING = 16  # so that no stream of one prompt's samples can hold up the others


class WaitingQueue:
    def __init__(self) -> None:
        self._order = OrderedDict[Sequence, None]()
        self._by_group = defaultdict[int, dict[Sequence, None]](dict)

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._order)

    @property
    def head(self) -> Sequence:
        return next(iter(self._order))

    def extend(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self._order[sequence] = self._by_group[sequence.group][sequence] = None

    def put_first(self, sequence: Sequence) -> None:
        self.extend([sequence])
        self._order.move_to_end(sequence, last=False)

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._order:
            del self._order[sequence], self._by_group[sequence.group][sequence]
            if not self._by_group[sequence.group]:
                del self._by_group[sequence.group]

    def gather(self) -> None:
        """Move the samples of the head's prompt up behind it, unless it was moved itself."""
        head = self.head
        if head.is_gathered:
            return
        others = (each for each in self._by_group[head.group] if each is not head)
        members = [head, *itertools.islice(others, LARGEST_GATHERING - 1)]
        for sequence in reversed(members):
            sequence.is_gathered = True
            self._order.move_to_end(sequence, last=False)
