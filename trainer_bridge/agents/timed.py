"""The conversation that a stream gives to an episode, with its clock and its address."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from rollout.client.client import AsyncRolloutClient
from rollout.client.sampling import TimeBudget
from rollout.data.prompts import Messages
from rollout.data.sample import Sample
from rollout.data.scoring import ONLY, read_score, single_score
from rollout.errors import InvalidInput
from rollout.protocol.generation import Chat
from rollout.protocol.sampling import SamplingParams
from trainer_bridge.agents.clock import EpisodeClock, once_a_server_is_current
from trainer_bridge.agents.conversation import Conversation
from trainer_bridge.agents.history import History


class TimedConversation(Conversation):
    def __init__(
        self,
        client: AsyncRolloutClient,
        prompt_ids: list[int],
        params: SamplingParams,
        opening: Chat | None,
        token_limit: int,
        clock: EpisodeClock,
        address: Callable[[], str],
        history: History,
        **options: Any,
    ) -> None:
        """`opening` is the prompt, if that was messages. `history` is of the calls to `url`."""
        super().__init__(client, prompt_ids, params, **options)
        self._opening = opening
        self._token_limit = token_limit
        self._clock = clock
        self._address = address
        self._history = history

    @property
    def tokens_left(self) -> int:
        return max(min(super().tokens_left or 0, self._token_limit - len(self.ids)), 0)

    @property
    def url(self) -> str:
        if self._images:
            raise InvalidInput("an episode's address does not take images")
        return self._address()

    def set_reward(self, reward: float, reply_id: str | None = None) -> None:
        named = [each for each in self._history.turns if reply_id in (None, each.reply_id)]
        if not named:
            raise InvalidInput(f"set_reward: this episode has no reply {reply_id or 'yet'}")
        named[-1].reward = single_score(read_score(reward, ONLY, "set_reward")).reward

    async def generate(self, **sampling: Any) -> Sample:
        if not self.ids:
            raise InvalidInput("the row has no prompt: name it with prompt_key, or append messages")
        turn = await super().generate(**sampling)
        if turn.finish_reason == "timeout":
            await asyncio.Event().wait()  # the deadline has passed, and now cancels the episode
        return turn

    async def _ask(self, params: SamplingParams, budget: TimeBudget | None = None) -> Sample:
        with self._clock.stopped() as left:
            return await once_a_server_is_current(lambda: Conversation._ask(self, params, left))

    async def _tokenize(self, addition: str | list[int] | Chat) -> list[int]:
        return await self._clock.waiting_for(lambda: Conversation._tokenize(self, addition))

    async def _append_messages(self, messages: Messages) -> None:
        """Before the first reply, they belong to the prompt, and follow no turn of the model's."""
        if self._opening is None or self._turns or self._appended.ids:
            return await super()._append_messages(messages)
        opening = replace(self._opening, messages=self._opening.messages + messages)
        self._prompt = await self._clock.waiting_for(
            lambda: self._sampler.tokenize(opening, images=self._images)
        )
        self._opening = opening
