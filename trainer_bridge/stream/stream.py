"""Batches for a training loop, generated while it trains."""

import copy
import inspect
import logging
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

from rollout.client.monitor import LONG_WAIT_SECONDS, ServerInfo
from rollout.data.failures import Failures, OnError
from rollout.data.pipeline import RowReader, RowRules
from rollout.data.rewards import Rewards
from rollout.data.scoring import Scorer
from rollout.errors import InvalidInput, RolloutError, name_some, refuse_unknown
from rollout.protocol.sampling import SamplingParams, checked_params, derive_seed
from rollout.protocol.validation import convert
from trainer_bridge import ranks
from trainer_bridge.client import RolloutClient, shared_client
from trainer_bridge.episodes.environment import VerifiersEnv
from trainer_bridge.episodes.player import Episode, EpisodeRules
from trainer_bridge.episodes.user_loop import UserLoop
from trainer_bridge.origin import Origin
from trainer_bridge.stream.batch import Batch, build_batch, groups_for_rank, with_numerics_of
from trainer_bridge.stream.evaluation import Evaluation
from trainer_bridge.stream.gap import Rescored, rescore_one
from trainer_bridge.stream.group import Group
from trainer_bridge.stream.group_maker import GroupMaker, GroupRules
from trainer_bridge.stream.position import Position
from trainer_bridge.stream.producer import Producer, ProducerRules, TakenGroups
from trainer_bridge.stream.row_check import RowCheck
from trainer_bridge.stream.rows import IndexedRows, Rows, rows_of
from trainer_bridge.stream.teacher import Teacher, TeacherSource
from trainer_bridge.weights.sync import open_sync

log = logging.getLogger(__name__)

ROUND_SECONDS = 1.0  # the other ranks hear from rank 0 this often, so no collective times out

Prompts = Sized | Iterable[Any] | str | os.PathLike[str]
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Sampling:
    """What rank 0 has on the client's event loop, from the first batch or evaluation on."""

    infos: list[ServerInfo]
    maker: GroupMaker
    producer: Producer
    row_check: RowCheck | None


def _check_rows(rows: Rows, reader: RowReader) -> None:
    """Validate a list's first rows now. `RowCheck` does the rest, once a server can tokenise."""
    problems = []
    for index, row in enumerate(rows.listed() if isinstance(rows, IndexedRows) else ()):
        try:
            reader.read(row, has_vision=True)  # which only the servers know
        except InvalidInput as error:
            problems.append(f"row {index}: {error}")
    if problems:
        raise InvalidInput(f"{len(problems)} prompts are invalid: {name_some(problems)}")


def _no_reward(*_: object) -> float:
    return 0.0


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
        prompts: Prompts | VerifiersEnv,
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
        skip_invalid: bool = False,
        teacher: TeacherSource | None = None,
        **sampling: Any,
    ) -> None:
        """`prompts` is a list, a data set, an iterable, a file's path or an environment. `sampling`
        are fields of `SamplingParams`, and by default a reply may run to the end of the context.

        - `seed`: a sample's seed derives from it, the epoch, the row, the sample and the turn.
        - `keep`: a plain or async function of a group. A group that it refuses is replaced, and
          `max_filtered` refusals in a row raise.
        - `max_prompt_tokens`: longer rows are left out, and counted in `prompts_too_long`.
        - `chat_template_kwargs`: variables for the chat template, in every turn.
        - `max_episodes`: the most samples in flight. The default is twice what the servers run at
          once, and at least 256.
        - `batch_timeout`: `next_batch` raises after so many seconds. Each minute until then, it
          logs the servers' state and the oldest unfinished row.
        - `teacher`: a folder, a hub name, URLs or a client. That model scores every sampled token
          at the stream's temperature, and the reward may then be left out. One with another
          vocabulary is refused.
        - `position`: what `position()` returned.
        """
        own = inspect.signature(RolloutStream).parameters
        refuse_unknown(sampling, [*SamplingParams.__struct_fields__, *own.keys() - {"sampling"}])
        self._environment = prompts if isinstance(prompts, VerifiersEnv) else None
        if isinstance(prompts, VerifiersEnv):
            if reward or episode:
                raise InvalidInput("an environment brings its own episode and reward")
            episode, prompts = prompts.episode, prompts.rows
        if reward is None and reward_weights:
            raise InvalidInput("reward_weights needs a dict of rewards")
        if reward is None and teacher is not None:
            reward = _no_reward
        if reward is None and episode is None:
            raise InvalidInput("give a reward function, an episode that returns one, or a teacher")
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
        self._client = shared_client(client)
        self._fleet, self._loop = client.fleet, client.loop
        self._rows = rows_of(prompts, prompt_key, encoding, seed if shuffle else None)
        self._encoding = encoding
        self._checks_gap = check_gap
        self._seed = seed
        self._keep = keep
        self._batch_timeout = batch_timeout
        self._params = _sampling(SamplingParams(max_new_tokens=None), sampling | {"n": n})
        failures, user_loop = Failures(on_error, error_retries, max_error_share), UserLoop()
        self._new_scorer = partial(
            Scorer,
            timeout=reward_timeout,
            processes=reward_processes,
            failures=failures,
            answer_key=answer_key,
            on_loop=user_loop.run,
        )
        scorer = None if reward is None else self._new_scorer(reward, weights=reward_weights)
        variables = convert(chat_template_kwargs or {}, dict[str, Any], "chat_template_kwargs")
        row_rules = RowRules(
            prompt_key, variables, episode is None, max_prompt_tokens, None, skip_invalid
        )
        reader = RowReader(row_rules, scorer)
        episodes = EpisodeRules(
            episode,
            max_episode_tokens,
            episode_timeout,
            max_episodes,
            variables,
            unmasked_logprobs,
            episode_host,
        )
        self._producer_rules = ProducerRules(
            max_staleness,
            drop_stale,
            keep and self._is_kept,
            max_filtered,
            list(row_rules.left_out_counts()),
        )
        if not (failures.drops or skip_invalid):
            _check_rows(self._rows, reader)
        self._order = Position(self._rows, seed, shuffle, position)
        self._position = self._order.save([])
        self._running: _Sampling | None = None
        self._is_interrupted = False
        own_teacher = (
            None if teacher is None else Teacher(teacher)
        )  # last, since it may start a server
        self._rules = GroupRules(reader, episodes, scorer, failures, user_loop, own_teacher)

    async def _is_kept(self, group: Group) -> bool:
        async def ask() -> bool:
            assert self._keep is not None
            return await verdict if inspect.isawaitable(verdict := self._keep(group)) else verdict

        return await self._rules.user_loop.run(ask())

    async def _start(self) -> _Sampling:
        if self._running:
            return self._running
        rows, failures, monitor = self._rows, self._rules.failures, self._fleet.monitor
        await self._fleet.model_info()  # now, so that no episode's clock runs meanwhile
        infos = await self._fleet.infos()
        if teacher := self._rules.teacher:
            await teacher.check(
                self._client.inner, infos[0], self._longest_sample(infos[0]["token_limit"])
            )
        maker = GroupMaker(self._client.inner, self._rules, infos)

        async def make(number: int) -> Group:
            row = await failures.retrying(lambda: rows.draw(number))
            seed = derive_seed(self._seed, row.epoch, row.index)
            return await maker.make(number, row, self._params, seed, self._rules)

        producer = Producer(monitor, self._order, make, failures, self._producer_rules)
        row_check = None
        if isinstance(rows, IndexedRows) and rows.is_cheap_to_read and not failures.drops:
            row_check = RowCheck(rows, maker, self._rules.reader)
        self._running = _Sampling(infos, maker, producer, row_check)
        return self._running

    def _longest_sample(self, token_limit: int) -> int:
        episodes, prompt = self._rules.episodes, self._rules.reader.rules.max_prompt_tokens
        output = episodes.max_tokens if episodes.episode else self._params.max_new_tokens
        return min(prompt + output, token_limit) if prompt and output else token_limit

    async def _start_sampling(self) -> _Sampling:
        if self._fleet.monitor.expected is None:  # no push has said what the servers should hold
            await self._fleet.expect_what_they_hold()
        return await self._start()

    def check(self, *held_out: Prompts) -> None:
        """Do now what the first batch would: check the rows and the teacher. Also these rows."""
        others = list(map(self._held_out_rows, held_out))
        checks: list[RowCheck] = []

        async def poll() -> bool | None:
            running = await self._start()
            if len(checks) < len(others) and not self._rules.failures.drops:
                checks.extend(RowCheck(rows, running.maker, self._rules.reader) for rows in others)
            for check in filter(None, [running.row_check, *checks]):
                if not await check.passes(ROUND_SECONDS):
                    return None
            return True

        self._wait(poll, lambda: None)

    def interrupt(self) -> None:
        """Make a waiting call raise on all ranks. Call it on rank 0. A signal handler may."""
        self._is_interrupted = True

    def next_batch(self, groups: int) -> Batch:
        """This rank's share of the next `groups` groups."""
        if groups < 1 or groups % ranks.count():
            raise InvalidInput(f"groups must be a positive multiple of the {ranks.count()} ranks")
        taken, rescored, origin = self.take_groups(groups)
        own = groups_for_rank(taken.groups, ranks.rank(), ranks.count())
        return build_batch(own, taken.groups, taken.version, taken.counts, rescored, origin)

    def take_groups(self, count: int) -> tuple[TakenGroups, Rescored | None, Origin]:
        """Collective: the next groups of all ranks, from which a batch is built."""
        taken, rescored, origin = self._wait(lambda: self._take(count), self._oldest_row)
        self._position = taken.position
        return taken, rescored, self._on_this_rank(origin)

    async def _take(self, groups: int) -> tuple[TakenGroups, Rescored | None, Origin] | None:
        running = await self._start_sampling()
        if running.row_check and not await running.row_check.passes(ROUND_SECONDS):
            return None
        try:
            taken = await running.producer.take(groups, ROUND_SECONDS)
        except Exception:
            self._rows.recover()
            raise
        if taken is None:
            return None
        origin = self._origin(running, self._params, taken.groups)
        if not self._checks_gap:
            return taken, None, origin
        sampler, temperature = self._client.inner.sampler, self._params.temperature
        rescored = await rescore_one(sampler, taken.groups, taken.version, temperature)
        return taken, rescored, origin

    def _origin(self, running: _Sampling, params: SamplingParams, groups: list[Group]) -> Origin:
        expected = self._fleet.monitor.expected
        origin = Origin.of(
            running.infos[0], params.temperature, bool(expected and expected.adapter)
        )
        return with_numerics_of(origin, [sample for group in groups for sample in group.samples])

    def _on_this_rank(self, origin: Origin) -> Origin:
        sync = open_sync(self._client)
        return replace(origin, trainer=sync.trainer_weights()) if sync else origin

    def _oldest_row(self) -> int | None:
        number = self._running.producer.pending.oldest_unfinished() if self._running else None
        return None if number is None else self._rows.index_of(number)

    def position(self) -> dict[str, Any]:
        """Where the last batch left off, as plain JSON. The same on every rank; no collective."""
        return copy.deepcopy(self._position)

    def _held_out_rows(self, prompts: Prompts) -> IndexedRows:
        encoding = self._encoding if isinstance(prompts, str | os.PathLike) else None
        rows = rows_of(prompts, self._rules.reader.rules.prompt_key, encoding, None)
        if not isinstance(rows, IndexedRows):
            raise InvalidInput("the prompts to evaluate need a length: make a list of them")
        return rows

    def evaluate(
        self, prompts: Prompts, *, reward: Rewards | None = None, **sampling: Any
    ) -> Batch:
        """Score held-out prompts on the current version. Every rank gets all of them.

        The seeds are the same at every call. `n` is 1 and `reward` the stream's, unless given.
        """
        params, rules = _sampling(self._params, {"n": 1} | sampling), self._rules
        rows = self._held_out_rows(prompts)
        if own_scorer := None if reward is None else self._new_scorer(reward):
            rules = replace(
                rules, scorer=own_scorer, reader=RowReader(rules.reader.rules, own_scorer)
            )
        evaluation = Evaluation(rows, params, self._seed, rules)

        async def poll() -> tuple[list[Group], int, Mapping[str, float], Origin] | None:
            running = await self._start_sampling()
            if not await evaluation.has_ended(running.maker, self._fleet.monitor, ROUND_SECONDS):
                return None
            result = evaluation.result()
            return *result, self._origin(running, params, result[0])

        try:
            groups, version, figures, origin = self._wait(poll, evaluation.oldest_row)
        finally:
            evaluation.cancel()
            if own_scorer:
                own_scorer.close()
        return build_batch(groups, groups, version, figures, None, self._on_this_rank(origin))

    def _wait(
        self,
        poll: Callable[[], Coroutine[Any, Any, Result | None]],
        oldest_row: Callable[[], int | None],
    ) -> Result:
        """Collective: poll on rank 0 until there is a result, and push if no server is current."""
        began = logged_at = time.monotonic()
        sync, monitor = open_sync(self._client), self._fleet.monitor

        async def describe() -> str:
            return f"the oldest unfinished row is {oldest_row()}; {await self._fleet.describe()}"

        async def one_round() -> tuple[Result | None, bool]:
            nonlocal logged_at
            if self._is_interrupted:
                self._is_interrupted = False
                raise RolloutError("the stream was interrupted")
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
            if not monitor.current:  # without a sync, this raises unless a server returns in time
                await (monitor.refresh() if sync else self._fleet.current())
            return None, not monitor.current

        while True:
            result, needs_push = ranks.on_rank_zero(lambda: self._loop.run(one_round()))
            if result is not None:
                return result
            if needs_push and sync:
                sync.push_again()

    async def _stop(self, running: _Sampling) -> None:
        if running.row_check:
            running.row_check.cancel()
        running.producer.stop()
        await running.maker.close()

    def close(self) -> None:
        if self._running and not self._loop.is_closed:
            self._loop.run(self._stop(self._running))
        self._rules.user_loop.close()
        for part in (self._rules.scorer, self._rules.teacher, self._environment):
            if part:
                part.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
