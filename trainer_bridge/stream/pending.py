"""The groups that have been started and not yet consumed, and which of them make the next batch.

Groups are kept by age, so that no decision takes longer when there are more of them.
"""

import asyncio
import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass

from trainer_bridge.stream.group import Group


@dataclass
class _PendingGroup:
    oldest: int  # no token is older than this version
    task: asyncio.Task[None]
    group: Group | None = None


class PendingGroups:
    def __init__(self) -> None:
        self._entries: dict[int, _PendingGroup] = {}  # by the group's number
        self._unfinished = Counter[int]()  # by `oldest`
        self._finished = defaultdict[int, set[int]](set)  # their numbers, by `oldest`

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def numbers(self) -> list[int]:
        return list(self._entries)

    @property
    def first(self) -> int:
        """The number of the one that was started first."""
        return next(iter(self._entries))

    @property
    def finished(self) -> int:
        return sum(map(len, list(self._finished.values())))

    def oldest_unfinished(self) -> int | None:
        ages = ((each.oldest, n) for n, each in self._entries.items() if each.group is None)
        return min(ages, default=(None, None))[1]

    def outside(self, first: int, last: int) -> list[int]:
        """Those whose oldest token is not of these versions."""
        return [n for n, entry in self._entries.items() if not first <= entry.oldest <= last]

    def add(self, number: int, version: int, task: asyncio.Task[None]) -> None:
        self._entries[number] = _PendingGroup(version, task)
        self._unfinished[version] += 1

    def finish(self, group: Group, oldest: int) -> None:
        entry = self._entries[group.id]
        self._unfinished -= Counter([entry.oldest])
        entry.oldest, entry.group = oldest, group
        self._finished[oldest].add(group.id)

    def remove(self, number: int) -> _PendingGroup:
        entry = self._entries.pop(number)
        if entry.group is None:
            self._unfinished -= Counter([entry.oldest])
        else:
            self._finished[entry.oldest].remove(number)
            if not self._finished[entry.oldest]:
                del self._finished[entry.oldest]
        return entry

    def has_batch(self, size: int, expiring: int | None) -> bool:
        """Whether `size` have finished, and taking the oldest lets no unfinished one expire.

        `expiring` is the version that the next push makes too stale, or None if that is no matter.
        """
        if self.finished < size:
            return False
        rest = self._unfinished.copy()
        wanted = size
        youngest = 0
        for version in sorted(self._finished):
            taken = min(len(self._finished[version]), wanted)
            rest[version] += len(self._finished[version]) - taken
            youngest = version if taken else youngest
            wanted -= taken
        if expiring is None or min(self._unfinished, default=youngest) >= youngest:
            return True
        # Each later push is followed by one batch, which takes the oldest of the rest.
        queued = 0
        for version in sorted(+rest):
            queued += rest[version]
            if queued > (version - expiring) * size:
                return False
        return True

    def take(self, size: int) -> list[Group]:
        """The oldest finished groups, in the order of their numbers."""
        numbers: list[int] = []
        for version in sorted(self._finished):
            numbers += heapq.nsmallest(size - len(numbers), self._finished[version])
        return [group for number in sorted(numbers) if (group := self.remove(number).group)]
