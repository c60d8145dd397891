"""Score held-out rows on one version of the weights."""

import asyncio

from rollout.client.monitor import Monitor
from rollout.data.failures import GroupFailed
from rollout.data.pipeline import RowLeftOut
from rollout.data.scoring import pass_rates
from rollout.errors import InvalidInput, RolloutError
from rollout.protocol.sampling import SamplingParams, derive_seed
from rollout.runtime.tasks import gather_or_cancel
from trainer_bridge.stream.group import Group, as_version
from trainer_bridge.stream.group_maker import GroupMaker, GroupRules
from trainer_bridge.stream.rows import IndexedRows

_HELD_OUT = -2  # stands for the epoch in the seeds, which are the same in every evaluation


class Evaluation:
    def __init__(
        self, rows: IndexedRows, params: SamplingParams, seed: int, rules: GroupRules
    ) -> None:
        self._rows, self._params, self._seed = rows, params, seed
        self._rules, self._failures = rules, rules.failures
        self._unfinished = set(range(rows.count))
        self._lost = {"groups_failed": 0} if rules.failures.drops else {}
        self._lost |= rules.reader.rules.left_out_counts()
        self._task: asyncio.Task[tuple[list[Group], int]] | None = None

    async def has_ended(self, maker: GroupMaker, monitor: Monitor, seconds: float) -> bool:
        """Start on the first call, and wait for up to `seconds`."""
        self._task = self._task or asyncio.create_task(self._run(maker, monitor))
        return bool((await asyncio.wait([self._task], timeout=seconds))[0])

    def result(self) -> tuple[list[Group], int, dict[str, float]]:
        """The groups, their version, and pass@k with the counts of the rows that were left out."""
        assert self._task is not None
        groups, version = self._task.result()
        return groups, version, pass_rates(group.episode_rewards for group in groups) | self._lost

    def oldest_row(self) -> int | None:
        return min(self._unfinished, default=None)

    def cancel(self) -> None:
        """Any thread may call this."""
        if self._task and not self._task.done():
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    async def _group(self, maker: GroupMaker, row: int) -> Group | None:
        self._failures.note_start()
        try:
            drawn = await self._failures.retrying(lambda: self._rows.draw(row))
            return await maker.make(
                row, drawn, self._params, derive_seed(self._seed, _HELD_OUT, row), self._rules
            )
        except RowLeftOut as cause:
            self._lost[cause.figure] += 1
        except GroupFailed as error:
            self._failures.drop(error)
            self._lost["groups_failed"] += 1
        finally:
            self._unfinished.remove(row)
        return None

    async def _run(self, maker: GroupMaker, monitor: Monitor) -> tuple[list[Group], int]:
        found = await gather_or_cancel(self._group(maker, row) for row in range(self._rows.count))
        if not (groups := list(filter(None, found))):
            raise InvalidInput(f"every prompt to evaluate has failed or is left out: {self._lost}")
        await monitor.refresh()
        assert monitor.expected is not None
        version = as_version(monitor.expected.version)
        if any(group.versions - {version} for group in groups):
            raise RolloutError("the weights changed during the evaluation")
        return groups, version
