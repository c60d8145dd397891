"""From a row to a scored group of samples."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from rollout.client.client import AsyncRolloutClient, sampler_of
from rollout.data.failures import Failures, GroupFailed, UnusableRow
from rollout.data.files.reader import Entry
from rollout.data.prompts import Row, copy_of, for_template, split_row
from rollout.data.sample import Sample
from rollout.data.scoring import ONLY, Figures, PartScores, Score, Scorer, read_score, single_score
from rollout.errors import InvalidInput, RolloutError
from rollout.protocol.generation import Chat
from rollout.protocol.sampling import SamplingParams, derive_seed
from rollout.runtime.tasks import contained, gather_or_cancel
from trainer_bridge.agents.conversation import Conversation, OutOfTokens
from trainer_bridge.agents.timed import TimedConversation, once_a_server_is_current
from trainer_bridge.stream.rows import DrawnRow

ROWS_TOKENISED_AT_ONCE = 32

Episode = Callable[[Conversation, Row], Awaitable[Any]]


@dataclass(frozen=True)
class Group:
    """The samples of one prompt."""

    id: int  # counts the groups of a run
    index: int  # the row
    data: Row  # the row's other columns
    samples: list[Sample]
    rewards: list[float]
    reward_parts: list[dict[str, float | None]] = field(default_factory=list)  # for each sample
    reward_figures: list[Figures] = field(default_factory=list)

    @property
    def versions(self) -> set[int]:
        labels = {label for sample in self.samples for label in sample.versions}
        return {as_version(label) for label in labels if label is not None}


def as_version(label: str) -> int:
    if not label.isdecimal():
        raise InvalidInput(f"staleness needs integer weight versions from 0 up, not {label!r}")
    return int(label)


class InvalidEpisode(GroupFailed, InvalidInput):
    pass


@dataclass(frozen=True)
class EpisodeRules:
    episode: Episode | None
    max_tokens: int | None
    timeout: float | None
    most_at_once: int | None
    prompt_key: str | None
    template_variables: dict[str, Any]
    unmasked_logprobs: bool


@dataclass(frozen=True, eq=False)
class _Task:
    """What the samples of a group share."""

    index: int
    ids: list[int]
    chat: Chat | None
    data: Row


@dataclass
class _Ended:
    sample: Sample
    own_score: Score | None = None  # what its episode returned, which replaces `reward`
    parts: PartScores = field(default_factory=dict)


class Episodes:
    def __init__(
        self,
        client: AsyncRolloutClient,
        scorer: Scorer | None,
        failures: Failures,
        rules: EpisodeRules,
    ) -> None:
        self._client = client
        self._sampler = sampler_of(client)
        self._failures = failures
        self._scorer = scorer
        self._rules = rules
        self._tokenising = asyncio.Semaphore(ROWS_TOKENISED_AT_ONCE)

    async def start(self) -> None:
        """Learn the servers' limits."""
        infos = await self._sampler.fleet.infos()
        await self._sampler.fleet.model_info()  # now, so that no episode's clock runs meanwhile
        self._token_limit = min(info["token_limit"] for info in infos)
        self._vocab_size = infos[0]["vocab_size"]
        self._truncates = all(info["allow_auto_truncate"] for info in infos)
        running = sum(info["max_running_requests"] * info["dp_size"] for info in infos)
        self._slots = asyncio.Semaphore(self._rules.most_at_once or max(2 * running, 256))

    def read(self, entry: Entry) -> tuple[str | list[int] | Chat, Row]:
        """A row's prompt and its other columns, or the reason why it cannot be used."""
        if entry.problem:
            raise InvalidInput(entry.problem)
        prompt, data = split_row(entry.value, self._rules.prompt_key)
        if self._scorer:
            self._scorer.check_row(data)
        variables = self._rules.template_variables
        return for_template(prompt, data, variables, entry.is_from_arrow), data

    async def _task(self, row: DrawnRow) -> _Task:
        try:
            async with self._tokenising:
                prompt, data = self.read(row.entry)
                ids = await once_a_server_is_current(lambda: self._sampler.tokenize(prompt))
            ids = ids[: self._token_limit - 1] if self._truncates else ids
            if len(ids) >= self._token_limit:
                raise InvalidInput(
                    f"its {len(ids)} tokens leave no room in the context of {self._token_limit}"
                )
            if not ids or min(ids) < 0 or max(ids) >= self._vocab_size:
                raise InvalidInput(f"it needs token ids from 0 to {self._vocab_size - 1}")
        except InvalidInput as error:
            hint = "" if self._failures.drops else '; on_error="drop" goes on without such rows'
            raise UnusableRow(f"row {row.index}: {error}{hint}") from error
        return _Task(row.index, ids, prompt if isinstance(prompt, Chat) else None, copy_of(data))

    async def group(self, number: int, row: DrawnRow, params: SamplingParams, seed: int) -> Group:
        task = await self._task(row)
        seeded = [replace(params, n=1, sampling_seed=derive_seed(seed, k)) for k in range(params.n)]
        places = [f"row {row.index}, sample {k}" for k in range(params.n)]
        try:
            with self._sampler.fleet.member_of(task):
                ended = await gather_or_cancel(map(partial(self._scored, task), seeded, places))
        except InvalidInput as error:
            raise type(error)(f"row {row.index}: {error}") from error
        samples = [each.sample for each in ended]
        scores = [each.own_score for each in ended]
        if self._scorer and None in scores:
            shared = await self._scorer.score_group(samples, task.data, f"row {row.index}")
            for k, each in enumerate(ended):
                scores[k] = each.own_score or self._scorer.total(each.parts | shared[k], places[k])
        rewards, parts, figures = zip(*(astuple(each) for each in scores if each), strict=True)
        return Group(number, row.index, task.data, samples, *map(list, (rewards, parts, figures)))

    async def _scored(self, task: _Task, params: SamplingParams, where: str) -> _Ended:
        ended = await self._failures.retrying(partial(self._ended, task, params, where))
        if self._scorer and not ended.own_score:
            ended.parts = await self._scorer.score_sample(ended.sample, task.data, where)
        return ended

    async def _ended(self, task: _Task, params: SamplingParams, where: str) -> _Ended:
        async with self._slots:
            sample, reward, cut_by = await self._run(task, params, where)
        how = f"was cut short ({cut_by})" if cut_by else "returned"
        if not sample.output_ids and cut_by == "length":
            raise UnusableRow("what its episode appends leaves no room for a reply")
        if not sample.output_ids:
            raise GroupFailed(f"the episode {how} on {where} before it had sampled any token")
        sample = replace(sample, finish_reason=cut_by or sample.finish_reason)
        if reward is not None:
            return _Ended(sample, single_score(read_score(reward, ONLY, where)))
        if self._scorer is None:
            how = how if cut_by else "returned no reward"
            raise GroupFailed(f"the episode {how} on {where}, and there is no `reward` function")
        return _Ended(sample)

    async def _run(
        self, task: _Task, params: SamplingParams, where: str
    ) -> tuple[Sample, Any, Any]:
        """The sample, what the episode returned, and the limit that ended it, if one did."""
        rules = self._rules
        deadline = asyncio.timeout(rules.timeout)
        conversation = TimedConversation(
            self._client,
            task.ids,
            params,
            task.chat,
            self._token_limit,
            deadline,
            max_tokens=rules.max_tokens or self._token_limit,
            group=task,
            unmasked_logprobs=rules.unmasked_logprobs,
            tools=task.chat.tools if task.chat else None,
            chat_template_kwargs=task.chat.variables if task.chat else rules.template_variables,
        )
        reward = cut_by = None
        try:
            async with deadline:
                if rules.episode:
                    reward = await contained(rules.episode(conversation, copy_of(task.data)))
                else:
                    await conversation.generate()
        except OutOfTokens:
            cut_by = "length"
        except InvalidInput as error:  # of what the episode sent
            raise InvalidEpisode(str(error)) from error
        except RolloutError:
            raise
        except Exception as error:
            if not deadline.expired():
                raise GroupFailed(f"the episode raised {error!r} on {where}") from error
            cut_by = "timeout"
        except BaseExceptionGroup as errors:  # from a task group of the episode's
            if errors.split(OutOfTokens)[1]:
                raise GroupFailed(f"the episode raised {errors!r} on {where}") from errors
            cut_by = "length"
        return conversation.sample(), reward, cut_by
