"""The conversation that a stream gives to an episode, with its clock and its address."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from rollout.client.client import AsyncRolloutClient
from rollout.client.sampling import TimeBudget
from rollout.data.prompts import Messages
from rollout.data.sample import Sample
from rollout.data.scoring import ONLY, read_score, single_score
from rollout.errors import InvalidInput
from rollout.protocol.generation import Chat, LastReply
from rollout.protocol.sampling import SamplingParams
from trainer_bridge.episodes.address import Address
from trainer_bridge.episodes.clock import EpisodeClock, once_a_server_is_current
from trainer_bridge.episodes.conversation import Conversation, Result
from trainer_bridge.episodes.gateway import SESSIONS, Gateway
from trainer_bridge.episodes.trace import Trace


@dataclass(frozen=True)
class EpisodeParts:
    """What a stream keeps for one running episode."""

    trace: Trace
    clock: EpisodeClock
    address: Address
    gateway: Gateway
    secret: str  # of the address
    token_limit: int
    opening: Chat | None  # the prompt, if that was messages


class StreamConversation(Conversation):
    """Create it on the client's event loop. The episode may use it from any other."""

    _is_replayed = True

    def __init__(
        self,
        client: AsyncRolloutClient,
        prompt_ids: list[int],
        params: SamplingParams,
        parts: EpisodeParts,
        **options: Any,
    ) -> None:
        super().__init__(client, prompt_ids, params, **options)
        self._parts = parts
        self._trace = parts.trace
        self._opening = parts.opening
        self._loop = asyncio.get_running_loop()
        self._calls: set[Future[Any]] = set()
        self._has_ended = False
        self._untrained: list[str] = []  # sessions, which a limit may end before they are settled

    @property
    def tokens_left(self) -> int:
        budget, room = super().tokens_left, self._parts.token_limit - len(self.ids)
        return (
            0
            if self._appended.is_too_long
            else max(min(room, room if budget is None else budget), 0)
        )

    @property
    def url(self) -> str:
        return self._parts.gateway.url_of(self._parts.secret)

    @property
    def sessions_url(self) -> str:
        """The URL that all episodes share, for calls that name a session."""
        return self._parts.gateway.url_of(SESSIONS)

    def open_session(self, session: str, is_trained: bool = True) -> None:
        if not is_trained:
            self._untrained.append(session)
        self._parts.gateway.open_session(self._parts.secret, session)

    def settle_session(self, session: str, reward: float | None) -> None:
        """Give a session's rows a reward of their own. With None, they are not trained on."""
        self._trace.settle(self._parts.address.turns_of[session], reward)

    def set_reward(self, reward: float, reply_id: str | None = None) -> None:
        turns = self._parts.address.turns
        if (turn := turns.get(reply_id or next(reversed(turns), ""))) is None:
            raise InvalidInput(f"set_reward: this episode has no reply {reply_id or 'yet'}")
        turn.reward = single_score(read_score(reward, ONLY, "set_reward")).reward

    async def _in_turn(self, action: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        call = asyncio.run_coroutine_threadsafe(super()._in_turn(action), self._loop)
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        if self._has_ended:
            call.cancel()
        return await asyncio.wrap_future(call)

    def end(self) -> None:
        """Cancel the calls of an episode that goes on past its end, as a thread can."""
        self._has_ended = True
        for session in self._untrained:
            self.settle_session(session, None)
        for call in list(self._calls):
            call.cancel()

    async def _generate(self, sampling: dict[str, Any]) -> Sample:
        if not self.ids:
            raise InvalidInput("the row has no prompt: name it with prompt_key, or append messages")
        reply = await super()._generate(sampling)
        if reply.finish_reason == "timeout":
            await asyncio.Event().wait()  # the deadline has passed, and now cancels the episode
        return reply

    async def _ask(self, params: SamplingParams, budget: TimeBudget | None = None) -> Sample:
        with self._parts.clock.stopped() as left:
            return await once_a_server_is_current(lambda: Conversation._ask(self, params, left))

    async def _tokenize(
        self, addition: str | list[int] | Chat, after: LastReply | bool
    ) -> list[int]:
        return await self._parts.clock.waiting_for(lambda: self._sampler.tokenize(addition, after))

    async def _append_messages(self, messages: Messages) -> None:
        """Messages before the first reply join the prompt, since they follow no turn."""
        if self._opening is None or self._last or self._appended.ids:
            return await super()._append_messages(messages)
        opening = replace(self._opening, messages=self._opening.messages + messages)
        self._prompt = await self._parts.clock.waiting_for(
            lambda: self._sampler.tokenize(opening, images=self._images)
        )
        self._opening = opening
