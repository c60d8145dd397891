"""A sample of several turns, kept as token ids: nothing is ever decoded and encoded again."""

from collections.abc import Hashable
from typing import Any

from msgspec.structs import replace

from rollout.client.client import AsyncRolloutClient
from rollout.data.prompts import Prompt
from rollout.data.sample import Sample
from rollout.protocol.sampling import SamplingParams, checked_params, derive_seed, seeds_for


class OutOfTokens(BaseException):
    """The budget is spent. Like a cancellation, it passes an episode's `except Exception`."""


class Conversation:
    def __init__(
        self,
        client: AsyncRolloutClient,
        prompt_ids: list[int],
        params: SamplingParams | None = None,
        *,
        max_tokens: int | None = None,
        group: Hashable = None,
        unmasked_logprobs: bool = False,
    ) -> None:
        """`max_tokens` bounds all that follows the prompt. Each turn's seed derives from
        `params.sampling_seed`.
        """
        self._client = client
        self._prompt = list(prompt_ids)
        self._params = checked_params(params, {})
        (self._seed,) = seeds_for(replace(self._params, n=1))
        self._max_tokens = max_tokens
        self._options: dict[str, Any] = {"group": group, "unmasked_logprobs": unmasked_logprobs}
        self._ids: list[int] = []
        self._turns: list[tuple[int, Sample]] = []  # with where each begins in `_ids`

    @property
    def ids(self) -> list[int]:
        return self._prompt + self._ids

    @property
    def tokens_left(self) -> int | None:
        return None if self._max_tokens is None else max(self._max_tokens - len(self._ids), 0)

    async def generate(self, **sampling: Any) -> Sample:
        """The model's next turn. Under `RolloutStream`, a spent budget ends the episode here."""
        if (left := self.tokens_left) == 0:
            raise OutOfTokens
        seed = derive_seed(self._seed, len(self._turns))
        params = checked_params(self._params, {"sampling_seed": seed} | sampling)
        if left is not None and (params.max_new_tokens is None or params.max_new_tokens > left):
            params = replace(
                params, max_new_tokens=left, min_new_tokens=min(params.min_new_tokens, left)
            )
        turn = await self._ask(params)
        self._turns.append((len(self._ids), turn))
        self._ids += turn.output_ids
        return turn

    async def _ask(self, params: SamplingParams) -> Sample:
        return await self._client.generate(self.ids, params, **self._options)

    async def append(self, addition: Prompt) -> None:
        """Add ids, plain text, or messages (a tool's result, a user's turn) after a reply."""
        ids = await self._client.tokenize(addition, after_reply=True)
        is_chat = isinstance(addition[0], dict)
        # The template ends the reply's turn, which the model has done itself if it stopped there.
        self._ids += ids[1:] if is_chat and ids[:1] == self._ids[-1:] else ids

    def sample(self) -> Sample:
        """Everything up to the last sampled token. `loss_mask` marks the sampled ones."""
        logprobs: list[float] = []
        versions: list[str | None] = []
        for start, turn in self._turns:
            between = start - len(logprobs)
            logprobs += [0.0] * between + turn.logprobs
            versions += [None] * between + turn.versions
        last = self._turns[-1][1] if self._turns else None
        return Sample(
            prompt_ids=self._prompt,
            output_ids=self._ids[: len(logprobs)],
            logprobs=logprobs,
            versions=versions,
            text=last.text if last else "",
            finish_reason=last.finish_reason if last else "length",
            sampling_seed=self._turns[0][1].sampling_seed if last else self._seed,
            weight_version=last.weight_version if last else "",
            cached_tokens=sum(turn.cached_tokens for _, turn in self._turns),
            loss_mask=[int(v is not None) for v in versions] if None in versions else None,
        )
