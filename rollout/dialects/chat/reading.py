"""A sample's text as a chat's reply: reasoning, content and tool calls."""

import contextlib
import json
import os
import re
import secrets
import string
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from msgspec import Struct

from rollout.dialects.chat.forcing import marks_among
from rollout.dialects.chat.strict import StrictSchema
from rollout.protocol.settings import ReasoningParser, Settings, ToolParser
from rollout.text.detokenizer import Vocabulary
from rollout.text.parsers import (
    END_THINK,
    channels,
    ends_with_opening,
    reasoning_tags,
    split_reasoning,
    split_tool_calls,
    writes_channels,
)
from rollout.text.parsers.calls import ToolCall, Tools, as_calls

_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")


class ChatStyle(Struct, frozen=True):
    """How the served model writes its replies."""

    tool_parser: ToolParser | None
    reasoning_parser: ReasoningParser | None
    has_special_marks: bool  # special tokens delimit its reasoning, so decoding must keep them
    has_mistral_ids: bool  # its template takes only call ids of nine letters and digits
    has_channels: bool = False  # it reasons in gpt-oss's channels, and not in `<think>`
    call_marks: dict[str, int] = {}  # the special tokens that a call's format may have

    def opens_reasoning(self, prompt: str) -> bool:
        return ends_with_opening(prompt, self.has_channels)


def style_of(settings: Settings, vocabulary: Vocabulary) -> ChatStyle:
    tools, reasoning = settings.tool_call_parser, settings.reasoning_parser
    has_channels = writes_channels(vocabulary)
    return ChatStyle(
        tools,
        reasoning,
        reasoning_tags(reasoning)[1] in vocabulary.special.values()
        or has_channels
        or reasoning == "gpt-oss",
        vocabulary.tokenizer.token_to_id("[TOOL_CALLS]") is not None or tools == "mistral",
        has_channels,
        marks_among(vocabulary.special) if tools else {},
    )


@dataclass(frozen=True)
class Delta:
    """What is new in a reply."""

    reasoning: str
    content: str
    calls: list[ToolCall]
    first_call: int  # how many calls earlier deltas had
    finish: str | None  # `tool_calls`, or the sample's own reason


@dataclass
class ReplyReader:
    """Reads one sample, whole or as it grows."""

    style: ChatStyle
    parser: ToolParser | Literal["json"] | None  # for this reply's tool calls
    tools: Tools
    separates_reasoning: bool = True
    streams_reasoning: bool = True
    strict: dict[str, StrictSchema] = field(default_factory=dict)  # by tool
    allows_several_calls: bool = True
    _reasoning_read: int = field(default=0, init=False)
    _content_read: int = field(default=0, init=False)
    _call_ids: list[str] = field(default_factory=list, init=False)

    def _split_reasoning(
        self, text: str, is_final: bool, is_open: bool, has_grammar: bool
    ) -> tuple[str, str]:
        if has_grammar and self.parser == "gpt-oss":  # its calls keep their headers
            return channels.split_reasoning(text, is_final)
        if has_grammar and is_open:  # the engine has said where the answer begins
            if self.style.has_channels:
                before, _, answer = text.partition(channels.END)
                reasoning, _ = channels.split_reasoning(before, is_final)
                return reasoning, answer[len(channels.FINAL) :]
            reasoning, _ = split_reasoning(text, "qwen3", is_final, is_open=True)
            return reasoning, text.partition(END_THINK)[2].lstrip("\n")
        if has_grammar or (parser := self.style.reasoning_parser) is None:
            return "", text
        marked = None if self.parser == "json" else self.parser
        return split_reasoning(text, parser, is_final, is_open, marked, self.tools)

    def _split(
        self, text: str, is_final: bool, is_open: bool, has_grammar: bool
    ) -> tuple[str, str, list[ToolCall]]:
        reasoning, content = self._split_reasoning(text, is_final, is_open, has_grammar)
        calls, head = list[ToolCall](), ""
        if not self.separates_reasoning:
            reasoning, head = "", text.removesuffix(content)
        if self.parser == "json":
            with contextlib.suppress(ValueError, RecursionError):
                calls = (is_final and as_calls(json.loads(content), self.tools)) or []
            return reasoning, (head + ("" if calls else content)) if is_final else "", calls
        if not self.separates_reasoning and (
            self.style.reasoning_parser == "gpt-oss" or not self.parser
        ):
            head, content = "", text  # its messages stay as they were written
        if self.parser and head and not content:  # a call may yet turn out to end the reasoning
            return "", head if is_final else split_tool_calls(head, self.parser, {}, False)[0], []
        if self.parser:  # a call in closed reasoning is only a thought
            content, calls = self._split_calls(content, self.parser, is_final)
        return reasoning, head + content, calls

    def _split_calls(
        self, text: str, parser: ToolParser, is_final: bool
    ) -> tuple[str, list[ToolCall]]:
        content, calls = split_tool_calls(text, parser, self.tools, is_final)
        calls = calls if self.allows_several_calls else calls[:1]
        if self.strict and not is_final:  # an invalid call will stay in the content
            return os.path.commonprefix([text, content]), []
        if all(self.strict[x.name].admits(x.arguments) for x in calls if x.name in self.strict):
            return content, calls
        return text, []

    def _id_for(self, call: ToolCall) -> str:
        if self.parser == "kimi_k2":  # its template shows the id in place of the name
            return call.id
        if not self.style.has_mistral_ids:
            return f"call_{secrets.token_hex(12)}"
        # With the model's own id, the next turn's prompt holds the call as it was sampled.
        if _MISTRAL_ID.fullmatch(call.id) and call.id not in self._call_ids:
            return call.id
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    def read(self, text: str, finish: str | None, is_open: bool, has_grammar: bool) -> Delta:
        """Return the news in `text`, the output so far. With `is_open`, it begins as reasoning."""
        reasoning, content, calls = self._split(text, finish is not None, is_open, has_grammar)
        if not (self.streams_reasoning or content or calls or finish):
            reasoning = ""  # it comes whole, once it has ended
        first, new = len(self._call_ids), []
        for call in calls[first:]:
            new.append(replace(call, id=self._id_for(call)))
            self._call_ids.append(new[-1].id)
        texts = reasoning[self._reasoning_read :], content[self._content_read :]
        self._reasoning_read, self._content_read = len(reasoning), len(content)
        return Delta(*texts, new, first, "tool_calls" if calls and finish == "stop" else finish)


def call_entry(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def as_message(delta: Delta) -> dict[str, Any]:
    """Return the delta as a chat message, without the role."""
    message: dict[str, Any] = {
        "content": delta.content or (None if delta.calls or delta.reasoning else "")
    }
    if delta.reasoning:
        message["reasoning_content"] = delta.reasoning
    if delta.calls:
        message["tool_calls"] = [
            {"index": index} | call_entry(call.id, call.name, call.arguments)
            for index, call in enumerate(delta.calls, delta.first_call)
        ]
    return message
