"""From a row to a scored group of samples."""

import asyncio
import statistics
import warnings
from collections.abc import Mapping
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
from rollout.data.scoring import ONLY, PartScores, Score, Scorer, read_score, single_score
from rollout.errors import InvalidInput
from rollout.protocol.generation import Chat, PromptTooLong
from rollout.protocol.sampling import SamplingParams, derive_seed
from rollout.runtime.tasks import gather_or_cancel
from trainer_bridge.episodes.address import AgentRules
from trainer_bridge.episodes.clock import once_a_server_is_current
from trainer_bridge.episodes.player import Episode, Opening, Played, Player
from trainer_bridge.episodes.user_loop import UserLoop
from trainer_bridge.stream.batch import deciding_bits
from trainer_bridge.stream.group import Group
from trainer_bridge.stream.rows import DrawnRow

ROWS_TOKENISED_AT_ONCE = 32
_REPLACES_PARTS = "an episode returned a reward, which replaces all of the stream's named rewards"


class RowTooLong(UnusableRow):
    """The row is above `max_prompt_tokens`. It is left out, and is no failure."""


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
    max_prompt_tokens: int | None


class _RowWithPrompt(dict[str, Any]):
    """It lists a row's other columns, as a reward's row does, but the prompt's can be read too."""

    prompt_column: Row

    def __missing__(self, key: str) -> Any:
        return self.prompt_column[key]

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key, self.prompt_column.get(key, default))


@dataclass
class _Ended:
    played: Played
    own_score: Score | None = None  # what its episode returned, which replaces `reward`
    parts: PartScores = field(default_factory=dict)


class Episodes:
    def __init__(
        self,
        client: AsyncRolloutClient,
        scorer: Scorer | None,
        failures: Failures,
        rules: EpisodeRules,
        user_loop: UserLoop,
    ) -> None:
        self._client = client
        self._sampler = sampler_of(client)
        self._failures = failures
        self._scorer = scorer
        self._rules = rules
        self._user_loop = user_loop
        self._tokenising = asyncio.Semaphore(ROWS_TOKENISED_AT_ONCE)
        self._player: Player | None = None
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
        agent_rules = AgentRules(
            self._sampler,
            self._token_limit,
            rules.max_tokens,
            rules.unmasked_logprobs,
            rules.template_variables,
        )
        self._player = Player(
            self._client, rules.episode, agent_rules, self._user_loop, rules.timeout, rules.host
        )

    async def close(self) -> None:
        if self._player:
            await self._player.close()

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

    async def prepare(self, rows: list[DrawnRow]) -> list[tuple[Opening, Row] | UnusableRow]:
        """Each row's opening and other columns, or why it has none. Texts take one round trip."""
        read: dict[int, Any] = {}
        found: dict[int, Any] = {}  # ids, or an error
        for place, row in enumerate(rows):
            try:
                read[place] = prompt, _, sources = self.read(row.entry)
                if sources and prompt:
                    sources[:] = await asyncio.to_thread(as_base64, sources)
                    tokenize = partial(self._sampler.tokenize, prompt, images=sources)
                    found[place] = await once_a_server_is_current(tokenize)
                elif not isinstance(prompt, str | Chat):
                    found[place] = prompt
            except InvalidInput as error:
                found[place] = error
        if texts := {place: each[0] for place, each in read.items() if place not in found}:
            many = partial(self._sampler.tokenize_many, list(texts.values()))
            found |= zip(texts, await once_a_server_is_current(many), strict=True)

        def opened(place: int, row: DrawnRow) -> tuple[Opening, Row] | UnusableRow:
            try:
                if found[place] is None:
                    chat = Chat([], [], self._rules.template_variables)
                    return Opening([], chat, [], object()), read[place][1]
                ids, (prompt, data, images) = self._fitting(found[place]), read[place]
                return Opening(
                    ids, prompt if isinstance(prompt, Chat) else None, images, object()
                ), data
            except InvalidInput as error:
                kind = RowTooLong if isinstance(error, RowTooLong) else UnusableRow
                return kind(f"row {row.index}: {error}")

        return [opened(*each) for each in enumerate(rows)]

    def _fitting(self, ids: list[int] | InvalidInput) -> list[int]:
        most = self._rules.max_prompt_tokens
        if most and (isinstance(ids, PromptTooLong) or (isinstance(ids, list) and len(ids) > most)):
            raise RowTooLong("it is above max_prompt_tokens")
        if isinstance(ids, InvalidInput):
            raise ids
        ids = ids[: self._token_limit - 1] if self._truncates else ids
        if len(ids) >= self._token_limit:
            raise InvalidInput(
                f"its {len(ids)} tokens leave no room in the context of {self._token_limit}"
            )
        if not ids or min(ids) < 0 or max(ids) >= self._vocab_size:
            raise InvalidInput(f"it needs token ids from 0 to {self._vocab_size - 1}")
        return ids

    async def group(self, number: int, row: DrawnRow, params: SamplingParams, seed: int) -> Group:
        async with self._tokenising:
            (prepared,) = await self.prepare([row])
        if isinstance(prepared, UnusableRow):
            hint = "" if self._failures.drops else '; on_error="drop" goes on without such rows'
            raise type(prepared)(f"{prepared}{hint}")
        opening, data = prepared[0], copy_of(prepared[1])
        column = self._prompt_column(row.entry.value) if self._rules.episode else {}
        seeded = [replace(params, n=1, sampling_seed=derive_seed(seed, k)) for k in range(params.n)]
        places = [f"row {row.index}, sample {k}" for k in range(params.n)]
        try:
            with self._sampler.fleet.member_of(opening.group):
                scored = partial(self._scored, opening, data, column)
                ended = await gather_or_cancel(map(scored, seeded, places))
        except InvalidInput as error:
            raise type(error)(f"row {row.index}: {error}") from error
        scores = await self._scores(ended, data, f"row {row.index}", places)
        rewards, parts, figures = zip(*map(astuple, scores), strict=True)
        episodes = [k for k, each in enumerate(ended) for _ in each.played.rows]
        own = [(k, reward) for k, each in enumerate(ended) for reward in each.played.call_rewards]
        return Group(
            number,
            row.index,
            data,
            [sample for each in ended for sample in each.played.rows],
            [rewards[k] if reward is None else reward for k, reward in own],
            [parts[k] for k in episodes],
            [figures[k] for k in episodes],
            opening.images,
            episodes,
            list(rewards),
        )

    async def _scores(
        self, ended: list[_Ended], data: Row, where: str, places: list[str]
    ) -> list[Score]:
        own = [each.own_score for each in ended]
        if self._scorer is None or None not in own:
            # A limit ended those episodes before they could return a reward. They must not gain.
            lowest = Score(min([0.0, *(each.reward for each in own if each)]), {}, {})
            return [each or lowest for each in own]
        samples = [each.played.rows[-1] for each in ended]
        shared = await self._user_loop.run(self._scorer.score_group(samples, data, where))
        return [
            each.own_score or self._scorer.total(each.parts | more, place)
            for each, more, place in zip(ended, shared, places, strict=True)
        ]

    async def _scored(
        self, opening: Opening, data: Row, column: Row, params: SamplingParams, where: str
    ) -> _Ended:
        async def attempt() -> _Ended:
            assert self._player is not None
            row = _RowWithPrompt(copy_of(data))
            row.prompt_column = copy_of(column)
            async with self._slots:
                return self._checked(await self._player.play(opening, row, params, where), where)

        ended = await self._failures.retrying(attempt)
        if self._scorer and not ended.own_score:
            scoring = self._scorer.score_sample(ended.played.rows[-1], data, where)
            ended.parts = await self._user_loop.run(scoring)
        return ended

    def _checked(self, played: Played, where: str) -> _Ended:
        if not played.rows and played.cut_by == "length":
            raise UnusableRow("what its episode appends or sends leaves no room for a reply")
        if not played.rows:
            how = f"was cut short ({played.cut_by})" if played.cut_by else "returned"
            raise GroupFailed(f"the episode {how} on {where} before it had sampled any token")
        reward, of_calls = played.returned, [x for x in played.call_rewards if x is not None]
        if reward is None and self._scorer is None and of_calls:
            reward = statistics.fmean(of_calls)
        if reward is not None:
            if self._scorer and self._scorer.has_parts:
                warnings.warn(_REPLACES_PARTS, stacklevel=1)
            return _Ended(played, single_score(read_score(reward, ONLY, where)))
        if self._scorer is None and not played.cut_by:
            raise GroupFailed(
                f"the episode returned no reward on {where}, and there is no `reward` function"
            )
        return _Ended(played)
