"""When a batch has more samples than there are slots, start its longest groups first.

A step of RL ends with its longest sample, which should therefore not start last. Nobody knows the
lengths beforehand, but a group's samples have like ones. So each group's first sample goes ahead
as a probe, and the others follow by how long their group has proved to be (the idea is Seer's).

This happens in rounds. A round orders the sequences that wait as it begins, and later arrivals
wait for its end, so that none can starve.
"""

import itertools
from collections import deque
from dataclasses import dataclass, field

from rollout.engine.scheduling.admission.waiting import WaitingQueue
from rollout.engine.scheduling.sequence import Sequence
from rollout.protocol.constants import PAGE_SIZE

BATCHES_PER_ROUND = 12


@dataclass(slots=True)
class _ProbedGroup:
    waiting: deque[Sequence] = field(default_factory=deque)
    started: list[Sequence] = field(default_factory=list)

    def promise(self) -> tuple[bool, int]:
        """A group of which no sample has ended may be of any length, and so ranks highest."""
        longest = max(each.request.resumed_tokens + each.new_tokens for each in self.started)
        return not any(each.finish for each in self.started), longest


class LongestFirst:
    def __init__(self, waiting: WaitingQueue) -> None:
        self._waiting = waiting
        self._probes = deque[Sequence]()
        self._groups: dict[int, _ProbedGroup] = {}  # those with samples besides the probe

    def begin_round(self, slots: int, spare_pages: int) -> None:
        """A probe's prompt must stay cached for its siblings, so a round has only what fits."""
        if self._probes or self._groups:
            return
        probes: dict[int, Sequence] = {}
        for sequence in itertools.islice(self._waiting, BATCHES_PER_ROUND * slots):
            if probe := probes.get(sequence.group):
                own = self._groups.setdefault(sequence.group, _ProbedGroup(started=[probe]))
                own.waiting.append(sequence)
            elif (spare_pages := spare_pages - sequence.length // PAGE_SIZE) >= 0:
                probes[sequence.group] = sequence
            else:
                break
        self._probes.extend(probes.values())

    def follower(self, turn: int) -> Sequence | None:
        """A sample that will need its probe's prompt, from each group in turn."""
        if not self._groups:
            return None
        return next(
            itertools.islice(self._groups.values(), turn % len(self._groups), None)
        ).waiting[-1]

    def choose(self) -> Sequence | None:
        """The sequence to start next, if a round is under way."""
        while self._probes:
            if self._probes[0] in self._waiting:
                return self._probes[0]
            self._probes.popleft()
        for key, group in list(self._groups.items()):
            while group.waiting and group.waiting[0] not in self._waiting:
                group.started.append(group.waiting.popleft())
            if not group.waiting:
                del self._groups[key]
        return (
            max(self._groups.values(), key=_ProbedGroup.promise).waiting[0]
            if self._groups
            else None
        )
