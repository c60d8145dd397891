"""OpenAI's routes for chat completions and plain completions."""

from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response

from rollout.dialects.openai import chat
from rollout.dialects.openai import completions as plain
from rollout.dialects.openai.common import Completion
from rollout.frontend.frontend import Frontend
from rollout.protocol.generation import GenerateCall
from rollout.server.http import EventStream, Json, Ready, endpoint_of, read_fields, results_of
from rollout.server.schemas import takes

router = APIRouter(tags=["OpenAI"])


async def _respond(
    request: Request, frontend: Frontend, call: GenerateCall, completion: Completion
) -> Response:
    generation = await frontend.generate(call)

    async def chunks() -> AsyncIterator[dict[str, Any]]:
        async for result in generation.changes():
            yield completion.chunk(result)
        for chunk in completion.last_chunks():
            yield chunk

    if completion.is_streamed:
        return EventStream(chunks(), generation.abandon)
    return Json(completion.whole(await results_of(generation, request)))


@router.post("/v1/chat/completions", openapi_extra=takes(chat.ChatBody))
async def chat_completions(request: Request, frontend: Ready) -> Response:
    translated = chat.translate(await read_fields(request), endpoint_of(frontend))
    return await _respond(request, frontend, *translated)


@router.post("/v1/completions", openapi_extra=takes(plain.CompletionBody))
async def completions(request: Request, frontend: Ready) -> Response:
    translated = plain.translate(await read_fields(request), endpoint_of(frontend))
    return await _respond(request, frontend, *translated)
