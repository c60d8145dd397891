"""`/generate`, whole and streamed. Every other route that generates goes through `Generation`."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Annotated, Any, Self

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct
from starlette.types import Receive

from rollout.errors import Conflict, InvalidInput, RolloutError
from rollout.frontend.frontend import Frontend
from rollout.frontend.requests import Submission
from rollout.protocol.validation import without_nulls
from rollout.server.generate.body import (
    GenerateBody,
    build_requests,
    read_generate_body,
    wants_logprobs,
)
from rollout.server.generate.inputs import resolve_inputs
from rollout.server.generate.limits import admit
from rollout.server.generate.reply import Reply
from rollout.server.http import (
    EventStream,
    Json,
    Ready,
    error_body,
    read_body,
    read_fields,
    while_connected,
)
from rollout.server.schemas import takes

router = APIRouter(tags=["generation"])

INLINE_CHARACTERS = 4096  # longer texts and batches are tokenised off the event loop


class Generation:
    """The samples of one call. Its caller must await `finished`, or else call `abandon`."""

    def __init__(
        self, frontend: Frontend, body: GenerateBody, submission: Submission, is_list: bool
    ) -> None:
        self.requests, self.is_list = submission.requests, is_list
        self._frontend, self._submission = frontend, submission
        total = len(self.requests)
        self._replies = {
            live: (
                index,
                Reply(
                    live,
                    body,
                    frontend.vocabulary,
                    frontend.model.spec.hidden_size,
                    wants_logprobs(body, index, total),
                ),
            )
            for index, live in enumerate(self.requests)
        }

    @classmethod
    async def start(cls, frontend: Frontend, body: GenerateBody) -> Self:
        if body.server_id not in (None, frontend.id):
            raise Conflict("server_id: this server has restarted, and may hold other weights")
        if body.return_text_in_logprobs and frontend.vocabulary is None:
            raise InvalidInput("return_text_in_logprobs: the server has no tokenizer")
        admit(frontend, body)
        body, additions = await resolve_inputs(frontend, body)
        history = frontend.sessions.history(body.session_params) if body.session_params else []
        if isinstance(body.text, list) or len(body.text or "") > INLINE_CHARACTERS:
            lives, is_list = await asyncio.to_thread(
                build_requests, body, frontend.intake, history, additions
            )
        else:
            lives, is_list = build_requests(body, frontend.intake, history, additions)
        submission = await frontend.submit(lives, is_bounded=True)
        if body.session_params:
            frontend.sessions.record(body.session_params, lives)
        return cls(frontend, body, submission, is_list)

    def abandon(self) -> None:
        self._frontend.requests.abandon(self._submission)

    async def finished(self, receive: Receive) -> list[dict[str, Any]]:
        try:
            await while_connected(receive, self._submission.finished())
        finally:
            self.abandon()
        return [reply.render() for _, reply in self._replies.values()]

    async def changes(self, only_new: bool) -> AsyncIterator[tuple[int, dict[str, Any]]]:
        async for live in self._submission.changes():
            index, reply = self._replies[live]
            yield index, reply.render(only_new)


@router.post("/generate", openapi_extra=takes(GenerateBody))
@router.put("/generate", include_in_schema=False)
async def generate(request: Request, frontend: Ready) -> Response:
    fields = await read_fields(request)
    try:
        generation = await Generation.start(frontend, body := read_generate_body(fields))
    except InvalidInput as error:
        if fields.get("stream") is not True:
            raise
        return EventStream(_refusal(error), lambda: None)
    if body.stream:
        only_new = frontend.settings.incremental_streaming_output
        return EventStream(_events(generation, only_new), generation.abandon)
    replies = await generation.finished(request.receive)
    return Json(replies if generation.is_list else replies[0])


async def _refusal(error: RolloutError) -> AsyncIterator[dict[str, Any]]:
    yield error_body(str(error), error.status)


async def _events(generation: Generation, only_new: bool) -> AsyncIterator[dict[str, Any]]:
    try:
        async for index, event in generation.changes(only_new):
            yield event | {"index": index} if generation.is_list else event
    except RolloutError as error:
        yield error_body(str(error), error.status)


class VertexBody(Struct):
    instances: list[Annotated[dict[str, Any], Meta(description="text or input_ids")]]
    parameters: Annotated[dict[str, Any], Meta(description="other fields of /generate")] = {}


@router.post(
    os.environ.get("AIP_PREDICT_ROUTE") or "/vertex_generate", openapi_extra=takes(VertexBody)
)
async def vertex_generate(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, VertexBody)
    if not body.instances:
        return Json([])
    key = "text" if body.instances[0].get("text") is not None else "input_ids"
    fields = {key: [instance.get(key) for instance in body.instances], "stream": False}
    translated = read_generate_body(without_nulls(body.parameters) | fields)
    generation = await Generation.start(frontend, translated)
    return Json({"predictions": await generation.finished(request.receive)})
