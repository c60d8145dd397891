"""`/v1/chat/completions`, with tools and reasoning."""

import asyncio
import contextlib
import json
import uuid
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from rollout.data.prompts import Messages, as_prompt
from rollout.errors import InvalidInput
from rollout.protocol.sampling import Natural
from rollout.protocol.settings import ReasoningParser, ToolParser
from rollout.protocol.validation import convert
from rollout.server.generate.agents import Tool
from rollout.server.generate.body import GenerateBody
from rollout.server.generate.limits import admit
from rollout.server.generate.openai import (
    CommonBody,
    finish_reason,
    finite,
    respond,
    sampling_params,
)
from rollout.server.http import Ready, read_fields
from rollout.server.schemas import takes
from rollout.text.parsers import ToolCall, as_calls, split_reasoning, split_tool_calls

router = APIRouter(tags=["OpenAI"])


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


def _for_template(messages: Any) -> Messages:
    """Templates take a call's arguments as an object, and OpenAI's clients send them as text."""
    for message in messages:
        for call in convert(
            message.get("tool_calls", []), list[dict[str, Any]], "messages.tool_calls"
        ):
            with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


def _moved(schema: Any, home: str) -> Any:
    """A schema whose references still hold once it lies at `home` inside another."""
    if isinstance(schema, list):
        return [_moved(each, home) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, home) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = home + target[1:]
    return moved


def _forcing_schema(body: ChatBody) -> str | None:
    """A demanded call is written as plain JSON under a grammar, whatever the model's style."""
    if body.tool_choice in ("none", "auto"):
        return None
    named = body.tool_choice.function.name if isinstance(body.tool_choice, Tool) else None
    if not (functions := [t.function for t in body.tools if named in (None, t.function.name)]):
        raise InvalidInput("tool_choice: it demands a tool that is not among the tools")
    calls, definitions = [], dict[str, Any]()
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
class _Choice:
    body: ChatBody
    tool_parser: ToolParser | Literal["json"] | None
    reasoning_parser: ReasoningParser | None
    is_thinking: bool  # the prompt ends inside the think tags
    text: str = ""
    sent: tuple[int, int, int] | None = None  # how much reasoning and content, and how many calls

    def _split(self, is_final: bool) -> tuple[str, str, list[ToolCall]]:
        reasoning, content, names = "", self.text, [tool.function.name for tool in self.body.tools]
        if self.reasoning_parser:
            reasoning, content = split_reasoning(
                content, self.reasoning_parser, is_final, self.is_thinking
            )
        if self.tool_parser is None:
            return reasoning, content, []
        if self.tool_parser != "json":
            return reasoning, *split_tool_calls(content, self.tool_parser, names, is_final)
        with contextlib.suppress(ValueError, RecursionError):
            if is_final and (calls := as_calls(json.loads(content), names)):
                return reasoning, "", calls
        return reasoning, content if is_final else "", []

    def render(self, reply: dict[str, Any]) -> dict[str, Any]:
        self.text, reason = self.text + reply["text"], finish_reason(reply)
        reasoning, content, calls = self._split(is_final=reason is not None)
        thought, said, called = self.sent or (0, 0, 0)
        message: dict[str, Any] = {} if self.sent else {"role": "assistant"}
        message["content"] = content[said:] or (None if calls or reasoning else "")
        if reasoning[thought:]:
            message["reasoning_content"] = reasoning[thought:]
        if calls[called:]:
            message["tool_calls"] = [
                {
                    "index": index,
                    "id": f"call_{uuid.uuid4().hex[:24]}",
                    "type": "function",
                    "function": call,
                }
                for index, call in enumerate(calls[called:], called)
            ]
        self.sent = len(reasoning), len(content), len(calls)
        return {
            "delta" if self.body.stream else "message": message,
            "logprobs": _logprobs(reply["meta_info"]) if self.body.logprobs else None,
            "finish_reason": "tool_calls" if calls and reason == "stop" else reason,
        }


def _logprobs(meta: dict[str, Any]) -> dict[str, Any]:
    def entry(logprob: float, _: int, text: str) -> dict[str, Any]:
        is_whole = "\ufffd" not in text
        return {
            "token": text,
            "logprob": finite(logprob),
            "bytes": list(text.encode()) if is_whole else None,
        }

    own = meta["output_token_logprobs"]
    tops = meta.get("output_top_logprobs") or [[]] * len(own)
    pairs = zip(own, tops, strict=True)
    return {"content": [entry(*x) | {"top_logprobs": [entry(*y) for y in top]} for x, top in pairs]}


@router.post("/v1/chat/completions", openapi_extra=takes(ChatBody))
async def chat_completions(request: Request, frontend: Ready) -> Response:
    body, settings = convert(fields := await read_fields(request), ChatBody), frontend.settings
    if (tokenizer := frontend.model.tokenizer) is None:
        raise InvalidInput("messages: the server was started with --skip-tokenizer-init")
    images: list[str] = []
    messages = _for_template(
        as_prompt(body.messages, "messages", images if frontend.model.spec.has_vision else None)
    )
    most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    params = sampling_params(fields, body, most)
    admit(frontend, GenerateBody(sampling_params=params, top_logprobs_num=body.top_logprobs))
    prompt = await asyncio.to_thread(
        tokenizer.encode_chat, messages, fields.get("tools"), body.chat_template_kwargs
    )

    tool_parser: ToolParser | Literal["json"] | None = None
    if schema := _forcing_schema(body):
        params["json_schema"], tool_parser = schema, "json"
    elif body.tools and body.tool_choice == "auto":
        if (tool_parser := settings.tool_call_parser) is None:
            raise InvalidInput(
                "tools: start the server with --tool-call-parser, or set tool_choice"
            )
        params.setdefault("skip_special_tokens", False)  # some models mark calls with one
    is_free = not any(params.get(key) for key in ("json_schema", "regex", "ebnf"))
    reasoning_parser = settings.reasoning_parser if body.separate_reasoning and is_free else None
    is_thinking = tokenizer.vocabulary.decode(prompt[-8:]).rstrip().endswith("<think>")
    translated = {
        "input_ids": prompt,
        "image_data": images,
        "sampling_params": params,
        "return_logprob": body.logprobs,
        "top_logprobs_num": body.top_logprobs,
        "return_text_in_logprobs": True,
    }
    return await respond(
        request,
        frontend,
        body,
        translated,
        "chat.completion",
        lambda _: _Choice(body, tool_parser, reasoning_parser, is_thinking),
    )
