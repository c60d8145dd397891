"""OpenAI's routes for chat completions and plain completions, and vLLM's for token ids."""

from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response

from rollout.dialects.chat.prompt import ChatPrompt
from rollout.dialects.openai import chat
from rollout.dialects.openai import completions as plain
from rollout.dialects.openai.common import Completion
from rollout.dialects.vllm import tokens
from rollout.frontend.frontend import Frontend
from rollout.protocol.generation import GenerateCall
from rollout.server.http import (
    EventStream,
    Ready,
    claim_of,
    endpoint_of,
    read_fields,
    reply_to,
    results_of,
)
from rollout.server.schemas import takes

router = APIRouter(tags=["OpenAI"])


async def _respond(
    request: Request, frontend: Frontend, call: GenerateCall, completion: Completion
) -> Response:
    generation = await frontend.generate(call, claim_of(request))

    async def chunks() -> AsyncIterator[tuple[Any, int]]:
        async for result in generation.changes():
            yield completion.chunk(result), result.size
        for chunk in completion.last_chunks():
            yield chunk, 0

    if completion.is_streamed:
        return EventStream(chunks(), generation.abandon)
    results = await results_of(generation, request)
    return reply_to(results, completion.whole(results))


@router.post("/v1/chat/completions", openapi_extra=takes(chat.ChatBody, ChatPrompt))
async def chat_completions(request: Request, frontend: Ready) -> Response:
    translated = chat.translate(await read_fields(request), endpoint_of(frontend))
    return await _respond(request, frontend, *translated)


@router.post("/v1/completions", openapi_extra=takes(plain.CompletionBody))
async def completions(request: Request, frontend: Ready) -> Response:
    translated = plain.translate(await read_fields(request), endpoint_of(frontend))
    return await _respond(request, frontend, *translated)


@router.post("/inference/v1/generate", openapi_extra=takes(tokens.TokensBody))
async def generate_tokens(request: Request, frontend: Ready) -> Response:
    translated = tokens.translate(await read_fields(request), endpoint_of(frontend))
    return await _respond(request, frontend, *translated)
