"""A sample of several turns, kept as token ids: nothing is ever decoded and encoded again."""

import asyncio
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from rollout.client.client import AsyncRolloutClient, sampler_of
from rollout.client.sampling import TimeBudget
from rollout.data.images import as_base64
from rollout.data.prompts import Messages, Prompt, as_prompt, without_surrogates
from rollout.data.sample import Sample
from rollout.errors import InvalidInput, TooLarge
from rollout.protocol.generation import Chat
from rollout.protocol.sampling import SamplingParams, checked_params, derive_seed, seeds_for


class OutOfTokens(BaseException):
    """The budget is spent. Like a cancellation, it passes an episode's `except Exception`."""


@dataclass
class _Appended:
    """What has been added since the last reply. It joins the sample with the next one."""

    ids: list[int] = field(default_factory=list)
    replaces_eos: bool = False  # the template ends the reply's turn with another token
    # The messages at the end of `ids`, and where they begin. More are rendered together with them.
    messages: Messages = field(default_factory=list)
    messages_start: int = 0
    is_too_long: bool = False  # even to be tokenised


def overlap(ending: list[int], beginning: list[int]) -> int:
    longest = min(len(ending), len(beginning))
    return next((n for n in range(longest, 0, -1) if ending[-n:] == beginning[:n]), 0)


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
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        images: Sequence[Any] = (),
    ) -> None:
        """`max_tokens` bounds all that follows the prompt. Each turn's seed derives from
        `params.sampling_seed`. Give `tools`, `chat_template_kwargs` and `images` as for the prompt.
        """
        self._sampler = sampler_of(client)
        self._params = checked_params(params, {})
        (self._seed,) = seeds_for(replace(self._params, n=1))
        self._max_tokens = max_tokens
        self._group = object() if group is None else group
        self._is_unmasked = unmasked_logprobs
        self._chat = Chat([], tools or [], chat_template_kwargs or {})
        self._prompt = list(prompt_ids)
        self._images = as_base64(list(images))
        # Aligned, from the prompt's end to the last sampled token.
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[str | None] = []
        self._turns: list[Sample] = []
        self._appended = _Appended()
        self._in_order = asyncio.Lock()
        self._is_generating = False

    @property
    def ids(self) -> list[int]:
        kept = self._ids[: len(self._ids) - self._appended.replaces_eos]
        return self._prompt + kept + self._appended.ids

    @property
    def url(self) -> str:
        """The episode's own address, for OpenAI's and Anthropic's clients."""
        raise InvalidInput("only an episode of a RolloutStream has an address")

    def set_reward(self, reward: float, reply_id: str | None = None) -> None:
        """Reward one call to `url`: the one whose reply had that id, or the last."""
        raise InvalidInput("only an episode of a RolloutStream can reward its calls")

    @property
    def tokens_left(self) -> int | None:
        if self._max_tokens is None:
            return None
        used = len(self.ids) - len(self._prompt)
        return 0 if self._appended.is_too_long else max(self._max_tokens - used, 0)

    async def generate(self, **sampling: Any) -> Sample:
        """The model's next turn. Under `RolloutStream`, a spent budget ends the episode here."""
        self._require_no_reply_under_way("generate")
        self._is_generating = True
        try:
            async with self._in_order:
                return await self._generate(sampling)
        finally:
            self._is_generating = False

    def _require_no_reply_under_way(self, action: str) -> None:
        if self._is_generating:
            raise InvalidInput(
                f"cannot {action} while this conversation is generating: "
                "a conversation is one sequence, so await each reply first"
            )

    async def _generate(self, sampling: dict[str, Any]) -> Sample:
        if (left := self.tokens_left) == 0:
            raise OutOfTokens
        seed = derive_seed(self._seed, len(self._turns))
        params = checked_params(self._params, {"sampling_seed": seed} | sampling)
        if params.n != 1:
            raise InvalidInput("a conversation takes one reply at a time, so n must be 1")
        if left is not None and (params.max_new_tokens is None or params.max_new_tokens > left):
            params = replace(
                params, max_new_tokens=left, min_new_tokens=min(params.min_new_tokens, left)
            )
        turn = await self._ask(replace(params, sampling_seed=seeds_for(params)[0]))
        self._record(turn)
        return turn

    async def _ask(self, params: SamplingParams, budget: TimeBudget | None = None) -> Sample:
        with self._sampler.fleet.member_of(self._group):
            return await self._sampler.sample(
                self.ids,
                params,
                self._group,
                unmasked=self._is_unmasked,
                budget=budget,
                images=self._images,
            )

    def _record(self, turn: Sample) -> None:
        """The turn's own prompt counts, since a server may have cut ours."""
        self._prompt = turn.prompt_ids[: len(self._prompt)]
        before = turn.prompt_ids[len(self._prompt) :]
        kept = min(len(self._ids) - self._appended.replaces_eos, len(before))
        self._ids = before + turn.output_ids
        self._logprobs[kept:] = [0.0] * (len(before) - kept) + turn.logprobs
        self._versions[kept:] = [None] * (len(before) - kept) + turn.versions
        self._turns.append(turn)
        self._appended = _Appended()

    async def append(self, addition: Prompt) -> None:
        """Add ids, plain text, or messages (a tool's result, a user's turn) after a reply."""
        self._require_no_reply_under_way("append")
        if isinstance(addition, str | list | tuple) and not addition:
            return
        checked: Any = as_prompt(without_surrogates(addition), "the addition")
        async with self._in_order:
            try:
                if isinstance(checked[0], dict):
                    await self._append_messages(checked)
                else:
                    self._appended.ids += await self._tokenize(checked)
                    self._appended.messages = []
            except InvalidInput as error:
                is_too_long = isinstance(error, TooLarge) or "--max-prompt-characters" in str(error)
                if self._max_tokens is None or not is_too_long:
                    raise
                self._appended.is_too_long = True

    async def _append_messages(self, messages: Messages) -> None:
        appended = self._appended
        start = appended.messages_start if appended.messages else len(appended.ids)
        messages = appended.messages + messages
        ids = await self._tokenize(replace(self._chat, messages=messages))
        # They begin with the template's end of a turn, which may have been written already.
        before = appended.ids[:start] or self._ids or self._prompt
        is_reply = bool(self._ids) and not start
        is_eos = before[-1] in (await self._server_info())["eos_token_ids"]
        was_cut = is_reply and not is_eos and self._turns[-1].finish_reason != "stop"
        written = 0 if was_cut else overlap(before, ids)
        appended.replaces_eos |= is_reply and is_eos and not written
        appended.ids[start:] = ids[written:]
        appended.messages = messages
        appended.messages_start = start

    async def _tokenize(self, addition: str | list[int] | Chat) -> list[int]:
        # A server hangs up on a body that is too large, and would then be taken for lost.
        if len(msgspec.json.encode(addition)) > (await self._server_info())["max_body_bytes"]:
            raise TooLarge("the addition is larger than a server's --max-body-bytes")
        return await self._sampler.tokenize(addition, after_reply=True)

    async def _server_info(self) -> dict[str, Any]:
        return await self._sampler.fleet.model_info()

    def sample(self) -> Sample:
        """Everything up to the last sampled token. `loss_mask` marks the sampled ones."""
        versions = list(self._versions)
        last = self._turns[-1] if self._turns else None
        return Sample(
            prompt_ids=self._prompt,
            output_ids=list(self._ids),
            logprobs=list(self._logprobs),
            versions=versions,
            text=last.text if last else "",
            finish_reason=last.finish_reason if last else "length",
            sampling_seed=self._turns[0].sampling_seed if last else self._seed,
            weight_version=last.weight_version if last else "",
            cached_tokens=sum(turn.cached_tokens for turn in self._turns),
            loss_mask=[int(v is not None) for v in versions] if None in versions else None,
        )
