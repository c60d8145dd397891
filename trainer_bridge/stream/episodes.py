"""From a row to a scored group of samples."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from rollout.client.client import AsyncRolloutClient, sampler_of
from rollout.client.fleet import gather_or_cancel
from rollout.data.prompts import Row, copy_of, for_template, split_row
from rollout.data.rewards import AnswerReward, Reward
from rollout.data.sample import Sample
from rollout.data.scoring import Scorer, checked_reward, contained
from rollout.errors import InvalidInput, RolloutError
from rollout.protocol.generation import Chat
from rollout.protocol.sampling import SamplingParams, derive_seed
from trainer_bridge.agents.conversation import Conversation, OutOfTokens
from trainer_bridge.agents.timed import TimedConversation, once_a_server_is_current

ROWS_TOKENISED_AT_ONCE = 32

Episode = Callable[[Conversation, Row], Awaitable[float | None]]


@dataclass(frozen=True)
class Group:
    """The samples of one prompt."""

    id: int  # counts the groups of a run
    index: int  # the row
    data: Row  # the row's other columns
    samples: list[Sample]
    rewards: list[float]

    @property
    def versions(self) -> set[int]:
        labels = {label for sample in self.samples for label in sample.versions}
        return {as_version(label) for label in labels if label is not None}


def as_version(label: str) -> int:
    if not label.isdecimal():
        raise InvalidInput(f"staleness needs integer weight versions from 0 up, not {label!r}")
    return int(label)


class UnusableRow(InvalidInput):
    """No sample can be made of this row, now or in any later epoch."""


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


class Episodes:
    def __init__(
        self,
        client: AsyncRolloutClient,
        reward: Reward | None,
        scorer: Scorer | None,
        rules: EpisodeRules,
    ) -> None:
        self._client = client
        self._sampler = sampler_of(client)
        self._reward = reward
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

    def read(self, row: Any, is_from_arrow: bool = False) -> tuple[str | list[int] | Chat, Row]:
        """A row's prompt and its other columns, or the reason why it cannot be used."""
        prompt, data = split_row(row, self._rules.prompt_key)
        if isinstance(self._reward, AnswerReward):
            self._reward.expected(data)
        return for_template(prompt, data, self._rules.template_variables, is_from_arrow), data

    async def _task(self, rows: Sequence[Any], index: int) -> _Task:
        try:
            async with self._tokenising:
                prompt, data = self.read(rows[index], is_from_arrow=hasattr(rows, "features"))
                ids = await once_a_server_is_current(lambda: self._sampler.tokenize(prompt))
            ids = ids[: self._token_limit - 1] if self._truncates else ids
            if len(ids) >= self._token_limit:
                raise InvalidInput(
                    f"its {len(ids)} tokens leave no room in the context of {self._token_limit}"
                )
            if not ids or min(ids) < 0 or max(ids) >= self._vocab_size:
                raise InvalidInput(f"it needs token ids from 0 to {self._vocab_size - 1}")
        except InvalidInput as error:
            raise UnusableRow(f"row {index}: {error}") from error
        return _Task(index, ids, prompt if isinstance(prompt, Chat) else None, copy_of(data))

    async def group(
        self, number: int, rows: Sequence[Any], index: int, params: SamplingParams, seed: int
    ) -> Group:
        task = await self._task(rows, index)
        seeded = (replace(params, n=1, sampling_seed=derive_seed(seed, k)) for k in range(params.n))
        try:
            with self._sampler.fleet.member_of(task):
                scored = await gather_or_cancel(
                    self._scored(task, each, f"row {index}, sample {k}")
                    for k, each in enumerate(seeded)
                )
        except InvalidInput as error:
            raise type(error)(f"row {index}: {error}") from error
        return Group(number, index, task.data, [s for s, _ in scored], [r for _, r in scored])

    async def _scored(
        self, task: _Task, params: SamplingParams, where: str
    ) -> tuple[Sample, float]:
        async with self._slots:
            sample, reward, cut_by = await self._run(task, params, where)
        how = f"was cut short ({cut_by})" if cut_by else "returned"
        if not sample.output_ids and cut_by == "length":
            raise UnusableRow("what its episode appends leaves no room for a reply")
        if not sample.output_ids:
            raise RolloutError(f"the episode {how} on {where} before it had sampled any token")
        sample = replace(sample, finish_reason=cut_by or sample.finish_reason)
        if reward is not None:
            return sample, checked_reward(reward, where)
        if self._scorer is None:
            how = how if cut_by else "returned no reward"
            raise RolloutError(f"the episode {how} on {where}, and there is no `reward` function")
        return sample, await self._scorer.score(sample, task.data, where)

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
        except RolloutError:
            raise
        except Exception as error:
            if not deadline.expired():
                raise RolloutError(f"the episode raised {error!r} on {where}") from error
            cut_by = "timeout"
        except BaseExceptionGroup as errors:  # from a task group of the episode's
            if errors.split(OutOfTokens)[1]:
                raise RolloutError(f"the episode raised {errors!r} on {where}") from errors
            cut_by = "length"
        return conversation.sample(), reward, cut_by
