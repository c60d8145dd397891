"""An episode's own address: it answers an agent's calls from the trace, and adds the replies."""

import asyncio
import base64
import contextlib
import logging
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from rollout.client.sampling import FleetSampler, TokenReport
from rollout.data.prompts import Messages, as_messages
from rollout.dialects.chat.dialect import Dialect, Fields, Usage, image_part
from rollout.dialects.chat.prompt import ChatPrompt
from rollout.dialects.chat.reading import ChatStyle, Delta, as_message
from rollout.dialects.openai.responses import Responses
from rollout.errors import InvalidInput, RolloutError, name_some
from rollout.protocol.generation import Chat, PromptTooLong
from rollout.protocol.sampling import SamplingParams, as_list, checked_params, derive_seed
from rollout.protocol.validation import ContextFull, convert
from trainer_bridge.episodes.clock import EpisodeClock, once_a_server_is_current
from trainer_bridge.episodes.history import History, Match, text_of
from trainer_bridge.episodes.trace import Trace, Turn

log = logging.getLogger(__name__)

CALLS_AFTER_THE_END = 16  # an agent that keeps retrying is then cancelled
_AGENTS_OWN = ("json_schema", "regex", "ebnf", "skip_special_tokens", "no_stop_trim")


@dataclass(frozen=True)
class AgentRules:
    """What the episodes of a stream share."""

    sampler: FleetSampler
    token_limit: int
    max_tokens: int | None
    is_unmasked: bool
    variables: dict[str, Any]  # of the chat template
    overruled: set[str] = field(default_factory=set)  # parameters that a warning has named


def _file_in(url: str) -> str:
    """As base64. The trainer needs the same bytes later, and must not fetch what an agent names."""
    head, _, text = url.partition(",")
    with contextlib.suppress(ValueError):
        if head.startswith("data:") and base64.b64decode(text, validate=True):
            return text
    raise InvalidInput("an episode's address takes an image only as a data URL with base64")


def _checked(messages: Messages) -> Messages:
    """Each image stays in its place as its file, so that it counts when histories are compared."""
    urls: list[str] = []
    messages, files = as_messages(messages, "messages", urls), map(_file_in, urls)
    for message in messages:
        convert(message.get("tool_calls", []), list[Fields], "messages.tool_calls")
        if isinstance(parts := message["content"], list):
            message["content"] = [x if "text" in x else image_part(next(files, "")) for x in parts]
    return messages


def _chat_of(prompt: ChatPrompt, variables: dict[str, Any]) -> Chat:
    """List all tools, whatever the `tool_choice`, since a row's beginning cannot change later."""
    chat = prompt.to_chat()
    return Chat(
        _checked(chat.messages), prompt.tools, variables | chat.variables, ending=chat.ending
    )


class Address:
    def __init__(
        self,
        rules: AgentRules,
        params: SamplingParams,
        trace: Trace,
        clock: EpisodeClock,
        group: Hashable,
    ) -> None:
        self.turns: dict[str, Turn] = {}  # by the id of the reply
        self.responses: dict[str, Messages] = {}  # for `previous_response_id`
        self.spent: ContextFull | None = None
        self.failure: RolloutError | None = None  # a server's, so not the policy's fault
        self._rules = rules
        self._sampler = rules.sampler
        self._params = params
        self._clock = clock
        self._group = group
        self._trace = trace
        # Each agent of an environment has a session. Calls to the episode's own URL have none.
        self.turns_of = defaultdict[str, list[Turn]](list)
        self._histories = defaultdict[str, History](History)
        self._asked = Counter[int]()  # by a prompt's hash
        self._late_calls = 0

    def _sampling(self, asked: dict[str, Any]) -> SamplingParams:
        """Return the stream's parameters, with the changes that an agent may make."""
        ours, asked = self._params, dict(asked)
        asked.pop("stream_interval", None)
        theirs = checked_params(None, asked)
        if theirs.n != 1 or theirs.max_new_tokens == 0:
            raise InvalidInput("an episode's call needs an n of 1, and max_tokens of at least 1")
        limits = filter(None, (ours.max_new_tokens, theirs.max_new_tokens))
        changes = {name: asked[name] for name in _AGENTS_OWN if name in asked} | {
            "max_new_tokens": min(limits, default=None),
            "stop": as_list(ours.stop) + as_list(theirs.stop),
            "stop_regex": as_list(ours.stop_regex) + as_list(theirs.stop_regex),
            "stop_token_ids": (ours.stop_token_ids or []) + (theirs.stop_token_ids or []),
        }
        if theirs.has_grammar:  # a grammar decides the reply's end
            changes |= {name: getattr(theirs, name) for name in ("json_schema", "regex", "ebnf")}
            changes |= {"min_new_tokens": 0, "ignore_eos": False}
        differing = {k for k in asked.keys() - changes if getattr(theirs, k) != getattr(ours, k)}
        if new := sorted(differing - self._rules.overruled):
            log.warning("an agent asked for its own %s, but the stream's hold", name_some(new))
            self._rules.overruled.update(new)
        return checked_params(ours, changes)

    async def _new_ids(self, chat: Chat, match: Match) -> tuple[list[int], list[str]]:
        """Return the tokens and images that a call adds to the turn it continues, if any."""
        images: list[str] = []
        if match.parent and not match.new:
            return [], images
        chat = replace(chat, messages=as_messages(match.new, "messages", images))
        reply = match.parent.as_last_reply(match.called_tools()) if match.parent else False
        ids = await self._clock.waiting_for(lambda: self._sampler.tokenize(chat, reply, images))
        return ids, images

    async def info(self) -> dict[str, Any]:
        return await self._sampler.fleet.model_info()

    async def count_tokens(self, prompt: ChatPrompt) -> int:
        chat = _chat_of(prompt, self._rules.variables)
        new, _ = await self._new_ids(chat, match := self._histories[""].match(chat))
        return len(match.parent.ids() if match.parent else []) + len(new)

    def _room(self, length: int, added: int) -> int:
        """Return the longest reply that fits. The prompt's last `added` tokens count as spent."""
        rules = self._rules
        most, cause = rules.token_limit, "the context"
        if (
            rules.max_tokens
            and (allowed := length + rules.max_tokens - self._trace.spent_tokens - added) < most
        ):
            most, cause = max(allowed, 0), "max_episode_tokens"
        if length >= most:
            self.spent = ContextFull(length, max(most - 1, 0), cause)
            raise self.spent
        return most - length

    def _seed_for(self, ids: list[int]) -> int:
        """Derive the seed from the prompt, so that parallel calls may come in any order."""
        digest = zlib.crc32(array("i", ids))
        self._asked[digest] += 1
        return derive_seed(self._params.sampling_seed or 0, digest, self._asked[digest])

    async def answer(self, dialect: Dialect, session: str = "") -> tuple[Delta, Usage]:
        if self.spent:
            self._late_calls += 1
            if self._late_calls > CALLS_AFTER_THE_END:
                self._clock.end_in(0)
            raise self.spent
        try:
            with self._sampler.router.member_of(self._group):
                return await self._answer(dialect, session)
        except PromptTooLong:
            limit = self._rules.token_limit
            self.spent = ContextFull(limit + 1, limit - 1, "the context; counting stopped there")
            raise self.spent from None
        except RolloutError as error:
            self.failure = self.failure if isinstance(error, InvalidInput) else error
            raise

    async def _answer(self, dialect: Dialect, session: str) -> tuple[Delta, Usage]:
        call = dialect.read_call()
        if "chat_style" not in (info := await self.info()):
            raise InvalidInput("an episode's address needs servers that have a tokenizer")
        asked, reader = call.prepare(style := convert(info["chat_style"], ChatStyle))
        params, chat = self._sampling(asked), _chat_of(call.prompt, self._rules.variables)
        new, images = await self._new_ids(chat, match := self._histories[session].match(chat))
        images = ((match.parent and match.parent.reply.images) or []) + images
        ids, added = (match.parent.ids() + new, len(new)) if match.parent else (new, 0)
        most = min(self._room(len(ids), added), params.max_new_tokens or self._rules.token_limit)
        has_grammar = params.has_grammar
        is_open = bool(has_grammar or style.reasoning_parser) and style.opens_reasoning(
            await self._clock.waiting_for(lambda: self._sampler.ending_of(ids))
        )
        params = replace(
            params,
            max_new_tokens=most,
            min_new_tokens=min(params.min_new_tokens, most),
            sampling_seed=self._seed_for(ids),
        )
        finish: dict[str, Any] = {}
        report = None if call.top_logprobs is None else TokenReport(call.top_logprobs)
        with self._clock.stopped() as budget:
            options: Any = {"unmasked": self._rules.is_unmasked, "budget": budget, "finish": finish}
            options |= {"images": images, "report": report}
            reply = await once_a_server_is_current(
                lambda: self._sampler.sample(ids, params, self._group, replay=True, **options)
            )
        delta = reader.read(reply.text or "", reply.finish_reason, is_open, has_grammar)
        message = {"role": "assistant"} | as_message(delta)
        if chat.ending == "continued":
            message["content"] = text_of(chat.messages[-1], " ") + delta.content
        self.turns[dialect.id] = turn = self._trace.add(match.parent, replace(reply, images=images))
        self.turns_of[session].append(turn)
        self._trace.note_tool_calls(len(delta.calls))
        self._histories[session].record(match, turn, message)
        if isinstance(dialect, Responses):
            self.responses[dialect.id] = [*dialect.history, message]
        if reply.finish_reason == "timeout":
            await asyncio.Event().wait()  # the deadline has passed, and now ends the episode
        stop = finish.get("matched") if isinstance(finish.get("matched"), str) else None
        counts = len(ids), len(reply.output_ids), reply.cached_tokens
        return delta, Usage(*counts, stop, ids, report.tokens if report else ())
