"""Keep generation ahead of training, but never further than the staleness allows.

Runs on rank 0, on the client's event loop. With batches of B groups and a staleness of S, at most
(S + 1) * B groups are started and unconsumed, less those consumed since the last push. That is
AReaL's bound, in a form that also holds when pushes are skipped.
"""

import asyncio
import contextlib
import inspect
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from rollout.client.fleet import Fleet
from rollout.data.scoring import contained
from rollout.errors import InvalidInput, RolloutError, printable
from trainer_bridge.stream.episodes import Group, UnusableRow, as_version
from trainer_bridge.stream.pending import PendingGroups
from trainer_bridge.stream.position import Position

log = logging.getLogger(__name__)


@dataclass
class ProducerRules:
    max_staleness: int
    drop_stale: bool
    keep: Callable[[Group], bool | Awaitable[bool]] | None
    max_filtered: int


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
        self.pending = PendingGroups()
        self._version = self._size = self._taken_since_push = 0
        self._filtered_in_a_row = self._skipped_in_a_row = 0
        self._is_awaited = self._is_closed = False
        self._error: Exception | None = None  # it stops admission, until `take` has raised it
        self._errors_raised = 0
        self._reported: set[str] = set()
        self._changed = asyncio.Event()
        self._counts = Counter[str]()
        self._counted_from = time.monotonic()

    def start(self) -> None:
        self._fleet.on_push.append(self._on_push)
        self._counted_from = time.monotonic()

    async def stop(self) -> None:
        with contextlib.suppress(ValueError):
            self._fleet.on_push.remove(self._on_push)
        self._is_closed = True
        for number in self.pending.numbers:
            self.pending.remove(number).task.cancel()

    def _on_push(self) -> None:
        with contextlib.suppress(RolloutError):  # the next `take` raises it
            self._note_version()
            self._admit()

    def _note_version(self) -> None:
        assert self._fleet.expected is not None
        version = as_version(self._fleet.expected.version)
        if version != self._version:
            self._version = version
            self._taken_since_push = 0
            for number in self.pending.outside(version - self._rules.max_staleness, version):
                self.pending.remove(number).task.cancel()
                self._expire(number)

    def _expire(self, number: int) -> None:
        self._counts["groups_dropped" if self._rules.drop_stale else "groups_redone"] += 1
        if not self._rules.drop_stale:  # there were more pushes than batches
            self._launch(number)

    def _admit(self) -> None:
        ahead = (self._rules.max_staleness + 1) * self._size - self._taken_since_push
        while not self._error and len(self.pending) < max(ahead, self._size * self._is_awaited):
            self._launch(self._position.issue())

    def _launch(self, number: int) -> None:
        task = asyncio.create_task(self._fill(number, self._errors_raised))
        self.pending.add(number, self._version, task)

    async def _fill(self, number: int, errors_before: int) -> None:
        try:
            try:
                await self._finish(await self._make(number))
            except UnusableRow as error:
                self._skip(number, error)
        except Exception as error:
            if (task := asyncio.current_task()) and task.cancelling():
                return  # the group had expired, and its episode raised while it was ended
            self.pending.remove(number)
            self._position.put_back(number)
            # One outage fails many groups. Those that began before it was raised just start again.
            if errors_before == self._errors_raised:
                self._error = self._error or error
        self._admit()
        self._changed.set()

    async def _finish(self, group: Group) -> None:
        self._skipped_in_a_row = 0
        self._count(group)
        is_kept = self._rules.keep(group) if self._rules.keep else True
        if not (await contained(is_kept) if inspect.isawaitable(is_kept) else is_kept):
            return self._filter(group.id)
        self._filtered_in_a_row = 0
        if (
            oldest := min({self._version} | group.versions)
        ) >= self._version - self._rules.max_staleness:
            return self.pending.finish(group, oldest)
        self.pending.remove(group.id)
        self._expire(group.id)

    def _skip(self, number: int, error: UnusableRow) -> None:
        """Raising would end every resumed run at this row."""
        # Skips end sooner than samples do, so none counts while an earlier group may be usable.
        self._skipped_in_a_row += number == self.pending.first
        if self._skipped_in_a_row >= self._rules.max_filtered:
            self._skipped_in_a_row = 0
            raise InvalidInput(
                f"{self._rules.max_filtered} rows in a row are unusable (max_filtered): {error}"
            )
        if str(error) not in self._reported:
            self._reported.add(str(error))
            log.warning("skipping %s", printable(str(error), keep=""))
        self._counts["groups_skipped"] += 1
        self.pending.remove(number)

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
            self._filtered_in_a_row = 0
            raise RolloutError(
                f"`keep` has refused {self._rules.max_filtered} groups in a row (max_filtered): "
                "the task may be too hard or too easy, or the reward constant"
            )
        self.pending.remove(number)

    def _has_batch(self) -> bool:
        expiring = None if self._rules.drop_stale else self._version - self._rules.max_staleness
        return self.pending.has_batch(self._size, expiring)

    async def _follow_the_servers(self) -> None:
        await self._fleet.follow()
        if self._is_closed:
            raise RolloutError("the stream has been closed")
        self._note_version()

    async def take(self, size: int, timeout: float) -> TakenGroups | None:
        """The next batch, or None if it is not ready within `timeout` seconds."""
        await self._follow_the_servers()
        self._size = size
        self._is_awaited = True
        self._admit()
        if not self._has_batch():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while not self._error and not self._has_batch():
                        self._changed.clear()
                        await self._changed.wait()
            await self._follow_the_servers()
        if error := self._error:
            self._error = None
            self._errors_raised += 1
            raise error
        if not self._has_batch():
            return None
        groups = self.pending.take(size)
        self._is_awaited = False
        self._taken_since_push += size
        self._admit()
        position = self._position.save(self.pending.numbers)
        return TakenGroups(groups, self._version, self._report(), position)

    def _report(self) -> dict[str, float]:
        counts = self._counts
        seconds = time.monotonic() - self._counted_from
        self._counts = Counter()
        self._counted_from = time.monotonic()
        lost = {key: counts[key] for key in ("groups_filtered", "groups_dropped", "groups_redone")}
        lost |= {"groups_skipped": counts["groups_skipped"]} if counts["groups_skipped"] else {}
        # With a filter, a batch's own groups would hide a collapse of the rewards.
        unfiltered = counts["groups"] and self._rules.keep
        equal = {"equal_reward_groups": counts["equal"] / counts["groups"]} if unfiltered else {}
        return {"tokens_per_second": counts["tokens"] / seconds, **lost, **equal}
