"""Make, score and write the samples that the output lacks, group by group."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace
from tqdm import tqdm

from rollout.data.failures import Failures, GroupFailed
from rollout.data.pipeline import Unscored, score_as_they_end
from rollout.data.sample import StoredSample
from rollout.data.scoring import Score, Scorer
from rollout.offline.output import OutputFile
from rollout.offline.reasoning import ReasoningFinder


@dataclass(frozen=True)
class PlannedGroup:
    places: Sequence[int]  # of its samples, in the output
    make: Callable[[int], Awaitable[StoredSample]]  # the sample at one of those, without a score
    # An episode's earlier lines take the score of its last: from their places to that one.
    followers: dict[int, int] = field(default_factory=dict)


def _scored(stored: StoredSample, score: Score | None) -> StoredSample:
    if score is None:
        return stored
    return replace(
        stored,
        reward=score.reward,
        episode_reward=None if stored.episode is None else score.reward,
        reward_parts=score.parts,
        reward_figures=score.figures,
    )


class GroupWriter:
    def __init__(self, output: OutputFile, scorer: Scorer | None, failures: Failures) -> None:
        self.tokens = self.dropped = 0
        self._output = output
        self._scorer = scorer
        self._failures = failures
        self._ranks = bool(scorer and scorer.needs_whole_groups)

    async def write(
        self,
        groups: Iterable[PlannedGroup],
        capacity: int,
        bar: "tqdm[Any]",
        finder: ReasoningFinder,
    ) -> None:
        """`capacity` samples are in the making at once."""
        self._finder = finder
        self._bar = bar
        self._began = time.monotonic()
        self._slots = asyncio.Semaphore(capacity)
        self._groups = asyncio.Semaphore(capacity)  # a slow judge must hold the sampling back
        try:
            async with asyncio.TaskGroup() as tasks:
                for group in groups:
                    number = self._failures.note_start()  # those that are done count as successes
                    if missing := [
                        place for place in group.places if not self._output.is_done(place)
                    ]:
                        await self._groups.acquire()
                        tasks.create_task(self._write_or_drop(number, group, missing))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _write_or_drop(self, number: int, group: PlannedGroup, missing: list[int]) -> None:
        try:
            await self._write_group(group, missing)
        except GroupFailed as error:
            self._failures.drop(error, number)
            self.dropped += 1
        finally:
            self._groups.release()

    async def _write_group(self, group: PlannedGroup, missing: list[int]) -> None:
        # A sample is written at once, unless its siblings can still change its fate. New siblings
        # change a group reward, so the stored ones are scored again, and are written first.
        is_joint = self._ranks or bool(group.followers)
        is_held = is_joint or self._failures.drops
        places = [*filter(self._output.is_done, group.places), *missing] if is_joint else missing

        leaders = sorted(place for place in places if place not in group.followers)
        made: dict[int, StoredSample] = {}

        async def make(place: int) -> Unscored:
            async with self._slots:
                made[place] = stored = await self._sample(group, place)
            return Unscored(stored.as_sample(), stored.data, stored.index, stored.sample)

        scores: dict[int, Score | None] = {}
        scoring = score_as_they_end(list(map(make, leaders)), self._scorer)
        async with contextlib.aclosing(scoring):
            async for number, score in scoring:
                scores[place := leaders[number]] = score
                if not is_held:
                    self._write(place, _scored(made[place], score))
        for place in group.followers:
            made[place] = await self._sample(group, place)
        for place in places if is_held else ():
            self._write(place, _scored(made[place], scores[group.followers.get(place, place)]))

    async def _sample(self, group: PlannedGroup, place: int) -> StoredSample:
        if self._output.has(place):
            return self._finder.marked(self._output.read(place))
        return await group.make(place)

    def _write(self, place: int, stored: StoredSample) -> None:
        if not self._output.has(place):
            self.tokens += len(stored.output_ids)
            speed = self.tokens / (time.monotonic() - self._began)
            self._bar.set_postfix_str(f"{speed:.0f} tokens/s", refresh=False)
            self._bar.update()
        self._output.write(place, stored.record())
