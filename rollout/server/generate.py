"""`/generate`, whole and streamed."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response

from rollout.errors import Conflict, InvalidInput, RolloutError
from rollout.frontend.frontend import Frontend
from rollout.frontend.requests import LiveRequest, Submission
from rollout.server.generate_body import (
    build_requests,
    read_generate_body,
    wants_logprobs,
)
from rollout.server.generate_reply import Reply
from rollout.server.http import EventStream, Json, Ready, error_body, read_fields, while_connected

router = APIRouter(tags=["generation"])

INLINE_CHARACTERS = 4096  # longer texts and batches are tokenised off the event loop


@router.post("/generate")
@router.put("/generate", include_in_schema=False)
async def generate(request: Request, frontend: Ready) -> Response:
    fields = await read_fields(request)
    try:
        body = read_generate_body(fields)
        if body.server_id not in (None, frontend.id):
            raise Conflict("server_id: this server has restarted, and may hold other weights")
        if isinstance(body.text, list) or len(body.text or "") > INLINE_CHARACTERS:
            lives, is_list = await asyncio.to_thread(build_requests, body, frontend.intake)
        else:
            lives, is_list = build_requests(body, frontend.intake)
        if body.return_text_in_logprobs and frontend.vocabulary is None:
            raise InvalidInput("return_text_in_logprobs: the server has no tokenizer")
        submission = frontend.requests.submit(lives)
    except InvalidInput as error:
        if fields.get("stream") is not True:
            raise
        return EventStream(_refusal(error), lambda: None)

    replies = {
        live: Reply(live, body, frontend.vocabulary, wants_logprobs(body, index, len(lives)))
        for index, live in enumerate(lives)
    }
    if body.stream:
        events = _events(frontend, submission, replies, is_list)
        return EventStream(events, lambda: frontend.requests.abandon(submission))
    try:
        await while_connected(request.receive, submission.finished())
    finally:
        frontend.requests.abandon(submission)
    rendered = [reply.render() for reply in replies.values()]
    return Json(rendered if is_list else rendered[0])


async def _refusal(error: RolloutError) -> AsyncIterator[dict[str, Any]]:
    yield error_body(str(error), error.status)


async def _events(
    frontend: Frontend, submission: Submission, replies: dict[LiveRequest, Reply], is_list: bool
) -> AsyncIterator[dict[str, Any]]:
    indices = {live: index for index, live in enumerate(replies)}
    try:
        async for live in submission.changes():
            event = replies[live].render(only_new=frontend.settings.incremental_streaming_output)
            yield event | {"index": indices[live]} if is_list else event
    except RolloutError as error:
        yield error_body(str(error), error.status)
