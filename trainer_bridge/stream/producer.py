"""Keep generation ahead of training, but never further than the staleness allows.

Runs on rank 0, on the client's event loop. With batches of B groups and a staleness of S, at most
(S + 1) * B groups are started and unconsumed, less those consumed since the last push. That is
AReaL's bound, in a form that also holds when pushes are skipped.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from rollout.client.fleet import Fleet
from rollout.errors import RolloutError
from trainer_bridge.stream.episodes import Group, as_version
from trainer_bridge.stream.position import Position


@dataclass
class ProducerRules:
    max_staleness: int
    drop_stale: bool
    keep: Callable[[Group], bool] | None
    max_filtered: int


@dataclass
class _PendingGroup:
    oldest: int  # no token is older than this version
    task: asyncio.Task[None]
    group: Group | None = None


@dataclass(frozen=True)
class TakenGroups:
    groups: list[Group]
    version: int
    counts: dict[str, float]  # since the last batch
    position: dict[str, Any]


class Producer:
    def __init__(
        self,
        fleet: Fleet,
        position: Position,
        make: Callable[[int], Coroutine[Any, Any, Group]],
        rules: ProducerRules,
    ) -> None:
        self._fleet = fleet
        self._position = position
        self._make = make
        self._rules = rules
        self._pending: dict[int, _PendingGroup] = {}
        self._version = self._size = self._taken_since_push = self._filtered_in_a_row = 0
        self._is_awaited = False
        self._error: BaseException | None = None
        self._changed = asyncio.Event()
        self._counts = Counter[str]()
        self._counted_from = time.monotonic()

    def start(self) -> None:
        self._fleet.on_push.append(self._on_push)
        self._counted_from = time.monotonic()
        self._on_push()

    async def stop(self) -> None:
        with contextlib.suppress(ValueError):
            self._fleet.on_push.remove(self._on_push)
        self._error = RolloutError("the stream has been closed")
        for entry in self._pending.values():
            entry.task.cancel()

    def _on_push(self) -> None:
        assert self._fleet.expected is not None
        try:
            version = as_version(self._fleet.expected.version)
        except RolloutError as error:
            self._error = error
            return
        if version != self._version:
            self._version = version
            self._taken_since_push = 0
        self._admit()

    def _admit(self) -> None:
        if self._error:
            return
        for number, entry in list(self._pending.items()):
            if not 0 <= self._version - entry.oldest <= self._rules.max_staleness:
                self._pending.pop(number).task.cancel()
                self._counts["groups_dropped" if self._rules.drop_stale else "groups_redone"] += 1
                if not self._rules.drop_stale:  # there were more pushes than batches
                    self._launch(number)
        ahead = (self._rules.max_staleness + 1) * self._size - self._taken_since_push
        while len(self._pending) < max(ahead, self._size * self._is_awaited):
            self._launch(self._position.issue())

    def _launch(self, number: int) -> None:
        self._pending[number] = _PendingGroup(
            self._version, asyncio.create_task(self._fill(number))
        )

    async def _fill(self, number: int) -> None:
        try:
            group = await self._make(number)
            self._count(group)
            if self._rules.keep is None or self._rules.keep(group):
                entry = self._pending[number]
                self._filtered_in_a_row = 0
                entry.group = group
                entry.oldest = min({self._version} | group.versions)
            else:
                self._filter(number)
            self._admit()
        except Exception as error:
            self._error = self._error or error
        self._changed.set()

    def _count(self, group: Group) -> None:
        self._counts["groups"] += 1
        self._counts["equal"] += len(set(group.rewards)) == 1
        self._counts["tokens"] += sum(
            len(s.versions) - s.versions.count(None) for s in group.samples
        )

    def _filter(self, number: int) -> None:
        self._counts["groups_filtered"] += 1
        self._filtered_in_a_row += 1
        if self._filtered_in_a_row >= self._rules.max_filtered:
            raise RolloutError(
                f"`keep` has refused {self._filtered_in_a_row} groups in a row (max_filtered): "
                "the task may be too hard or too easy, or the reward constant"
            )
        del self._pending[number]

    async def take(self, size: int, timeout: float) -> TakenGroups | None:
        """The next batch, or None if it is not ready within `timeout` seconds."""
        self._size = size
        self._is_awaited = True
        self._admit()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self._error and not self._choose():
                    self._changed.clear()
                    await self._changed.wait()
        if self._error:
            raise self._error
        if not (numbers := self._choose()):
            return None
        groups = [group for number in sorted(numbers) if (group := self._pending.pop(number).group)]
        self._is_awaited = False
        self._taken_since_push = self._taken_since_push + size
        self._admit()
        return TakenGroups(
            groups, self._version, self._report(), self._position.save(list(self._pending))
        )

    def _choose(self) -> list[int]:
        """The oldest finished groups, unless taking them would let an unfinished one expire."""
        pending, size = self._pending, self._size
        by_age = sorted(pending, key=lambda number: (pending[number].oldest, number))
        chosen = [number for number in by_age if pending[number].group][:size]
        if len(chosen) < size:
            return []
        if self._rules.drop_stale or all(
            pending[ours].oldest == pending[best].oldest
            for ours, best in zip(chosen, by_age, strict=False)
        ):
            return chosen
        # The group at `place` among the rest is taken after `place // size + 1` more pushes.
        rest = [pending[number].oldest for number in by_age if number not in chosen]
        last_allowed = [oldest + self._rules.max_staleness - self._version for oldest in rest]
        return chosen if all(p // size + 1 <= left for p, left in enumerate(last_allowed)) else []

    def _report(self) -> dict[str, float]:
        counts = self._counts
        seconds = time.monotonic() - self._counted_from
        self._counts = Counter()
        self._counted_from = time.monotonic()
        lost = {key: counts[key] for key in ("groups_filtered", "groups_dropped", "groups_redone")}
        # With a filter, a batch's own groups would hide a collapse of the rewards.
        unfiltered = counts["groups"] and self._rules.keep
        equal = {"equal_reward_groups": counts["equal"] / counts["groups"]} if unfiltered else {}
        return {"tokens_per_second": counts["tokens"] / seconds, **lost, **equal}
