"""`/v1/chat/completions`, with tools and reasoning."""

import contextlib
import json
import re
import secrets
import string
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from rollout.data.prompts import Messages
from rollout.dialects.common import Endpoint
from rollout.dialects.openai.common import (
    CommonBody,
    Completion,
    finish_reason,
    finite,
    sampling_fields,
    to_call,
)
from rollout.errors import InvalidInput
from rollout.protocol.generation import (
    FLOAT_BYTES,
    TEXT_BYTES,
    Chat,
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


class Function(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Struct):
    function: Function


class ChatBody(CommonBody, kw_only=True):
    messages: Messages
    max_completion_tokens: Natural | None = None
    logprobs: bool = False
    top_logprobs: Natural = 0
    tools: list[Tool] = []  # noqa: RUF012
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    separate_reasoning: bool = True


def _moved(schema: Any, home: str) -> Any:
    """Rewrite a JSON schema's `$ref`s for its new place, `home`, inside a larger schema."""
    if isinstance(schema, list):
        return [_moved(each, home) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, home) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = home + target[1:]
    return moved


def _forcing_schema(body: ChatBody) -> str | None:
    """If `tool_choice` demands a call, the JSON schema that makes the model write one."""
    if body.tool_choice in ("none", "auto"):
        return None
    named = body.tool_choice.function.name if isinstance(body.tool_choice, Tool) else None
    if not (functions := [t.function for t in body.tools if named in (None, t.function.name)]):
        raise InvalidInput("tool_choice: it demands a tool that is not among the tools")
    calls = []
    definitions = dict[str, Any]()
    for index, function in enumerate(functions):
        home = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = {"type": "object"} | _moved(function.parameters or {}, home)
        properties = {"name": {"const": function.name}, "arguments": {"$ref": home}}
        calls.append(
            {
                "type": "object",
                "properties": properties,
                "required": list(properties),
                "additionalProperties": False,
            }
        )
    most = {} if body.parallel_tool_calls and not named else {"maxItems": 1}
    return json.dumps(
        {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions} | most
    )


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
        names = [tool.function.name for tool in self.body.tools]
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
        return {
            "delta" if self.body.stream else "message": message,
            "logprobs": self._logprobs(result.new_tokens) if self.body.logprobs else None,
            "finish_reason": "tool_calls" if calls and reason == "stop" else reason,
        }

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
    sampling = sampling_fields(fields, body, most)
    endpoint.check_batch(1, body.top_logprobs)

    tool_parser: ToolParser | Literal["json"] | None = None
    if schema := _forcing_schema(body):
        sampling["json_schema"] = schema
        tool_parser = "json"
    elif body.tools and body.tool_choice == "auto":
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

    # The template gets the tools as they were sent, with the keys that `Tool` leaves out.
    chat = Chat(body.messages, fields.get("tools", []), body.chat_template_kwargs)
    logprobs = Logprobs(top=body.top_logprobs if body.logprobs else 0)
    choices = _ChatChoices(body, vocabulary, tool_parser, settings.reasoning_parser, is_mistral)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    form = ReplyForm((_ENTRY_BYTES + len('"top_logprobs":[],')) * body.logprobs, _ENTRY_BYTES)
    call = to_call(body, sampling, [chat], logprobs, form, endpoint)
    return call, Completion(body, kind, choices.render, endpoint)
