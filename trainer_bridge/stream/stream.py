"""Batches for a training loop, generated while it trains."""

import asyncio
import copy
import inspect
import logging
import os
import time
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sized
from concurrent.futures import wait
from typing import Any, Self, TypeVar

from rollout.client.blocking import RolloutClient
from rollout.client.client import sampler_of
from rollout.client.server import LONG_WAIT_SECONDS
from rollout.data.failures import Failures, GroupFailed, OnError
from rollout.data.rewards import Rewards
from rollout.data.scoring import Scorer
from rollout.errors import InvalidInput, RolloutError, name_some, refuse_unknown
from rollout.protocol.sampling import SamplingParams, checked_params, derive_seed
from rollout.protocol.validation import convert
from rollout.runtime.tasks import gather_or_cancel
from trainer_bridge import ranks
from trainer_bridge.episodes.player import Episode
from trainer_bridge.episodes.user_loop import UserLoop
from trainer_bridge.stream.batch import Batch, Origin, build_batch, groups_for_rank
from trainer_bridge.stream.episodes import EpisodeRules, Episodes, RowTooLong
from trainer_bridge.stream.gap import Rescored, rescore_one
from trainer_bridge.stream.group import Group, as_version
from trainer_bridge.stream.position import Position
from trainer_bridge.stream.producer import Producer, ProducerRules, TakenGroups
from trainer_bridge.stream.row_check import RowCheck
from trainer_bridge.stream.rows import IndexedRows, Rows, rows_of

log = logging.getLogger(__name__)

_GAP_IS_UNADJUSTED = (
    "batch.logprobs are taken after a grammar, bias or penalty, but the logprob_gap of a stale "
    "batch is taken without those. With unmasked_logprobs=True, both are without."
)

ROUND_SECONDS = 1.0  # the other ranks hear from rank 0 this often, so no collective times out
_HELD_OUT = -2  # stands for the epoch in the seeds of an evaluation

Prompts = Sized | Iterable[Any] | str | os.PathLike[str]
Result = TypeVar("Result")


def _check_rows(rows: Rows, episodes: Episodes) -> None:
    """Validate a list's first rows now. `RowCheck` does the rest, once a server can tokenise."""
    problems = []
    for index, row in enumerate(rows.listed() if isinstance(rows, IndexedRows) else ()):
        try:
            episodes.read(row)
        except InvalidInput as error:
            problems.append(f"row {index}: {error}")
    if problems:
        raise InvalidInput(f"{len(problems)} prompts are invalid: {name_some(problems)}")


def _sampling(params: SamplingParams | None, changes: dict[str, Any]) -> SamplingParams:
    if "sampling_seed" in changes:
        raise InvalidInput("each sample's seed derives from `seed`: give that instead")
    if (params := checked_params(params, changes)).max_new_tokens == 0:
        raise InvalidInput("max_new_tokens must be at least 1, or there is nothing to train on")
    return params


class RolloutStream:
    """Create it and call it on every rank. Rank 0 generates; a failure is raised on every rank."""

    def __init__(
        self,
        client: RolloutClient,
        prompts: Prompts,
        reward: Rewards | None = None,
        *,
        n: int = 8,
        max_staleness: int = 0,
        drop_stale: bool = False,
        seed: int = 0,
        shuffle: bool = True,
        prompt_key: str | None = None,
        keep: Callable[[Group], bool | Awaitable[bool]] | None = None,
        max_filtered: int = 1000,
        episode: Episode | None = None,
        max_episode_tokens: int | None = None,
        episode_timeout: float | None = None,
        unmasked_logprobs: bool = False,
        reward_timeout: float = 60.0,
        batch_timeout: float = 3600.0,
        position: dict[str, Any] | None = None,
        max_episodes: int | None = None,
        reward_processes: int = 0,
        chat_template_kwargs: dict[str, Any] | None = None,
        reward_weights: Mapping[str, float] | None = None,
        on_error: OnError = "raise",
        error_retries: int = 2,
        max_error_share: float = 0.1,
        check_gap: bool = True,
        encoding: str | None = None,
        episode_host: str | None = None,
        max_prompt_tokens: int | None = None,
        answer_key: str | None = None,
        **sampling: Any,
    ) -> None:
        """`prompts` is a list, a data set, an iterable or a file's path. `sampling` are fields of
        `SamplingParams`. docs/training.md describes the rest.
        """
        own = inspect.signature(RolloutStream).parameters
        refuse_unknown(sampling, [*SamplingParams.__struct_fields__, *own.keys() - {"sampling"}])
        if reward is None and reward_weights:
            raise InvalidInput("reward_weights needs a dict of rewards")
        if reward is None and episode is None:
            raise InvalidInput("give a reward function, or an episode that returns a reward")
        if max_staleness < 0:
            raise InvalidInput("max_staleness must be at least 0")
        for name, limit in (
            ("max_episode_tokens", max_episode_tokens),
            ("episode_timeout", episode_timeout),
            ("max_episodes", max_episodes),
            ("max_prompt_tokens", max_prompt_tokens),
        ):
            if limit is not None and not limit > 0:
                raise InvalidInput(f"{name} must be positive, or None")
        self._connection = ranks.shared_connection(client)
        self._fleet, self._loop = self._connection.fleet, self._connection.loop
        self._rows = rows_of(prompts, prompt_key, encoding, seed if shuffle else None)
        self._reading = prompt_key, encoding
        self._checks_gap = check_gap
        self._is_unmasked = unmasked_logprobs
        self._seed = seed
        self._batch_timeout = batch_timeout
        self._params = _sampling(SamplingParams(max_new_tokens=None), sampling | {"n": n})
        self._failures = failures = Failures(on_error, error_retries, max_error_share)
        self._scorer = None
        if reward is not None:
            self._scorer = Scorer(
                reward, reward_timeout, reward_processes, reward_weights, failures, answer_key
            )
        episode_rules = EpisodeRules(
            episode,
            max_episode_tokens,
            episode_timeout,
            max_episodes,
            prompt_key,
            convert(chat_template_kwargs or {}, dict[str, Any], "chat_template_kwargs"),
            unmasked_logprobs,
            episode_host,
            max_prompt_tokens,
        )
        self._user_loop = UserLoop()
        self._episodes = Episodes(
            self._connection.client, self._scorer, failures, episode_rules, self._user_loop
        )
        if not failures.drops:
            _check_rows(self._rows, self._episodes)
        order = Position(self._rows, seed, shuffle, position)
        self._position = order.save([])
        self._keep = keep
        self._limits_prompts = max_prompt_tokens is not None
        self._row_check: RowCheck | None = None
        rules = ProducerRules(
            max_staleness,
            drop_stale,
            self._is_kept if keep else None,
            max_filtered,
            self._limits_prompts,
        )
        self._producer = Producer(self._fleet, order, self._make, failures, rules)
        self._is_started = False

    async def _make(self, number: int) -> Group:
        row = await self._failures.retrying(lambda: self._rows.draw(number))
        seed = derive_seed(self._seed, row.epoch, row.index)
        return await self._episodes.group(number, row, self._params, seed)

    async def _is_kept(self, group: Group) -> bool:
        async def ask() -> bool:
            assert self._keep is not None
            return await verdict if inspect.isawaitable(verdict := self._keep(group)) else verdict

        return await self._user_loop.run(ask())

    async def _rows_pass(self) -> bool:
        """Whether the check of the rows has come far enough for sampling to start."""
        rows = self._rows
        if self._failures.drops or not (isinstance(rows, IndexedRows) and rows.is_cheap_to_read):
            return True
        self._row_check = self._row_check or RowCheck(rows, self._episodes)
        return await self._row_check.passes(ROUND_SECONDS)

    async def _start(self) -> None:
        if not self._is_started:
            if self._fleet.expected is None:
                await self._fleet.expect_what_they_hold()
            await self._episodes.start()
            self._producer.start()
            self._is_started = True

    def next_batch(self, groups: int) -> Batch:
        """This rank's part of the next `groups` groups."""
        if groups < 1 or groups % ranks.count():
            raise InvalidInput(f"groups must be a positive multiple of the {ranks.count()} ranks")
        taken, rescored, origin = self._wait(lambda: self._take(groups), self._oldest_row)
        self._position = taken.position
        own = groups_for_rank(taken.groups, ranks.rank(), ranks.count())
        return build_batch(own, taken.groups, taken.version, taken.counts, rescored, origin)

    async def _take(self, groups: int) -> tuple[TakenGroups, Rescored | None, Origin] | None:
        if not await self._rows_pass():
            return None
        try:
            taken = await self._producer.take(groups, ROUND_SECONDS)
        except Exception:
            self._rows.recover()
            raise
        if taken is None:
            return None
        origin = self._origin(self._params)
        if not self._checks_gap:
            return taken, None, origin
        sampler = sampler_of(self._connection.client)
        temperature = self._params.temperature
        rescored = await rescore_one(sampler, taken.groups, taken.version, temperature)
        if rescored and origin.is_adjusted:
            warnings.warn(_GAP_IS_UNADJUSTED, stacklevel=1)
        return taken, rescored, origin

    def _origin(self, params: SamplingParams) -> Origin:
        grammar = params.json_schema or params.regex or params.ebnf
        adjusts = params.penalises or params.logit_bias or params.min_new_tokens or grammar
        has_adapter = bool(self._fleet.expected and self._fleet.expected.adapter)
        is_adjusted = bool(adjusts) and not self._is_unmasked
        return Origin(
            self._episodes.servers,
            params.temperature,
            is_adjusted,
            has_adapter,
            self._episodes.tokenizer,
        )

    def _oldest_row(self) -> int | None:
        number = self._producer.pending.oldest_unfinished()
        return None if number is None else self._rows.index_of(number)

    def position(self) -> dict[str, Any]:
        """Where the last batch left off, as plain JSON. The same on every rank; no collective."""
        return copy.deepcopy(self._position)

    def evaluate(self, prompts: Prompts, **sampling: Any) -> Batch:
        """Score held-out prompts on the current version. Every rank gets all of them.

        The seeds are the same at every call. `n` is 1 unless it is given.
        """
        key, encoding = self._reading
        is_path = isinstance(prompts, str | os.PathLike)
        rows = rows_of(prompts, key, encoding if is_path else None, None)
        if not isinstance(rows, IndexedRows):
            raise InvalidInput("the prompts to evaluate need a length: make a list of them")
        params = _sampling(self._params, {"n": 1} | sampling)
        ranks.on_rank_zero(lambda: self._loop.run(self._start()))
        unfinished = set(range(rows.count))
        work = (
            self._loop.start(self._held_out(rows, params, unfinished))
            if ranks.rank() == 0
            else None
        )

        async def poll() -> tuple[list[Group], int, dict[str, int]] | None:
            assert work is not None
            await asyncio.to_thread(wait, [work], ROUND_SECONDS)
            return work.result() if work.done() else None

        try:
            groups, version, lost = self._wait(poll, lambda: min(unfinished, default=None))
        finally:
            if work:
                work.cancel()
        origin = ranks.on_rank_zero(lambda: self._origin(params))
        return build_batch(groups, groups, version, lost, None, origin)

    async def _held_out(
        self, rows: IndexedRows, params: SamplingParams, unfinished: set[int]
    ) -> tuple[list[Group], int, dict[str, int]]:
        lost = {"groups_failed": 0} if self._failures.drops else {}
        lost |= {"prompts_too_long": 0} if self._limits_prompts else {}

        async def group_of(row: int) -> Group | None:
            seed = derive_seed(self._seed, _HELD_OUT, row)
            self._failures.note_start()
            try:
                drawn = await self._failures.retrying(lambda: rows.draw(row))
                return await self._episodes.group(row, drawn, params, seed)
            except RowTooLong:
                lost["prompts_too_long"] += 1
            except GroupFailed as error:
                self._failures.drop(error)
                lost["groups_failed"] += 1
            finally:
                unfinished.remove(row)
            return None

        groups = list(filter(None, await gather_or_cancel(map(group_of, range(rows.count)))))
        if not groups:
            raise InvalidInput(f"no prompt to evaluate is left: {lost}")
        await self._fleet.follow()
        assert self._fleet.expected is not None
        version = as_version(self._fleet.expected.version)
        if any(group.versions - {version} for group in groups):
            raise RolloutError("the weights changed during the evaluation")
        return groups, version, lost

    def _wait(
        self,
        poll: Callable[[], Coroutine[Any, Any, Result | None]],
        oldest_row: Callable[[], int | None],
    ) -> Result:
        """Collective: poll on rank 0 until there is a result, and push if no server is left."""
        began = logged_at = time.monotonic()

        async def describe() -> str:
            servers = await asyncio.gather(*(each.describe() for each in self._fleet.servers))
            return "; ".join([f"the oldest unfinished row is {oldest_row()}", *servers])

        async def one_round() -> tuple[Result | None, bool]:
            nonlocal logged_at
            await self._start()
            if (result := await poll()) is not None:
                return result, False
            if (now := time.monotonic()) - began > self._batch_timeout:
                raise RolloutError(
                    f"no batch came within {self._batch_timeout:g} seconds (batch_timeout): "
                    + await describe()
                )
            if now - logged_at > LONG_WAIT_SECONDS:
                logged_at = now
                log.warning("no batch after %.0f seconds: %s", now - began, await describe())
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

    async def _stop(self) -> None:
        if self._row_check:
            self._row_check.cancel()
        await self._producer.stop()
        await self._episodes.close()

    def close(self) -> None:
        if not self._loop.is_closed:
            self._loop.run(self._stop())
        self._user_loop.close()
        if self._scorer:
            self._scorer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
