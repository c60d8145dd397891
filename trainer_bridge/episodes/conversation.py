"""A sample of several turns, kept as token ids: nothing is ever decoded and encoded again."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from rollout.client.client import AsyncRolloutClient
from rollout.client.sampling import TimeBudget
from rollout.data.images import as_base64
from rollout.data.prompts import Messages, Prompt, as_prompt, without_surrogates
from rollout.data.sample import Sample
from rollout.errors import InvalidInput
from rollout.protocol.generation import Chat, LastReply, PromptTooLong
from rollout.protocol.sampling import SamplingParams, checked_params, derive_seed, seeds_for
from trainer_bridge.episodes.trace import Trace, Turn, as_row

Result = TypeVar("Result")


class OutOfTokens(BaseException):
    """The budget is spent. Like a cancellation, it passes an episode's `except Exception`."""


@dataclass
class _Appended:
    """What has been added since the last reply. It joins the trace with the next reply."""

    ids: list[int] = field(default_factory=list)
    # The messages at the end of `ids`, and where they begin. More are rendered together with them.
    messages: Messages = field(default_factory=list)
    messages_start: int = 0
    is_too_long: bool = False  # the server refused to tokenise an addition for its length


class Conversation:
    _is_replayed = False  # its samples carry what `Policy` needs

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
        self._sampler = client.sampler
        self._params = checked_params(params or SamplingParams(max_new_tokens=None), {})
        (self._seed,) = seeds_for(replace(self._params, n=1))
        self._max_tokens = max_tokens
        self._group = object() if group is None else group
        self._is_unmasked = unmasked_logprobs
        self._chat = Chat([], tools or [], chat_template_kwargs or {})
        self._prompt = list(prompt_ids)
        self._images = as_base64(list(images))
        self._trace = Trace()
        self._last: Turn | None = None
        self._appended = _Appended()
        self._in_order = asyncio.Lock()
        self._is_generating = False

    @property
    def ids(self) -> list[int]:
        return (self._last.ids() if self._last else self._prompt) + self._appended.ids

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
        used = self._trace.spent_tokens + len(self._appended.ids)
        return 0 if self._appended.is_too_long else max(self._max_tokens - used, 0)

    async def generate(self, **sampling: Any) -> Sample:
        """The model's next turn. Under `RolloutStream`, a spent budget ends the episode here."""
        self._require_no_reply_under_way("generate")
        self._is_generating = True
        try:
            return await self._in_turn(partial(self._generate, sampling))
        finally:
            self._is_generating = False

    async def _in_turn(self, action: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        """Run the calls that change the conversation one at a time, in their order."""
        async with self._in_order:
            return await action()

    def _require_no_reply_under_way(self, action: str) -> None:
        if self._is_generating:
            raise InvalidInput(
                f"cannot {action} while this conversation is generating: "
                "a conversation is one sequence, so await each reply first"
            )

    async def _generate(self, sampling: dict[str, Any]) -> Sample:
        if (left := self.tokens_left) == 0:
            raise OutOfTokens
        seed = derive_seed(self._seed, len(self._last.path()) if self._last else 0)
        params = checked_params(self._params, {"sampling_seed": seed} | sampling)
        if params.n != 1:
            raise InvalidInput("a conversation takes one reply at a time, so n must be 1")
        if left is not None and (params.max_new_tokens is None or params.max_new_tokens > left):
            params = replace(
                params, max_new_tokens=left, min_new_tokens=min(params.min_new_tokens, left)
            )
        reply = await self._ask(replace(params, sampling_seed=seeds_for(params)[0]))
        self._last = self._trace.add(self._last, reply, opening=len(self._prompt))
        self._appended = _Appended()
        return reply

    async def _ask(self, params: SamplingParams, budget: TimeBudget | None = None) -> Sample:
        with self._sampler.router.member_of(self._group):
            return await self._sampler.sample(
                self.ids,
                params,
                self._group,
                unmasked=self._is_unmasked,
                budget=budget,
                images=self._images,
                replay=self._is_replayed,
            )

    async def append(self, addition: Prompt) -> None:
        """Add ids, plain text, or messages (a tool's result, a user's turn) after a reply."""
        self._require_no_reply_under_way("append")
        if isinstance(addition, str | list | tuple) and not addition:
            return
        checked = as_prompt(without_surrogates(addition), "the addition")
        await self._in_turn(partial(self._append, checked))

    async def _append(self, addition: Any) -> None:
        try:
            if isinstance(addition[0], dict):
                await self._append_messages(addition)
                self._trace.note_tool_calls(sum(each["role"] == "tool" for each in addition))
            else:
                self._appended.ids += await self._tokenize(addition, True)
                self._appended.messages = []
        except PromptTooLong:
            if self.tokens_left is None:
                raise
            self._appended.is_too_long = True

    async def _append_messages(self, messages: Messages) -> None:
        appended = self._appended
        start = appended.messages_start if appended.messages else len(appended.ids)
        messages = appended.messages + messages
        if self._last and not start:
            reply = self._last.as_last_reply()
        else:  # text or ids stand in the place of a reply
            reply = LastReply(appended.ids[:start] or self._prompt)
        appended.ids[start:] = await self._tokenize(replace(self._chat, messages=messages), reply)
        appended.messages = messages
        appended.messages_start = start

    async def _tokenize(
        self, addition: str | list[int] | Chat, after: LastReply | bool
    ) -> list[int]:
        return await self._sampler.tokenize(addition, after)

    def sample(self) -> Sample:
        """Everything up to the last sampled token. `loss_mask` marks the sampled ones."""
        if self._last:
            return as_row(self._last.path())
        return Sample(
            prompt_ids=self._prompt,
            output_ids=[],
            logprobs=[],
            versions=[],
            text="",
            finish_reason="length",
            sampling_seed=self._seed,
            weight_version="",
        )
