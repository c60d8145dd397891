"""OpenAI's Responses API and Anthropic's Messages."""

from collections.abc import AsyncIterator, Iterator

from fastapi import APIRouter, Request, Response

from rollout.dialects.anthropic.messages import AnthropicMessages, MessagesBody
from rollout.dialects.chat.dialect import Dialect, Fields, Usage
from rollout.dialects.openai.responses import Responses, ResponsesBody
from rollout.dialects.wire import Json, named_event
from rollout.errors import RolloutError, Unavailable
from rollout.frontend.frontend import Frontend
from rollout.protocol.generation import GenerateCall, SampleResult
from rollout.server.generate.tokens import count_tokens
from rollout.server.http import (
    Ready,
    ServerSentEvents,
    claim_of,
    endpoint_of,
    read_fields,
    results_of,
)
from rollout.server.schemas import takes

router = APIRouter(tags=["agents"])
DIALECTS: dict[str, type[Dialect]] = {
    "/v1/responses": Responses,
    "/v1/messages": AnthropicMessages,
    "/v1/messages/count_tokens": AnthropicMessages,
}


async def _respond(request: Request, frontend: Frontend, dialect: Dialect) -> Response:
    chat = dialect.read_call()
    call, reader = chat.for_server(endpoint_of(frontend))
    generation = await frontend.generate(GenerateCall([call]), claim_of(request))

    def events(result: SampleResult) -> Iterator[Fields]:
        finish = result.latest.finish
        if finish and finish.type == "abort":  # these dialects have no such ending
            raise Unavailable("the reply was interrupted: send the request again")
        stop = finish.matched if finish and isinstance(finish.matched, str) else None
        counts = len(result.request.prompt), len(result.tokens), result.latest.cached_tokens
        return dialect.events(reader.read(result), Usage(*counts, stop))

    async def encoded() -> AsyncIterator[bytes]:
        try:
            async for result in generation.changes():
                yield b"".join(map(named_event, events(result)))
        except RolloutError as error:
            yield named_event({"type": "error", "message": str(error)} | dialect.error(error))

    if chat.is_streamed:
        return ServerSentEvents(encoded(), generation.abandon)
    list(events(*await results_of(generation, request)))
    return Json(dialect.whole())


@router.post("/v1/responses", openapi_extra=takes(ResponsesBody))
async def responses(request: Request, frontend: Ready) -> Response:
    return await _respond(request, frontend, Responses(await read_fields(request)))


@router.post("/v1/messages", openapi_extra=takes(MessagesBody))
async def messages(request: Request, frontend: Ready) -> Response:
    return await _respond(request, frontend, AnthropicMessages(await read_fields(request)))


@router.post("/v1/messages/count_tokens", openapi_extra=takes(MessagesBody))
async def messages_count_tokens(request: Request, frontend: Ready) -> Response:
    chat = AnthropicMessages(await read_fields(request)).read_call()
    return Json({"input_tokens": await count_tokens(frontend, chat.prompt)})
