"""Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from rollout.dialects.chat.call import ChatCall
from rollout.dialects.chat.dialect import (
    BlockDialect,
    Fields,
    ReplyBlock,
    function_tool,
    given,
    image_part,
    unsupported_kind,
    words_of,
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
from rollout.errors import InvalidInput, RolloutError
from rollout.protocol.sampling import Natural
from rollout.protocol.validation import convert

_REFUSED = ("container", "mcp_servers", "prefill")
# Claude Code begins its system prompt with this line, whose values change at every call.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_SIGNATURE = "unsigned"  # clients drop thinking that has none


class ImageSource(Struct):
    type: Literal["base64", "url"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class ContentBlock(Struct):
    """One struct for every type of block that is supported."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Fields = {}
    tool_use_id: str = ""
    content: "str | list[ContentBlock] | None" = None
    is_error: bool | None = None
    source: Any = None  # an image's, or that of a block which is refused


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class ClientTool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Fields | None = None
    strict: bool | None = None
    input_examples: list[Any] | None = None


class ToolUse(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Struct, frozen=True, forbid_unknown_fields=True):
    effort: str | None = None
    format: ResponseFormat | None = None


class ContextEdit(Struct):
    type: str
    keep: Any = None

    @property
    def changes_nothing(self) -> bool:
        return self.type.startswith("clear_thinking") and self.keep in ("all", {"type": "all"})


class ContextManagement(Struct, frozen=True, forbid_unknown_fields=True):
    edits: tuple[ContextEdit, ...] = ()


class MessagesBody(Struct, kw_only=True):
    messages: list[InputMessage]
    model: str = ""
    system: str | list[ContentBlock] = ""
    max_tokens: Natural | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: list[ClientTool] = []
    tool_choice: ToolUse = ToolUse()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat = ResponseFormat()  # the older place of `output_config.format`
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: Fields = {}
    stream: bool = False


def _text(content: str | list[ContentBlock] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    if other := next((block for block in content if block.type != "text"), None):
        raise unsupported_kind("content", other.type, "text, images, thinking and a client's tools")
    return "\n".join(block.text for block in content)


def _as_part(block: ContentBlock) -> Fields:
    if block.type != "image":
        return {"type": "text", "text": _text([block])}
    source = convert(block.source, ImageSource, "content.source")
    return image_part(source.url or f"data:{source.media_type};base64,{source.data}")


def _shown(content: str | list[ContentBlock] | None) -> str | list[Fields]:
    if isinstance(content, list) and any(block.type == "image" for block in content):
        return list(map(_as_part, content))
    return _text(content)


def _as_messages(message: InputMessage) -> Iterator[Fields]:
    if isinstance(blocks := message.content, str):
        yield {"role": message.role, "content": blocks}
    elif message.role == "assistant":
        calls = [call_entry(x.id, x.name, x.input) for x in blocks if x.type == "tool_use"]
        rest = (x for x in blocks if x.type not in ("tool_use", "thinking"))
        yield given(
            role="assistant",
            content="".join(_text([block]) for block in rest),
            reasoning_content="".join(block.thinking for block in blocks) or None,
            tool_calls=calls or None,
        )
    else:
        results = [block for block in blocks if block.type == "tool_result"]
        for each in results:
            about = given(tool_call_id=each.tool_use_id, is_error=each.is_error or None)
            yield {"role": "tool", "content": _shown(each.content)} | about
        if len(results) < len(blocks) or not blocks:
            others = [block for block in blocks if block.type != "tool_result"]
            yield {"role": message.role, "content": _shown(others)}


def _as_tool(tool: ClientTool) -> Fields:
    if tool.type not in (None, "custom"):
        raise unsupported_kind("tools", tool.type, "tools with an input_schema of their own")
    if tool.input_examples:
        raise InvalidInput("tools: input_examples is not supported; put them in the description")
    return function_tool(tool.name, tool.description, tool.input_schema)


def _as_choice(choice: ToolUse) -> ToolChoice:
    if choice.type == "tool":
        return Tool(Function(choice.name))
    return "required" if choice.type == "any" else choice.type


def _as_content(block: ReplyBlock) -> Fields:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = json.loads(block.text or "{}")
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}


class AnthropicMessages(BlockDialect):
    ID_PREFIX = "msg_"

    def read_call(self) -> ChatCall:
        body = convert_body(self._fields, MessagesBody, _REFUSED)
        if not all(edit.changes_nothing for edit in body.context_management.edits):
            raise InvalidInput(
                'context_management: only clear_thinking with keep "all" is supported'
            )
        instructions = _BILLING.sub("", _text(body.system))
        system = [{"role": "system", "content": instructions}] if instructions else []
        prompt = ChatPrompt(
            messages=system + [each for x in body.messages for each in _as_messages(x)],
            continue_final_message=True,
            tools=list(map(_as_tool, body.tools)),
            tool_choice=_as_choice(body.tool_choice),
            parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
            thinking=body.thinking,
            reasoning_effort=body.output_config.effort,
            chat_template_kwargs=body.chat_template_kwargs,
        )
        form = body.output_config.format or body.output_format
        sampling = {"max_new_tokens": body.max_tokens} | given(
            stop=body.stop_sequences or None,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=body.top_k,
            json_schema=form.as_json_schema("output_config.format"),
        )
        strict = tuple(tool.name for tool in body.tools if tool.strict)
        return ChatCall(prompt, sampling, body.model, body.stream, strict)

    @staticmethod
    def error(error: RolloutError) -> Fields:
        usual = "api_error" if error.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(error.status, usual)
        return {"type": "error", "error": {"type": kind, "message": words_of(error)}}

    def _stop(self) -> Fields:
        stop = self._usage.stop if self._usage and self._finish == "stop" else None
        reasons: dict[Any, Any] = {None: None, "tool_calls": "tool_use", "stop": "end_turn"}
        reason = "stop_sequence" if stop else reasons.get(self._finish, "max_tokens")
        return {"stop_reason": reason, "stop_sequence": stop}

    def _counts(self) -> Fields:
        assert self._usage is not None
        return {
            "input_tokens": self._usage.prompt - self._usage.cached,  # Anthropic counts them apart
            "cache_read_input_tokens": self._usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._usage.output,
        }

    def whole(self) -> Fields:
        return self._stop() | {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._fields.get("model", ""),
            "content": list(map(_as_content, self._blocks)),
            "usage": self._counts(),
        }

    def _began(self) -> Iterator[Fields]:
        yield {"type": "message_start", "message": self.whole()}

    def _opened(self, index: int) -> Iterator[Fields]:
        block = _as_content(self._blocks[index])
        block |= {"signature": ""} if "signature" in block else {}
        yield {"type": "content_block_start", "index": index, "content_block": block}

    def _grew(self, index: int, text: str) -> Iterator[Fields]:
        kind, key = {
            "reasoning": ("thinking_delta", "thinking"),
            "text": ("text_delta", "text"),
            "call": ("input_json_delta", "partial_json"),
        }[self._blocks[index].kind]
        yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: text}}

    def _closed(self, index: int) -> Iterator[Fields]:
        if self._blocks[index].kind == "reasoning":
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": index, "delta": signed}
        yield {"type": "content_block_stop", "index": index}

    def _ended(self) -> Iterator[Fields]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._counts()}
        yield {"type": "message_stop"}
