"""The conversation that a stream gives to an episode, with the episode's clock.

The clock runs during the episode's own work and while a server decodes for it. It stops while the
episode waits for a server, so that a reward does not depend on the load.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from msgspec.structs import replace

from rollout.client.client import AsyncRolloutClient
from rollout.client.fleet import NoCurrentServer
from rollout.client.sampling import TimeBudget
from rollout.data.prompts import Messages
from rollout.data.sample import Sample
from rollout.protocol.generation import Chat
from rollout.protocol.sampling import SamplingParams
from trainer_bridge.agents.conversation import Conversation

Result = TypeVar("Result")


async def once_a_server_is_current(action: Callable[[], Awaitable[Result]]) -> Result:
    """Wait without end: `next_batch` has the deadline, and can push again."""
    while True:
        with contextlib.suppress(NoCurrentServer):
            return await action()


class TimedConversation(Conversation):
    def __init__(
        self,
        client: AsyncRolloutClient,
        prompt_ids: list[int],
        params: SamplingParams,
        opening: Chat | None,
        token_limit: int,
        deadline: asyncio.Timeout,
        **options: Any,
    ) -> None:
        """`opening` is the prompt, if that was messages. `deadline` is that of the episode."""
        super().__init__(client, prompt_ids, params, **options)
        self._opening = opening
        self._token_limit = token_limit
        self._deadline = deadline

    @property
    def tokens_left(self) -> int:
        return max(min(super().tokens_left or 0, self._token_limit - len(self.ids)), 0)

    @contextlib.contextmanager
    def _clock_stopped(self) -> Iterator[TimeBudget | None]:
        """Gives the time that is left, which the block may spend."""
        if (end := self._deadline.when()) is None:
            yield None
            return
        now = asyncio.get_running_loop().time
        budget = TimeBudget(end - now())
        self._deadline.reschedule(None)  # raises if the episode has swallowed its timeout
        try:
            yield budget
        finally:
            with contextlib.suppress(RuntimeError):  # the episode has returned without this task
                self._deadline.reschedule(now() + budget.seconds)

    async def generate(self, **sampling: Any) -> Sample:
        turn = await super().generate(**sampling)
        if turn.finish_reason == "timeout":
            await asyncio.Event().wait()  # the deadline has passed, and now cancels the episode
        return turn

    async def _ask(self, params: SamplingParams, budget: TimeBudget | None = None) -> Sample:
        with self._clock_stopped() as left:
            return await once_a_server_is_current(lambda: Conversation._ask(self, params, left))

    async def _tokenize(self, addition: str | list[int] | Chat) -> list[int]:
        with self._clock_stopped():
            return await once_a_server_is_current(lambda: Conversation._tokenize(self, addition))

    async def _append_messages(self, messages: Messages) -> None:
        """Before the first reply, they belong to the prompt, and follow no turn of the model's."""
        if self._opening is None or self._turns or self._appended.ids:
            return await super()._append_messages(messages)
        opening = replace(self._opening, messages=self._opening.messages + messages)
        with self._clock_stopped():
            self._prompt = await once_a_server_is_current(lambda: self._sampler.tokenize(opening))
        self._opening = opening
