"""`/v1/chat/completions`, with tools and reasoning."""

import contextlib
import json
import re
import secrets
import string
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from rollout.data.prompts import as_messages
from rollout.dialects.common import Endpoint
from rollout.dialects.meta_info import MetaInfos
from rollout.dialects.openai.common import (
    CommonBody,
    Completion,
    finish_reason,
    finite,
    sampling_fields,
    to_call,
)
from rollout.dialects.openai.prompt import ChatPrompt, forcing_schema
from rollout.errors import InvalidInput
from rollout.protocol.generation import (
    FLOAT_BYTES,
    ID_BYTES,
    TEXT_BYTES,
    GenerateCall,
    ReplyForm,
    SampleResult,
)
from rollout.protocol.messages import Logprobs, Token
from rollout.protocol.sampling import Natural
from rollout.protocol.settings import ReasoningParser, ToolParser
from rollout.protocol.validation import convert
from rollout.text.detokenizer import Vocabulary
from rollout.text.parsers import (
    END_THINK,
    ToolCall,
    as_calls,
    opens_reasoning,
    split_reasoning,
    split_tool_calls,
)

# A token's text stands once as a string and once as a list of numbers.
_ENTRY_BYTES = len('{"token":"","logprob":,"bytes":[]},') + FLOAT_BYTES + 5 * TEXT_BYTES
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")


class ChatBody(CommonBody, frozen=True, kw_only=True):
    """Besides these, it has the fields of `ChatPrompt`."""

    input_ids: list[int] | None = None  # the prompt, in place of the rendered messages
    max_completion_tokens: Natural | None = None
    logprobs: bool = False
    top_logprobs: Natural = 0
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    return_meta_info: bool = False


@dataclass
class _Sent:
    """How much of a sample a stream has sent."""

    reasoning: int = 0
    content: int = 0
    call_ids: list[str] = field(default_factory=list)


@dataclass
class _ChatChoices:
    """Renders each sample as a choice: the whole message, or in a stream what is new."""

    body: ChatBody
    vocabulary: Vocabulary
    tool_parser: ToolParser | Literal["json"] | None
    reasoning_parser: ReasoningParser | None
    has_mistral_ids: bool
    tool_names: list[str]
    meta_infos: MetaInfos | None
    sent: dict[int, _Sent] = field(default_factory=dict)  # by sample

    def _split_reasoning(self, result: SampleResult, names: list[str]) -> tuple[str, str]:
        text = result.text or ""
        is_final = result.latest.finish is not None
        if grammar := result.request.grammar:
            if not grammar.follows_reasoning:
                return "", text
            # The engine has said where the answer begins, so this needs no parser.
            reasoning, _ = split_reasoning(text, "qwen3", is_final, is_open=True)
            return reasoning, text.partition(END_THINK)[2].lstrip("\n")
        if self.reasoning_parser is None:
            return "", text
        is_open = opens_reasoning(self.vocabulary, result.request.prompt)
        marked = None if self.tool_parser == "json" else self.tool_parser
        return split_reasoning(text, self.reasoning_parser, is_final, is_open, marked, names)

    def _split(self, result: SampleResult) -> tuple[str, str, list[ToolCall]]:
        """The sample's text so far as reasoning, content and calls."""
        text = result.text or ""
        is_final = result.latest.finish is not None
        names = self.tool_names
        reasoning, content = self._split_reasoning(result, names)
        calls = list[ToolCall]()
        if self.tool_parser == "json":
            with contextlib.suppress(ValueError, RecursionError):
                calls = (is_final and as_calls(json.loads(content), names)) or []
        if not self.body.separate_reasoning:
            reasoning = ""
            content = text.removesuffix(content) if calls else text
        elif calls:
            content = ""
        if self.tool_parser == "json":
            return reasoning, content if is_final else "", calls
        if self.tool_parser:
            content, calls = split_tool_calls(content, self.tool_parser, names, is_final)
        return reasoning, content, calls

    def _call_id(self, call: ToolCall, taken: list[str]) -> str:
        if not self.has_mistral_ids:
            return f"call_{secrets.token_hex(12)}"
        # With the model's own id, the next turn's prompt holds the call as it was sampled.
        if _MISTRAL_ID.fullmatch(call.id) and call.id not in taken:
            return call.id
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    def render(self, result: SampleResult) -> dict[str, Any]:
        reasoning, content, calls = self._split(result)
        if not (self.body.stream_reasoning or content or calls or result.latest.finish):
            reasoning = ""  # it comes whole, once it has ended
        message: dict[str, Any] = {} if result.index in self.sent else {"role": "assistant"}
        sent = self.sent.setdefault(result.index, _Sent())
        message["content"] = content[sent.content :] or (None if calls or reasoning else "")
        if reasoning[sent.reasoning :]:
            message["reasoning_content"] = reasoning[sent.reasoning :]
        for index, call in enumerate(calls[len(sent.call_ids) :], len(sent.call_ids)):
            sent.call_ids.append(call_id := self._call_id(call, sent.call_ids))
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"index": index, "id": call_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        sent.reasoning = len(reasoning)
        sent.content = len(content)
        reason = finish_reason(result)
        choice: dict[str, Any] = {
            "delta" if self.body.stream else "message": message,
            "logprobs": self._logprobs(result.new_tokens) if self.body.logprobs else None,
            "finish_reason": "tool_calls" if calls and reason == "stop" else reason,
        }
        if self.meta_infos:
            choice["meta_info"] = self.meta_infos.render(result, self.body.logprobs)
        if self.body.return_token_ids and not self.body.stream:
            choice["response_token_ids"] = [token.id for token in result.tokens]
        return choice

    def _logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        def entry(logprob: float, token: int) -> dict[str, Any]:
            text = self.vocabulary.text_of(token)
            encoded = None if "\ufffd" in text else list(text.encode())  # None: half a character
            return {"token": text, "logprob": finite(logprob), "bytes": encoded}

        content = (
            entry(token.logprob, token.id)
            | {"top_logprobs": [entry(*pair) for pair in token.top_logprobs()]}
            for token in tokens
        )
        return {"content": content}


def translate(fields: dict[str, Any], endpoint: Endpoint) -> tuple[GenerateCall, Completion]:
    body = convert(fields, ChatBody)
    settings = endpoint.settings
    if (vocabulary := endpoint.vocabulary) is None:
        raise InvalidInput("messages: the server was started with --skip-tokenizer-init")
    most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    sampling = endpoint.sampling_defaults | sampling_fields(fields, body, most)
    prompt = convert(fields, ChatPrompt)
    names = [function.name for function in prompt.functions()]
    if body.return_meta_info and body.stream:
        raise InvalidInput("return_meta_info excludes stream")
    endpoint.check_batch(1, body.top_logprobs)

    tool_parser: ToolParser | Literal["json"] | None = None
    if schema := forcing_schema(prompt):
        if sampling.get("json_schema"):
            raise InvalidInput("tool_choice demands a call, so it excludes response_format")
        sampling["json_schema"] = schema
        tool_parser = "json"
    elif names:
        if (tool_parser := settings.tool_call_parser) is None:
            raise InvalidInput(
                "tools: start the server with --tool-call-parser, or set tool_choice"
            )
        sampling.setdefault("skip_special_tokens", False)  # some models mark calls with one
    if END_THINK in vocabulary.special.values():
        sampling.setdefault("skip_special_tokens", False)
    # Mistral's templates refuse other ids, also those of demanded calls, which need no parser.
    is_mistral = vocabulary.tokenizer.token_to_id("[TOOL_CALLS]") is not None
    is_mistral |= settings.tool_call_parser == "mistral"

    logprobs = Logprobs(top=body.top_logprobs if body.logprobs else 0)
    meta_infos = MetaInfos(endpoint) if body.return_meta_info else None
    choices = _ChatChoices(
        body, vocabulary, tool_parser, settings.reasoning_parser, is_mistral, names, meta_infos
    )
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    entry = _ENTRY_BYTES + body.return_meta_info * (FLOAT_BYTES + ID_BYTES + len("[null],"))
    form = ReplyForm((entry + len('"top_logprobs":[],')) * body.logprobs, entry)
    given = prompt.to_chat() if body.input_ids is None else body.input_ids
    call = to_call(body, sampling, [given], logprobs, form, endpoint)
    if body.input_ids is not None and prompt.messages:  # they still say where the images are
        images: list[str] = []
        as_messages(prompt.messages, "messages", images)
        call = replace(call, prompts=[replace(call.prompts[0], images=images)])
    return call, Completion(body, kind, choices.render, endpoint, has_routes=meta_infos is None)
