"""Play one episode: give it a conversation and an address, and cut its rows from the trace."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace

from rollout.client.client import AsyncRolloutClient
from rollout.data.failures import GroupFailed
from rollout.data.pipeline import PreparedRow
from rollout.data.prompts import Row
from rollout.data.sample import Sample
from rollout.errors import InvalidInput, RolloutError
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
class EpisodeRules:
    episode: Episode | None  # without one, a single reply is sampled
    max_tokens: int | None
    timeout: float | None
    most_at_once: int | None
    template_variables: dict[str, Any]
    unmasked_logprobs: bool
    host: str | None


@dataclass(frozen=True)
class Played:
    rows: list[tuple[Sample, float | None]]  # as from `Trace.rows`
    returned: Any
    cut_by: Limit | None
    turns: int
    tool_calls: int


class Player:
    def __init__(
        self, client: AsyncRolloutClient, rules: EpisodeRules, user_loop: UserLoop, token_limit: int
    ) -> None:
        """Create it on the client's event loop."""
        self._client = client
        self._episode, self._timeout = rules.episode, rules.timeout
        self._rules = AgentRules(
            client.sampler,
            token_limit,
            rules.max_tokens,
            rules.unmasked_logprobs,
            rules.template_variables,
        )
        self._user_loop = user_loop
        self._gateway = Gateway(rules.host)

    async def play(
        self, opening: PreparedRow, row: Row, params: SamplingParams, where: str
    ) -> Played:
        """The episodes of one `opening` go to one server."""
        rules, chat = self._rules, opening.chat
        trace, clock = Trace(), EpisodeClock(self._timeout)
        address = Address(rules, params, trace, clock, opening)
        with self._gateway.opened_for(address) as secret:
            parts = EpisodeParts(
                trace, clock, address, self._gateway, secret, rules.token_limit, chat
            )
            conversation = StreamConversation(
                self._client,
                opening.ids,
                params,
                parts,
                max_tokens=rules.max_tokens,
                group=opening,
                images=opening.images,
                unmasked_logprobs=rules.is_unmasked,
                tools=chat.tools if chat else None,
                chat_template_kwargs=chat.variables if chat else rules.variables,
            )
            try:
                returned, cut_by = await self._run(conversation, row, parts, where)
            finally:
                conversation.end()
        rows = list(trace.rows())
        if rows and cut_by:
            rows[-1] = replace(rows[-1][0], finish_reason=cut_by), rows[-1][1]
        return Played(rows, returned, cut_by, len(trace.turns), trace.tool_calls)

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
