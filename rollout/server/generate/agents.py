"""Routes around generation for agents: sessions, tool calls and reasoning."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from rollout.dialects.chat.prompt import Tool
from rollout.dialects.wire import Json
from rollout.errors import InvalidInput
from rollout.protocol.settings import ReasoningParser, Seconds, ToolParser
from rollout.server.http import Ready, read_body
from rollout.server.schemas import takes
from rollout.text.parsers import split_reasoning, split_tool_calls

router = APIRouter(tags=["agents"])


class OpenSessionBody(Struct):
    session_id: Annotated[str, Meta(max_length=256)] | None = None
    timeout: Seconds = 3600.0
    streaming: bool = False


class CloseSessionBody(Struct):
    session_id: str


class ParseCallsBody(Struct):
    text: str
    tools: list[Tool] = []
    tool_call_parser: ToolParser | None = None


class SeparateReasoningBody(Struct):
    text: str
    reasoning_parser: ReasoningParser | None = None
    return_blocks: bool = False


@router.post("/open_session", openapi_extra=takes(OpenSessionBody))
async def open_session(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, OpenSessionBody)
    return Json(frontend.sessions.open(body.session_id, body.timeout, body.streaming))


@router.post("/close_session", openapi_extra=takes(CloseSessionBody))
async def close_session(request: Request, frontend: Ready) -> Response:
    frontend.sessions.close((await read_body(request, CloseSessionBody)).session_id)
    return Response()


@router.post("/parse_function_call", openapi_extra=takes(ParseCallsBody))
async def parse_function_call(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, ParseCallsBody)
    if (parser := body.tool_call_parser or frontend.settings.tool_call_parser) is None:
        raise InvalidInput("tool_call_parser: name one here or with --tool-call-parser")
    names = [tool.function.name for tool in body.tools]
    schemas = {tool.function.name: tool.function.parameters for tool in body.tools}
    text, calls = split_tool_calls(body.text, parser, schemas)
    found = [
        {"tool_index": names.index(c.name), "name": c.name, "parameters": c.arguments}
        for c in calls
    ]
    return Json({"normal_text": text, "calls": found})


@router.post("/separate_reasoning", openapi_extra=takes(SeparateReasoningBody))
async def separate_reasoning(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, SeparateReasoningBody)
    if body.return_blocks:
        raise InvalidInput("return_blocks is not supported")
    parser = body.reasoning_parser or frontend.settings.reasoning_parser or "qwen3"
    reasoning, text = split_reasoning(
        body.text, parser, tool_parser=frontend.settings.tool_call_parser
    )
    return Json({"reasoning_text": reasoning, "text": text})
