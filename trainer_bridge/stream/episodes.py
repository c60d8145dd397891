"""From a row to a scored group of samples."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from rollout.client.client import AsyncRolloutClient, fleet_of
from rollout.client.fleet import NoCurrentServer, gather_or_cancel
from rollout.data.prompts import Row, split_row
from rollout.data.sample import Sample
from rollout.data.scoring import Scorer, checked_reward, contained
from rollout.errors import InvalidInput, RolloutError
from rollout.protocol.sampling import SamplingParams, derive_seed
from trainer_bridge.agents.conversation import Conversation, OutOfTokens

RETRY_SECONDS = 0.5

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
    try:
        return int(label)
    except ValueError:
        raise InvalidInput(f"staleness needs integer weight versions, not {label!r}") from None


class _WaitingConversation(Conversation):
    """It waits for a server without end: `next_batch` has the deadline, and can push again."""

    async def _ask(self, params: SamplingParams) -> Sample:
        return await _once_a_server_is_current(lambda: Conversation._ask(self, params))

    async def append(self, addition: Any) -> None:
        await _once_a_server_is_current(lambda: Conversation.append(self, addition))


async def _once_a_server_is_current(action: Callable[[], Awaitable[Any]]) -> Any:
    while True:
        with contextlib.suppress(NoCurrentServer):
            return await action()


@dataclass
class Episodes:
    client: AsyncRolloutClient
    scorer: Scorer | None
    episode: Episode | None
    max_tokens: int | None
    timeout: float | None
    prompt_key: str | None
    unmasked_logprobs: bool
    token_limit: int = 0  # the servers'

    async def group(
        self, number: int, index: int, row: Any, params: SamplingParams, seed: int
    ) -> Group:
        try:
            prompt, data = split_row(row, self.prompt_key)
            ids = await _once_a_server_is_current(lambda: self.client.tokenize(prompt))
            affinity = object()
            with fleet_of(self.client).member_of(affinity):
                scored = await gather_or_cancel(
                    self._sample(
                        ids,
                        replace(params, n=1, sampling_seed=derive_seed(seed, k)),
                        data,
                        affinity,
                        f"row {index}, sample {k}",
                    )
                    for k in range(params.n)
                )
        except InvalidInput as error:
            raise InvalidInput(f"row {index}: {error}") from error
        return Group(number, index, data, [s for s, _ in scored], [r for _, r in scored])

    async def _sample(self, *task: Any) -> tuple[Sample, float]:
        """An episode that timed out for want of a server starts again."""
        while (scored := await self._attempt(*task)) is None:
            pass
        return scored

    async def _attempt(
        self, prompt: list[int], params: SamplingParams, data: Row, affinity: object, where: str
    ) -> tuple[Sample, float] | None:
        budget = self.max_tokens
        if self.episode and (room := self.token_limit - len(prompt)) > 0:
            budget = min(budget or room, room)
        conversation = _WaitingConversation(
            self.client,
            prompt,
            params,
            max_tokens=budget,
            group=affinity,
            unmasked_logprobs=self.unmasked_logprobs,
        )
        reward, cut_by = None, None
        try:
            async with asyncio.timeout(self.timeout) as limit:
                if self.episode:
                    reward = await contained(self.episode(conversation, dict(data)))
                else:
                    await conversation.generate()
        except OutOfTokens:
            cut_by = "length"
        except RolloutError:
            raise
        except Exception as error:
            if not limit.expired():
                raise RolloutError(f"the episode raised {error!r} on {where}") from error
            cut_by = "timeout"
        is_starved = not conversation.sample().output_ids or not fleet_of(self.client).current
        if cut_by == "timeout" and is_starved:  # the servers' fault, and no result of the policy's
            await asyncio.sleep(RETRY_SECONDS)
            return None
        sample = replace(conversation.sample(), **{"finish_reason": cut_by} if cut_by else {})
        if reward is not None:
            return sample, checked_reward(reward, where)
        if self.scorer is None:
            how = f"was cut short ({cut_by})" if cut_by else "returned no reward"
            raise RolloutError(f"the episode {how} on {where}, and there is no `reward` function")
        return sample, await self.scorer.score(sample, dict(data), where)
