"""Batches for a training loop, generated while it trains."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import wait
from typing import Any, Self, TypeVar

from rollout.client.blocking import RolloutClient, connection_of
from rollout.client.fleet import gather_or_cancel
from rollout.data.prompts import split_row
from rollout.data.rewards import AnswerReward, Reward, find_reward
from rollout.data.scoring import Scorer
from rollout.errors import InvalidInput, RolloutError, name_some
from rollout.protocol.sampling import SamplingParams, checked_params, derive_seed
from trainer_bridge import ranks
from trainer_bridge.stream.batch import Batch, build_batch, groups_for_rank
from trainer_bridge.stream.episodes import Episode, Episodes, Group, as_version
from trainer_bridge.stream.position import Position
from trainer_bridge.stream.producer import Producer, ProducerRules

ROUND_SECONDS = 1.0  # the other ranks hear from rank 0 this often, so no collective times out
_HELD_OUT = -2  # stands for the epoch in the seeds of an evaluation

Result = TypeVar("Result")


def _check_rows(rows: Sequence[Any], prompt_key: str | None, reward: Reward | None) -> None:
    problems = []
    for index, row in enumerate(rows):
        try:
            data = split_row(row, prompt_key)[1]
            if isinstance(reward, AnswerReward):
                reward.expected(data)
        except InvalidInput as error:
            problems.append(f"row {index}: {error}")
    if problems:
        raise InvalidInput(f"{len(problems)} prompts are invalid: {name_some(problems)}")


class RolloutStream:
    """Create it and call it on every rank. Rank 0 generates; a failure is raised on every rank."""

    def __init__(
        self,
        client: RolloutClient,
        prompts: Sequence[Any],
        reward: Reward | str | None = None,
        *,
        n: int = 8,
        max_staleness: int = 0,
        drop_stale: bool = False,
        seed: int = 0,
        shuffle: bool = True,
        prompt_key: str | None = None,
        keep: Callable[[Group], bool] | None = None,
        max_filtered: int = 1000,
        episode: Episode | None = None,
        max_episode_tokens: int | None = None,
        episode_timeout: float | None = None,
        unmasked_logprobs: bool = False,
        reward_timeout: float = 60.0,
        batch_timeout: float = 3600.0,
        position: dict[str, Any] | None = None,
        **sampling: Any,
    ) -> None:
        """`prompts` are prompts or rows, taken epoch after epoch. `sampling` are fields of
        `SamplingParams`. docs/training.md describes the rest.
        """
        if isinstance(prompts, str) or not hasattr(prompts, "__len__") or not len(prompts):
            raise InvalidInput("prompts must be a list, or a data set, with at least one row")
        if reward is None and episode is None:
            raise InvalidInput("give a reward function, or an episode that returns a reward")
        if max_staleness < 0 or (max_episode_tokens is not None and max_episode_tokens < 1):
            raise InvalidInput(
                "max_staleness must be at least 0, and max_episode_tokens at least 1"
            )
        if "sampling_seed" in sampling:
            raise InvalidInput("each sample's seed derives from `seed`: give that instead")
        self._connection = connection_of(client)
        self._fleet, self._loop = self._connection.fleet, self._connection.loop
        self._prompts = prompts
        self._seed = seed
        self._batch_timeout = batch_timeout
        self._params = checked_params(None, sampling | {"n": n})
        reward = find_reward(reward) if isinstance(reward, str) else reward
        if isinstance(prompts, list | tuple):  # a lazy data set is checked as it is read
            _check_rows(prompts, prompt_key, reward)
        scorer = Scorer(reward, reward_timeout) if reward else None
        self._episodes = Episodes(
            self._connection.client,
            scorer,
            episode,
            max_episode_tokens,
            episode_timeout,
            prompt_key,
            unmasked_logprobs,
        )
        self._order = Position(len(prompts), seed, shuffle, position)
        self._position = self._order.save([])
        rules = ProducerRules(max_staleness, drop_stale, keep, max_filtered)
        self._producer = Producer(self._fleet, self._order, self._make, rules)
        self._is_started = False

    async def _make(self, number: int) -> Group:
        row, seed = self._order.row_and_seed(number)
        return await self._episodes.group(number, row, self._prompts[row], self._params, seed)

    async def _start(self) -> None:
        if not self._is_started:
            if self._fleet.expected is None:
                await self._fleet.expect_what_they_hold()
            infos = await self._fleet.model_infos()
            self._episodes.token_limit = min(info["token_limit"] for info in infos)
            self._producer.start()
            self._is_started = True

    def next_batch(self, groups: int) -> Batch:
        """This rank's part of the next `groups` groups."""
        if groups < 1 or groups % ranks.count():
            raise InvalidInput(f"groups must be a positive multiple of the {ranks.count()} ranks")
        taken = self._wait(lambda: self._producer.take(groups, ROUND_SECONDS))
        self._position = taken.position
        own = groups_for_rank(taken.groups, ranks.rank(), ranks.count())
        return build_batch(own, taken.groups, taken.version, taken.counts)

    def position(self) -> dict[str, Any]:
        """Where the last batch left off, as plain JSON. The same on every rank; no collective."""
        return dict(self._position)

    def evaluate(self, prompts: Sequence[Any], **sampling: Any) -> Batch:
        """Score held-out prompts on the current version. Every rank gets all of them.

        The seeds are the same at every call. `n` is 1 unless it is given.
        """
        if not len(prompts):
            raise InvalidInput("there are no prompts to evaluate")
        params = checked_params(self._params, {"n": 1} | sampling)
        ranks.on_rank_zero(lambda: self._loop.run(self._start()))
        work = self._loop.start(self._held_out(prompts, params)) if ranks.rank() == 0 else None

        async def poll() -> tuple[list[Group], int] | None:
            assert work is not None
            await asyncio.to_thread(wait, [work], ROUND_SECONDS)
            return work.result() if work.done() else None

        try:
            groups, version = self._wait(poll)
        finally:
            if work:
                work.cancel()
        return build_batch(groups, groups, version, {})

    async def _held_out(
        self, prompts: Sequence[Any], params: SamplingParams
    ) -> tuple[list[Group], int]:
        groups = await gather_or_cancel(
            self._episodes.group(
                row, row, prompts[row], params, derive_seed(self._seed, _HELD_OUT, row)
            )
            for row in range(len(prompts))
        )
        assert self._fleet.expected is not None
        version = as_version(self._fleet.expected.version)
        if any(group.versions - {version} for group in groups):
            raise RolloutError("the weights changed during the evaluation")
        return groups, version

    def _wait(self, poll: Callable[[], Coroutine[Any, Any, Result | None]]) -> Result:
        """Collective: poll on rank 0 until there is a result, and push if no server is left."""
        deadline = time.monotonic() + self._batch_timeout

        async def one_round() -> tuple[Result | None, bool]:
            await self._start()
            if (result := await poll()) is not None:
                return result, False
            if time.monotonic() > deadline:
                raise RolloutError(
                    f"no batch came within {self._batch_timeout:g} seconds (batch_timeout): "
                    "is a server paused, or an episode stuck?"
                )
            if not self._fleet.current:
                await asyncio.shield(self._fleet.probe())
            if not self._fleet.current and self._connection.push_again is None:
                await self._fleet.choose()  # raises unless one returns in time
            return None, not self._fleet.current

        while True:
            result, needs_push = ranks.on_rank_zero(lambda: self._loop.run(one_round()))
            if result is not None:
                return result
            if needs_push and self._connection.push_again:
                self._connection.push_again()

    def close(self) -> None:
        if not self._loop.is_closed:
            self._loop.run(self._producer.stop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
