"""OpenAI's Responses API."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from rollout.data.prompts import Messages
from rollout.dialects.chat.call import ChatCall
from rollout.dialects.chat.dialect import (
    BlockDialect,
    Fields,
    function_tool,
    given,
    image_part,
    unsupported_kind,
)
from rollout.dialects.chat.prompt import (
    ChatPrompt,
    Function,
    ResponseFormat,
    Thinking,
    Tool,
    ToolChoice,
)
from rollout.dialects.chat.reading import call_entry
from rollout.dialects.common import convert_body
from rollout.errors import InvalidInput
from rollout.protocol.sampling import Natural

_REFUSED = (
    *("background", "conversation", "prompt", "context_management", "moderation"),
    *("top_logprobs", "max_tool_calls"),
)
_TEXTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_STREAMED_AS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ItemPart(Struct):
    type: str
    text: str = ""
    image_url: str | None = None


class InputItem(Struct):
    """One struct for every type of item that is supported."""

    type: str = "message"
    role: Literal["user", "assistant", "system", "developer", ""] = ""
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: str | list[ItemPart] | None = None


class FunctionTool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Fields | None = None
    strict: bool | None = None


class TextConfig(Struct, frozen=True):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesBody(Struct, kw_only=True):
    input: str | list[InputItem]
    model: str = ""
    instructions: str = ""
    previous_response_id: str | None = None
    max_output_tokens: Natural | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: list[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: Thinking | None = None
    text: TextConfig = TextConfig()
    truncation: Literal["disabled"] = "disabled"
    include: list[Literal["reasoning.encrypted_content"]] = []  # reasoning always comes as text
    chat_template_kwargs: Fields = {}
    stream: bool = False


def _text(content: str | list[ItemPart] | None, separator: str = "\n") -> str:
    if not isinstance(content, list):
        return content or ""
    if other := next((part for part in content if part.type not in _TEXTS), None):
        raise unsupported_kind("input", other.type, "text, and images with an image_url")
    return separator.join(part.text for part in content)


def _shown(content: str | list[ItemPart] | None) -> str | list[Fields]:
    if not isinstance(content, list) or not any(part.image_url for part in content):
        return _text(content)
    return [
        image_part(part.image_url) if part.image_url else {"type": "text", "text": _text([part])}
        for part in content
    ]


def _as_reply(items: list[InputItem]) -> Fields:
    calls = [call_entry(x.call_id, x.name, x.arguments) for x in items if x.type == "function_call"]
    thoughts = (_text(x.content or x.summary, "") for x in items if x.type == "reasoning")
    return given(
        role="assistant",
        content="".join(_text(x.content, "") for x in items if x.type == "message"),
        reasoning_content="".join(thoughts) or None,
        tool_calls=calls or None,
    )


def _as_message(item: InputItem) -> Fields:
    if item.type == "function_call_output":
        return {"role": "tool", "tool_call_id": item.call_id, "content": _shown(item.output)}
    if item.type != "message" or not item.role:
        raise unsupported_kind("input", item.type, "messages with a role, reasoning and functions")
    return {"role": item.role, "content": _shown(item.content)}


def _as_messages(items: str | list[InputItem]) -> Messages:
    """Convert the input to messages. The model's adjacent items become one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]

    def is_reply(item: InputItem) -> bool:
        is_said = (item.type, item.role) == ("message", "assistant")
        return is_said or item.type in ("reasoning", "function_call")

    messages = []
    for are_reply, adjacent in itertools.groupby(items, is_reply):
        own = list(adjacent)
        messages += [_as_reply(own)] if are_reply else list(map(_as_message, own))
    return messages


def _as_tool(tool: FunctionTool) -> Fields:
    if tool.type != "function":
        raise unsupported_kind("tools", tool.type, "function")
    return function_tool(tool.name, tool.description, tool.parameters)


def _as_choice(choice: Literal["auto", "none", "required"] | FunctionTool) -> ToolChoice:
    if isinstance(choice, str):
        return choice
    return Tool(Function(_as_tool(choice)["function"]["name"]))


class Responses(BlockDialect):
    ID_PREFIX = "resp_"

    def __init__(self, fields: Fields, stored: dict[str, Messages] | None = None) -> None:
        """`stored` maps the id of each earlier response to the history up to its end."""
        super().__init__(fields)
        self._stored = stored or {}
        self._created = int(time.time())
        self._numbers = itertools.count()
        self.history: Messages = []  # without the instructions, which a later call does not inherit

    def read_call(self) -> ChatCall:
        body = convert_body(self._fields, ResponsesBody, _REFUSED)
        if (earlier := body.previous_response_id) and earlier not in self._stored:
            raise InvalidInput("previous_response_id: it is not stored, so send the whole input")
        self.history = self._stored.get(earlier or "", []) + _as_messages(body.input)
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        prompt = ChatPrompt(
            messages=system + self.history,
            tools=list(map(_as_tool, body.tools)),
            tool_choice=_as_choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning=body.reasoning,
            chat_template_kwargs=body.chat_template_kwargs,
        )
        sampling = {"max_new_tokens": body.max_output_tokens} | given(
            temperature=body.temperature,
            top_p=body.top_p,
            json_schema=body.text.format and body.text.format.as_json_schema("text.format"),
        )
        strict = tuple(tool.name for tool in body.tools if tool.strict)
        return ChatCall(prompt, sampling, body.model, body.stream, strict)

    def _part(self, index: int) -> Fields:
        if (block := self._blocks[index]).kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}

    def _item(self, index: int, is_done: bool = True) -> Fields:
        block, content = self._blocks[index], [self._part(index)] * is_done
        item = {"id": f"{self.id}_{index}", "status": "completed" if is_done else "in_progress"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
        return item | {"type": "function_call"} | call

    def whole(self) -> Fields:
        usage = self._usage
        assert usage is not None
        is_cut = self._finish not in (None, "stop", "tool_calls")
        echoed: Fields = {"model": "", "tools": [], "tool_choice": "auto", "instructions": None}
        echoed |= {"parallel_tool_calls": True, "previous_response_id": None, "metadata": {}}
        return {name: self._fields.get(name, usual) for name, usual in echoed.items()} | {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "status": "incomplete" if is_cut else "completed" if self._finish else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": list(map(self._item, range(len(self._blocks)))),
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.prompt + usage.output,
            },
        }

    def _event(self, kind: str, **fields: Any) -> Fields:
        return {"type": kind, "sequence_number": next(self._numbers)} | fields

    def _about(self, index: int, kind: str, **fields: Any) -> Fields:
        place = {"item_id": f"{self.id}_{index}", "output_index": index}
        place |= {} if self._blocks[index].kind == "call" else {"content_index": 0}
        return self._event(kind, **place, **fields)

    def _began(self) -> Iterator[Fields]:
        for kind in ("response.created", "response.in_progress"):
            yield self._event(kind, response=self.whole())

    def _opened(self, index: int) -> Iterator[Fields]:
        item = self._item(index, is_done=False)
        yield self._event("response.output_item.added", output_index=index, item=item)
        if self._blocks[index].kind != "call":
            yield self._about(index, "response.content_part.added", part=self._part(index))

    def _grew(self, index: int, text: str) -> Iterator[Fields]:
        kind = _STREAMED_AS[self._blocks[index].kind]
        yield self._about(index, f"{kind}.delta", delta=text, logprobs=[])

    def _closed(self, index: int) -> Iterator[Fields]:
        block = self._blocks[index]
        kind = f"{_STREAMED_AS[block.kind]}.done"
        if block.kind == "call":
            yield self._about(index, kind, name=block.call.name, arguments=block.text)
        else:
            yield self._about(index, kind, text=block.text, logprobs=[])
            yield self._about(index, "response.content_part.done", part=self._part(index))
        yield self._event("response.output_item.done", output_index=index, item=self._item(index))

    def _ended(self) -> Iterator[Fields]:
        response = self.whole()
        yield self._event(f"response.{response['status']}", response=response)
