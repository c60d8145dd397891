"""`/generate`, whole and streamed, and Vertex AI's form of it."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response

from rollout.dialects.common import convert_body
from rollout.dialects.sglang.body import GenerateBody, VertexBody, from_vertex, to_call
from rollout.dialects.sglang.reply import Replies
from rollout.dialects.wire import Json
from rollout.errors import InvalidInput
from rollout.frontend.frontend import Frontend
from rollout.frontend.generation import Generation
from rollout.server.http import (
    EventStream,
    Ready,
    claim_of,
    endpoint_of,
    error_body,
    read_body,
    read_fields,
    reply_to,
    results_of,
)
from rollout.server.schemas import takes

router = APIRouter(tags=["generation"])

VERTEX_ROUTE = os.environ.get("AIP_PREDICT_ROUTE") or "/vertex_generate"


async def _start(
    request: Request, frontend: Frontend, body: GenerateBody
) -> tuple[Generation, Replies]:
    endpoint = endpoint_of(frontend)
    if body.input_embeds is None and isinstance(body.sampling_params, dict):
        call = to_call(body, endpoint)
    else:  # reading these can take long
        call = await asyncio.to_thread(to_call, body, endpoint)
    return await frontend.generate(call, claim_of(request)), Replies(body, call, endpoint)


async def _events(generation: Generation, replies: Replies) -> AsyncIterator[tuple[Any, int]]:
    async for result in generation.changes():
        event = replies.render(result)
        yield (event | {"index": result.index} if replies.is_list else event), result.size


async def _refusal(error: InvalidInput) -> AsyncIterator[tuple[Any, int]]:
    yield error_body(str(error), error.status), 0


@router.post("/generate", openapi_extra=takes(GenerateBody))
@router.put("/generate", include_in_schema=False)
async def generate(request: Request, frontend: Ready) -> Response:
    fields = await read_fields(request)
    try:
        body = convert_body(fields, GenerateBody)
        generation, replies = await _start(request, frontend, body)
    except InvalidInput as error:
        if fields.get("stream") is not True:
            raise
        return EventStream(_refusal(error), lambda: None)
    if body.stream:
        return EventStream(_events(generation, replies), generation.abandon)
    results = await results_of(generation, request)
    rendered = map(replies.render, results)
    return reply_to(results, rendered if replies.is_list else next(rendered))


@router.post(VERTEX_ROUTE, openapi_extra=takes(VertexBody))
async def vertex_generate(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, VertexBody)
    if not body.instances:
        return Json([])
    generation, replies = await _start(request, frontend, from_vertex(body))
    results = await results_of(generation, request)
    return reply_to(results, {"predictions": map(replies.render, results)})
