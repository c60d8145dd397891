"""Play one episode: give it a conversation and an address, and cut its rows from the trace."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from msgspec.structs import replace

from rollout.client.client import AsyncRolloutClient
from rollout.data.failures import GroupFailed
from rollout.data.prompts import Row
from rollout.data.sample import Sample
from rollout.errors import InvalidInput, RolloutError
from rollout.protocol.generation import Chat
from rollout.protocol.sampling import SamplingParams
from trainer_bridge.episodes.address import Address, AgentRules
from trainer_bridge.episodes.clock import EpisodeClock
from trainer_bridge.episodes.conversation import Conversation, OutOfTokens
from trainer_bridge.episodes.gateway import Gateway
from trainer_bridge.episodes.limits import is_caused_by_a_limit
from trainer_bridge.episodes.stream_conversation import EpisodeParts, StreamConversation
from trainer_bridge.episodes.trace import Trace
from trainer_bridge.episodes.user_loop import UserLoop

Episode = Callable[[Conversation, Row], Any]  # a coroutine function, or a blocking one
Limit = Literal["length", "timeout"]


class InvalidEpisode(GroupFailed, InvalidInput):
    pass


@dataclass(frozen=True)
class Opening:
    """What an episode begins with."""

    ids: list[int]
    chat: Chat | None  # the prompt, if that was messages
    images: list[str]
    group: Hashable  # episodes of one group go to one server


@dataclass(frozen=True)
class Played:
    rows: list[Sample]  # the last reply's row comes last
    call_rewards: list[float | None]  # for each row, from `set_reward`
    returned: Any
    cut_by: Limit | None


class Player:
    def __init__(
        self,
        client: AsyncRolloutClient,
        episode: Episode | None,
        rules: AgentRules,
        user_loop: UserLoop,
        timeout: float | None,
        host: str | None,
    ) -> None:
        """Create it on the client's event loop. Without an `episode`, one reply is sampled."""
        self._client = client
        self._episode = episode
        self._rules = rules
        self._user_loop = user_loop
        self._timeout = timeout
        self._gateway = Gateway(host)

    async def play(self, opening: Opening, row: Row, params: SamplingParams, where: str) -> Played:
        rules, chat = self._rules, opening.chat
        trace, clock = Trace(), EpisodeClock(self._timeout)
        address = Address(rules, params, trace, clock, opening.group)
        with self._gateway.opened_for(address) as secret:
            url = partial(self._gateway.url_of, secret)
            parts = EpisodeParts(trace, clock, address, url, rules.token_limit, chat)
            conversation = StreamConversation(
                self._client,
                opening.ids,
                params,
                parts,
                max_tokens=rules.max_tokens,
                group=opening.group,
                images=opening.images,
                unmasked_logprobs=rules.is_unmasked,
                tools=chat.tools if chat else None,
                chat_template_kwargs=chat.variables if chat else rules.variables,
            )
            try:
                returned, cut_by = await self._run(conversation, row, parts, where)
            finally:
                conversation.end()
        cut = list(trace.rows())
        rows = [sample for sample, _ in cut]
        if rows and cut_by:
            rows[-1] = replace(rows[-1], finish_reason=cut_by)
        return Played(rows, [reward for _, reward in cut], returned, cut_by)

    async def _run(
        self, conversation: Conversation, row: Row, parts: EpisodeParts, where: str
    ) -> tuple[Any, Limit | None]:
        """Return what the episode returned, and the limit that ended it, if one did."""
        clock, address = parts.clock, parts.address
        returned, cut_by = None, None
        try:
            async with clock.deadline:
                if self._episode:
                    returned = await self._user_loop.run_episode(
                        self._episode, conversation, row, waiting=clock.stopped
                    )
                else:
                    await conversation.generate()
        except InvalidInput as error:  # in what the episode sent
            raise InvalidEpisode(str(error)) from error
        except RolloutError:
            raise
        except (Exception, OutOfTokens, BaseExceptionGroup) as error:
            is_limit = is_caused_by_a_limit(error, parts.trace, bool(address.spent))
            if not (clock.deadline.expired() or is_limit or address.failure):
                raise GroupFailed(f"the episode raised {error!r} on {where}") from error
            cut_by = error
        if address.failure:  # of the servers, and so no fault of the policy's
            raise address.failure
        if address.spent or (cut_by and not clock.deadline.expired()):
            return returned, "length"
        return returned, "timeout" if cut_by else None

    async def close(self) -> None:
        await self._gateway.close()
