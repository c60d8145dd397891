"""Keep generation ahead of training, but never further than the staleness allows.

Runs on rank 0, on the client's event loop. With batches of B groups and a staleness of S, at most
(S + 1) * B groups are started and unconsumed, less those consumed since the last push. That is
AReaL's bound, in a form that also holds when pushes are skipped.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from rollout.client.monitor import Monitor
from rollout.data.failures import Failures, GroupFailed, UnusableRow
from rollout.data.pipeline import RowLeftOut
from rollout.errors import InvalidInput, RolloutError
from trainer_bridge.stream.group import Group, as_version
from trainer_bridge.stream.pending import PendingGroups
from trainer_bridge.stream.position import Position
from trainer_bridge.stream.rows import OutOfRows

log = logging.getLogger(__name__)

MOST_LEFT_OUT_IN_A_ROW = 10_000
REPORTED_REFUSALS = 100


@dataclass
class ProducerRules:
    max_staleness: int
    drop_stale: bool
    keep: Callable[[Group], Awaitable[bool]] | None
    max_filtered: int
    left_out_figures: list[str]


@dataclass(frozen=True)
class TakenGroups:
    groups: list[Group]
    version: int
    counts: dict[str, float]  # since the last batch
    position: dict[str, Any]


class Producer:
    def __init__(
        self,
        monitor: Monitor,
        position: Position,
        make: Callable[[int], Coroutine[Any, Any, Group]],
        failures: Failures,
        rules: ProducerRules,
    ) -> None:
        """Create it on the client's event loop."""
        self._monitor = monitor
        self._position = position
        self._make = make
        self._failures = failures
        self._rules = rules
        self.pending = PendingGroups()
        self._version = self._size = self._taken_since_push = 0
        self._filtered_in_a_row = self._left_out_in_a_row = 0
        self._out_of_rows: OutOfRows | None = None
        self._is_awaited = self._is_closed = False
        self._error: Exception | None = None  # it stops admission, until `take` has raised it
        self._errors_raised = 0
        self._changed = asyncio.Event()
        self._counts = Counter[str]()
        self._counted_from = time.monotonic()
        self._following = asyncio.create_task(self._follow_pushes())

    def stop(self) -> None:
        self._following.cancel()
        self._is_closed = True
        for number in self.pending.numbers:
            self.pending.remove(number).task.cancel()

    async def _follow_pushes(self) -> None:
        while True:
            await self._monitor.next_weights()
            with contextlib.suppress(RolloutError):  # the next `take` raises it
                self._note_version()
                self._admit()

    def _note_version(self) -> None:
        assert self._monitor.expected is not None
        version = as_version(self._monitor.expected.version)
        if version != self._version:
            self._version = version
            self._taken_since_push = 0
            for number in self.pending.outside(version - self._rules.max_staleness, version):
                self.pending.remove(number).task.cancel()
                self._expire(number)

    def _expire(self, number: int) -> None:
        self._counts["groups_dropped" if self._rules.drop_stale else "groups_redone"] += 1
        if not self._rules.drop_stale:  # it expired since there were more pushes than batches
            self._launch(number)

    def _admit(self) -> None:
        ahead = (self._rules.max_staleness + 1) * self._size - self._taken_since_push
        wanted = max(ahead, self._size * self._is_awaited)
        while not self._error and len(self.pending) < wanted:
            if self._out_of_rows and self._position.upcoming >= self._out_of_rows.rows:
                break
            self._failures.note_start()
            self._launch(self._position.issue())

    def _launch(self, number: int) -> None:
        task = asyncio.create_task(self._fill(number, self._errors_raised))
        self.pending.add(number, self._version, task)

    async def _fill(self, number: int, errors_before: int) -> None:
        task = asyncio.current_task()
        assert task is not None
        try:
            try:
                await self._finish(await self._make(number))
            except RowLeftOut as cause:
                self._leave_out(number, cause)
            except GroupFailed as error:
                if task.cancelling():
                    raise
                self._failures.drop(error)
                self._counts["groups_failed"] += 1
                self.pending.remove(number)
        except Exception as error:
            if task.cancelling():
                return  # the group had expired, and its episode raised while it was ended
            self.pending.remove(number)
            self._note_error(number, error, errors_before)
        self._admit()
        self._changed.set()

    def _note_error(self, number: int, error: Exception, errors_before: int) -> None:
        if isinstance(error, OutOfRows):
            self._out_of_rows = error
        # Report an outage once. Groups that began before `take` raised it just start again.
        elif errors_before == self._errors_raised and not self._error:
            self._error = error
            if isinstance(error, UnusableRow):
                return  # once it has been raised, the stream goes on without it
        self._position.put_back(number)

    async def _finish(self, group: Group) -> None:
        self._count(group)
        self._left_out_in_a_row = 0
        if self._rules.keep and not await self._rules.keep(group):
            return self._filter(group.id)
        self._filtered_in_a_row = 0
        if (
            oldest := min({self._version} | group.versions)
        ) >= self._version - self._rules.max_staleness:
            return self.pending.finish(group, oldest)
        self.pending.remove(group.id)
        self._expire(group.id)

    def _count(self, group: Group) -> None:
        self._counts["groups"] += 1
        self._counts["equal"] += not group.has_signal
        self._counts["tokens"] += sum(
            len(s.versions) - s.versions.count(None) for s in group.samples
        )

    def _leave_out(self, number: int, cause: RowLeftOut) -> None:
        self._counts[cause.figure] += 1
        self._left_out_in_a_row += 1
        if self._left_out_in_a_row >= MOST_LEFT_OUT_IN_A_ROW:
            self._left_out_in_a_row = 0
            raise InvalidInput(
                f"{MOST_LEFT_OUT_IN_A_ROW} prompts in a row are left out. The last: {cause}"
            )
        self.pending.remove(number)

    def _filter(self, number: int) -> None:
        self._counts["groups_filtered"] += 1
        self._filtered_in_a_row += 1
        if self._filtered_in_a_row % REPORTED_REFUSALS == 0:
            log.warning("dynamic sampling has refused the last %d groups", self._filtered_in_a_row)
        if self._filtered_in_a_row >= self._rules.max_filtered:
            self._filtered_in_a_row = 0
            raise RolloutError(
                f"dynamic sampling (`keep`) has refused {self._rules.max_filtered} groups in a "
                "row: the task may be too hard or too easy, or the reward constant"
            )
        self.pending.remove(number)

    @property
    def _is_spent(self) -> bool:
        return bool(self._out_of_rows) and self.pending.finished == len(self.pending)

    def _has_batch(self) -> bool:
        expiring = None if self._rules.drop_stale else self._version - self._rules.max_staleness
        return self.pending.has_batch(self._size, expiring)

    async def _follow_the_servers(self) -> None:
        await self._monitor.refresh()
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
                    while not self._error and not self._has_batch() and not self._is_spent:
                        self._changed.clear()
                        await self._changed.wait()
            await self._follow_the_servers()
        if error := self._error:
            self._error = None
            self._errors_raised += 1
            raise error
        if not self._has_batch():
            if self._is_spent:
                raise InvalidInput(
                    f"{self._out_of_rows}, and {len(self.pending)} groups are left for a batch of "
                    f"{size}. An iterator is read once, but a list or a data set again and again"
                )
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
        lost |= {"groups_failed": counts["groups_failed"]} if self._failures.drops else {}
        lost |= {figure: counts[figure] for figure in self._rules.left_out_figures}
        # Count equal-reward groups before the filter, which removes them from the batch.
        unfiltered = counts["groups"] and self._rules.keep
        equal = {"equal_reward_groups": counts["equal"] / counts["groups"]} if unfiltered else {}
        return {"tokens_per_second": counts["tokens"] / seconds, **lost, **equal}
