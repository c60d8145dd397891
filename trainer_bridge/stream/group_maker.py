"""Make one scored group: prepare its row, play its episodes, and score them."""

import asyncio
import contextlib
import statistics
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from rollout.client.client import AsyncRolloutClient
from rollout.client.monitor import ServerInfo
from rollout.data.failures import Failures, GroupFailed, UnusableRow
from rollout.data.files.reader import Entry
from rollout.data.pipeline import (
    ModelLimits,
    PreparedRow,
    RowLeftOut,
    RowReader,
    Unscored,
    prepare_rows,
    prompt_column,
    score_as_they_end,
)
from rollout.data.prompts import Row, copy_of
from rollout.data.scoring import ONLY, Score, Scorer, read_score, single_score
from rollout.errors import InvalidInput
from rollout.protocol.sampling import SamplingParams, derive_seed
from rollout.runtime.tasks import gather_or_cancel
from trainer_bridge.episodes.clock import once_a_server_is_current
from trainer_bridge.episodes.player import EpisodeRules, Played, Player
from trainer_bridge.episodes.user_loop import UserLoop
from trainer_bridge.stream.group import Group
from trainer_bridge.stream.rows import DrawnRow
from trainer_bridge.stream.teacher import Teacher

ROWS_TOKENISED_AT_ONCE = 32
_REPLACES_PARTS = "an episode returned a reward, which replaces all of the stream's named rewards"


@dataclass(frozen=True)
class GroupRules:
    reader: RowReader
    episodes: EpisodeRules
    scorer: Scorer | None
    failures: Failures
    user_loop: UserLoop
    teacher: Teacher | None


class _RowWithPrompt(dict[str, Any]):
    """It lists a row's other columns, as a reward's row does, but the prompt's can be read too."""

    def __init__(self, data: Row, prompt: Row) -> None:
        super().__init__(copy_of(data))
        self._prompt = copy_of(prompt)

    def __missing__(self, key: str) -> Any:
        return self._prompt[key]

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key, self._prompt.get(key, default))


class GroupMaker:
    def __init__(
        self, client: AsyncRolloutClient, rules: GroupRules, infos: list[ServerInfo]
    ) -> None:
        """Create it on the client's event loop."""
        self._sampler = client.sampler
        truncates = all(info["allow_auto_truncate"] for info in infos)
        self._limits = ModelLimits.of_servers(infos, truncates)
        running = sum(info["max_running_requests"] * info["dp_size"] for info in infos)
        self._slots = asyncio.Semaphore(rules.episodes.most_at_once or max(2 * running, 256))
        self._tokenising = asyncio.Semaphore(ROWS_TOKENISED_AT_ONCE)
        self._player = Player(client, rules.episodes, rules.user_loop, self._limits.token_limit)

    async def close(self) -> None:
        await self._player.close()

    async def prepare(
        self, entries: list[Entry], reader: RowReader
    ) -> list[PreparedRow | InvalidInput]:
        prepare = partial(prepare_rows, entries, reader, self._sampler, self._limits)
        async with self._tokenising:
            return await once_a_server_is_current(prepare)

    async def make(
        self, number: int, drawn: DrawnRow, params: SamplingParams, seed: int, rules: GroupRules
    ) -> Group:
        (row,), where = await self.prepare([drawn.entry], rules.reader), f"row {drawn.index}"
        if isinstance(row, RowLeftOut):
            raise row
        if isinstance(row, InvalidInput):
            hint = "" if rules.failures.drops else '; on_error="drop" goes on without such rows'
            raise UnusableRow(f"{where}: {row}{hint}") from row
        data = copy_of(row.data)
        prompt = prompt_column(drawn.entry.value, rules.reader.rules.prompt_key)
        played: dict[int, Played] = {}

        async def play(k: int) -> Unscored:
            own, place = (
                replace(params, n=1, sampling_seed=derive_seed(seed, k)),
                f"{where}, sample {k}",
            )
            async with self._slots:
                played[k] = await self._player.play(row, _RowWithPrompt(data, prompt), own, place)
            own_score = _own_score(played[k], rules.scorer, place)
            return Unscored(played[k].rows[-1][0], data, drawn.index, k, own_score)

        sampling = [rules.failures.retrying(partial(play, k)) for k in range(params.n)]
        scoring = score_as_they_end(sampling, rules.scorer)
        try:
            with self._sampler.router.member_of(row):
                async with contextlib.aclosing(scoring):
                    found = {k: score async for k, score in scoring}
        except InvalidInput as error:
            raise type(error)(f"{where}: {error}") from error
        # With no reward function, an episode that a limit ended has no score. It must not gain.
        lowest = Score(min([0.0, *(each.reward for each in found.values() if each)]), {}, {})
        scores = [found[k] or lowest for k in range(params.n)]
        rows = [(k, *each) for k in range(params.n) for each in played[k].rows]
        of_teacher = []
        if teacher := rules.teacher:
            scoring_rows = (
                teacher.score(x, params.temperature, row.images if x.images is None else x.images)
                for _, x, _ in rows
            )
            of_teacher = await gather_or_cancel(scoring_rows)
        episodes = [played[k] for k in range(params.n)] if rules.episodes.episode else []
        return Group(
            id=number,
            index=drawn.index,
            data=data,
            samples=[sample for _, sample, _ in rows],
            rewards=[scores[k].reward if own is None else own for k, _, own in rows],
            reward_parts=[scores[k].parts for k, _, _ in rows],
            reward_figures=[scores[k].figures for k, _, _ in rows],
            images=row.images,
            episodes=[k for k, _, _ in rows],
            episode_rewards=[score.reward for score in scores],
            teacher_logprobs=of_teacher,
            answer_key=rules.scorer.answer_key if rules.scorer else None,
            turns=[each.turns for each in episodes],
            tool_calls=[each.tool_calls for each in episodes],
        )


def _own_score(played: Played, scorer: Scorer | None, where: str) -> Score | None:
    """The score that an episode gave itself, if any. Raises if the episode has failed."""
    if not played.rows and played.cut_by == "length":
        raise UnusableRow("what its episode appends or sends leaves no room for a reply")
    if not played.rows:
        how = f"was cut short ({played.cut_by})" if played.cut_by else "returned"
        raise GroupFailed(f"the episode {how} on {where} before it had sampled any token")
    reward = played.returned
    of_calls = [own for _, own in played.rows if own is not None]
    if reward is None and scorer is None and of_calls:
        reward = statistics.fmean(of_calls)
    if reward is None and scorer is None and not played.cut_by:
        raise GroupFailed(
            f"the episode returned no reward on {where}, and there is no `reward` function"
        )
    if reward is not None and scorer and scorer.has_parts:
        warnings.warn(_REPLACES_PARTS, stacklevel=1)
    return None if reward is None else single_score(read_score(reward, ONLY, where))
