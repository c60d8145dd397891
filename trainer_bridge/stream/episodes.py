"""From a row to a scored group of samples."""

import asyncio
import statistics
import warnings
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from rollout.client.client import AsyncRolloutClient, sampler_of
from rollout.client.server import tokenizer_named_in
from rollout.data.failures import Failures, GroupFailed, UnusableRow
from rollout.data.files.reader import Entry
from rollout.data.images import as_base64, split_with_images
from rollout.data.prompts import PROMPT_KEYS, Row, copy_of, find_column, for_template
from rollout.data.sample import Sample
from rollout.data.scoring import ONLY, PartScores, Score, Scorer, read_score, single_score
from rollout.errors import InvalidInput, RolloutError
from rollout.protocol.generation import Chat
from rollout.protocol.sampling import SamplingParams, derive_seed
from rollout.runtime.tasks import contained, gather_or_cancel
from trainer_bridge.agents.calling import call_episode
from trainer_bridge.agents.clock import EpisodeClock, once_a_server_is_current
from trainer_bridge.agents.conversation import Conversation, OutOfTokens
from trainer_bridge.agents.gateway import Gateway
from trainer_bridge.agents.recorder import AgentRules, Recorder
from trainer_bridge.agents.timed import TimedConversation
from trainer_bridge.stream.batch import deciding_bits
from trainer_bridge.stream.group import Group
from trainer_bridge.stream.rows import DrawnRow

ROWS_TOKENISED_AT_ONCE = 32

_REPLACES_PARTS = "an episode returned a reward, which replaces all of the stream's named rewards"

Episode = Callable[[Conversation, Row], Any]  # a coroutine function, or a blocking one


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
    host: str | None


@dataclass(frozen=True, eq=False)
class _Task:
    """What the samples of a group share."""

    index: int
    ids: list[int]
    chat: Chat | None
    data: Row
    images: list[str]
    prompt_column: Row


class _RowWithPrompt(dict[str, Any]):
    """It lists a row's other columns, as a reward's row does, but the prompt's can be read too."""

    prompt_column: Row

    def __missing__(self, key: str) -> Any:
        return self.prompt_column[key]

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key, self.prompt_column.get(key, default))


@dataclass
class _Ended:
    samples: list[Sample]  # rewards see the last
    call_rewards: list[float | None]  # for each of them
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
        self._gateway: Gateway | None = None
        self._has_vision = True  # until the servers have said, so that no row is refused wrongly

    async def start(self) -> None:
        """Learn the servers' limits."""
        infos = await self._sampler.fleet.infos()
        await self._sampler.fleet.model_info()  # now, so that no episode's clock runs meanwhile
        self.servers = list(map(deciding_bits, infos))
        self._token_limit = min(info["token_limit"] for info in infos)
        self.tokenizer = tokenizer_named_in(infos[0])
        self._vocab_size = infos[0]["vocab_size"]
        self._has_vision = infos[0]["has_image_understanding"]
        self._truncates = all(info["allow_auto_truncate"] for info in infos)
        running = sum(info["max_running_requests"] * info["dp_size"] for info in infos)
        self._slots = asyncio.Semaphore(self._rules.most_at_once or max(2 * running, 256))
        rules = self._rules
        self._gateway = self._gateway or Gateway(rules.host)
        self._agent_rules = AgentRules(
            self._sampler,
            self._token_limit,
            rules.max_tokens,
            rules.unmasked_logprobs,
            rules.template_variables,
        )

    async def close(self) -> None:
        if self._gateway:
            await self._gateway.close()

    def _prompt_column(self, row: Any) -> Row:
        if not isinstance(row, Mapping):
            return {"prompt": row}
        names = [self._rules.prompt_key] if self._rules.prompt_key else PROMPT_KEYS
        return {key: row[key] for name in names if (key := find_column(row, name))}

    def read(self, entry: Entry) -> tuple[str | list[int] | Chat | None, Row, list[Any]]:
        """A row's prompt, its other columns and its images, or why it cannot be used."""
        if entry.problem:
            raise InvalidInput(entry.problem)
        given = entry.value, self._rules.prompt_key
        if self._rules.episode and not given[1] and not self._prompt_column(entry.value):
            if self._scorer:
                self._scorer.check_row(entry.value)
            return None, dict(entry.value), []  # an agent may write its own prompts
        prompt, data, images = split_with_images(*given, self._has_vision)
        if self._scorer:
            self._scorer.check_row(data)
        variables = self._rules.template_variables
        return for_template(prompt, data, variables, entry.is_from_arrow), data, images

    async def _task(self, row: DrawnRow) -> _Task:
        try:
            async with self._tokenising:
                prompt, data, sources = self.read(row.entry)
                if prompt is None:
                    opening = Chat([], [], self._rules.template_variables)
                    return _Task(row.index, [], opening, copy_of(data), [], {})
                images = await asyncio.to_thread(as_base64, sources) if sources else []
                tokenize = partial(self._sampler.tokenize, prompt, images=images)
                ids = await once_a_server_is_current(tokenize)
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
        chat = prompt if isinstance(prompt, Chat) else None
        column = self._prompt_column(row.entry.value) if self._rules.episode else {}
        return _Task(row.index, ids, chat, copy_of(data), images, column)

    async def group(self, number: int, row: DrawnRow, params: SamplingParams, seed: int) -> Group:
        task = await self._task(row)
        seeded = [replace(params, n=1, sampling_seed=derive_seed(seed, k)) for k in range(params.n)]
        places = [f"row {row.index}, sample {k}" for k in range(params.n)]
        try:
            with self._sampler.fleet.member_of(task):
                ended = await gather_or_cancel(map(partial(self._scored, task), seeded, places))
        except InvalidInput as error:
            raise type(error)(f"row {row.index}: {error}") from error
        samples = [each.samples[-1] for each in ended]
        scores = [each.own_score for each in ended]
        if self._scorer and None in scores:
            shared = await self._scorer.score_group(samples, task.data, f"row {row.index}")
            for k, each in enumerate(ended):
                scores[k] = each.own_score or self._scorer.total(each.parts | shared[k], places[k])
        rewards, parts, figures = zip(*(astuple(each) for each in scores if each), strict=True)
        episodes = [k for k, each in enumerate(ended) for _ in each.samples]
        own = [(k, reward) for k, each in enumerate(ended) for reward in each.call_rewards]
        return Group(
            number,
            row.index,
            task.data,
            [sample for each in ended for sample in each.samples],
            [rewards[k] if reward is None else reward for k, reward in own],
            [parts[k] for k in episodes],
            [figures[k] for k in episodes],
            task.images,
            episodes,
            list(rewards),
        )

    async def _scored(self, task: _Task, params: SamplingParams, where: str) -> _Ended:
        ended = await self._failures.retrying(partial(self._ended, task, params, where))
        if self._scorer and not ended.own_score:
            ended.parts = await self._scorer.score_sample(ended.samples[-1], task.data, where)
        return ended

    async def _ended(self, task: _Task, params: SamplingParams, where: str) -> _Ended:
        async with self._slots:
            ended, reward, cut_by = await self._run(task, params, where)
        how = f"was cut short ({cut_by})" if cut_by else "returned"
        if not ended.samples and cut_by == "length":
            raise UnusableRow("what its episode appends or sends leaves no room for a reply")
        if not ended.samples:
            raise GroupFailed(f"the episode {how} on {where} before it had sampled any token")
        if cut_by:
            ended.samples[-1] = replace(ended.samples[-1], finish_reason=cut_by)
        of_calls = [each for each in ended.call_rewards if each is not None]
        if reward is None and self._scorer is None and of_calls:
            reward = statistics.fmean(of_calls)
        if reward is not None:
            if self._scorer and self._scorer.has_parts:
                warnings.warn(_REPLACES_PARTS, stacklevel=1)
            ended.own_score = single_score(read_score(reward, ONLY, where))
        elif self._scorer is None:
            how = how if cut_by else "returned no reward"
            raise GroupFailed(f"the episode {how} on {where}, and there is no `reward` function")
        return ended

    async def _run(
        self, task: _Task, params: SamplingParams, where: str
    ) -> tuple[_Ended, Any, Any]:
        """The samples, what the episode returned, and the limit that ended it, if one did."""
        rules, gateway = self._rules, self._gateway
        assert gateway is not None
        clock = EpisodeClock(rules.timeout)
        recorder = Recorder(self._agent_rules, params, clock, task)
        with gateway.opened_for(recorder) as secret:
            conversation = TimedConversation(
                self._client,
                task.ids,
                params,
                task.chat,
                self._token_limit,
                clock,
                partial(gateway.url_of, secret),
                recorder.history,
                max_tokens=rules.max_tokens or self._token_limit,
                group=task,
                images=task.images,
                unmasked_logprobs=rules.unmasked_logprobs,
                tools=task.chat.tools if task.chat else None,
                chat_template_kwargs=task.chat.variables if task.chat else rules.template_variables,
            )
            reward, cut_by = await self._play(conversation, task, clock, recorder, where)
        rows = [(conversation.sample(), None), *recorder.history.rows()]
        rows = [row for row in rows if row[0].output_ids]
        return _Ended([row[0] for row in rows], [row[1] for row in rows]), reward, cut_by

    async def _play(
        self,
        conversation: Conversation,
        task: _Task,
        clock: EpisodeClock,
        recorder: Recorder,
        where: str,
    ) -> tuple[Any, str | None]:
        row = _RowWithPrompt(copy_of(task.data))
        row.prompt_column = copy_of(task.prompt_column)
        reward = cut_by = None
        try:
            async with clock.deadline:
                if episode := self._rules.episode:
                    reward = await contained(call_episode(episode, conversation, row))
                else:
                    await conversation.generate()
        except OutOfTokens:
            cut_by = "length"
        except InvalidInput as error:  # of what the episode sent
            raise InvalidEpisode(str(error)) from error
        except RolloutError:
            raise
        except Exception as error:
            # Frameworks raise on a reply that reached its limit, which is the policy's doing.
            was_cut = any(x.reply.finish_reason == "length" for x in recorder.history.turns[-1:])
            if not (clock.deadline.expired() or was_cut or recorder.spent or recorder.failure):
                raise GroupFailed(f"the episode raised {error!r} on {where}") from error
            cut_by = "timeout" if clock.deadline.expired() else "length"
        except BaseExceptionGroup as errors:  # from a task group of the episode's
            if errors.split(OutOfTokens)[1]:
                raise GroupFailed(f"the episode raised {errors!r} on {where}") from errors
            cut_by = "length"
        if recorder.failure:
            raise recorder.failure
        return reward, "length" if recorder.spent else cut_by
