"""What all routes share: JSON through msgspec, errors, and clients that go away."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollout.dialects import lazy_json, wire
from rollout.dialects.common import Endpoint
from rollout.dialects.wire import Json, while_connected
from rollout.errors import InvalidInput, RolloutError
from rollout.frontend.budget import SMALL_BODY_BYTES, Claim, MemoryBudget, parsed_bytes
from rollout.frontend.frontend import Frontend
from rollout.frontend.generation import Generation
from rollout.protocol.generation import SampleResult
from rollout.protocol.validation import convert, refuse_fields

INLINE_BYTES = 2**19  # a larger reply or event is written off the event loop, while it is sent
BODY_SILENCE_SECONDS = 120  # after which a half-sent body gives its memory back

Kind = TypeVar("Kind")


async def _ready_frontend(request: Request) -> Frontend:
    frontend: Frontend = request.app.state.frontend
    frontend.require_ready()
    return frontend


Ready = Annotated[Frontend, Depends(_ready_frontend)]


def endpoint_of(frontend: Frontend) -> Endpoint:
    model = frontend.model
    return Endpoint(
        frontend.settings,
        model.spec,
        frontend.vocabulary,
        frontend.adapters.names,
        model.sampling_defaults,
        frontend.started.numerics,
    )


def error_body(message: str, status: int) -> dict[str, Any]:
    """One body for every failure, with the keys that clients read on any of SGLang's routes."""
    return {"success": False, "message": message, "error": {"message": message, "code": status}}


def success(message: str, **more: Any) -> Json:
    return Json({"success": True, "message": message, **more})


def refuse_routes(router: APIRouter, advice_by_route: dict[str, str]) -> None:
    """Clients take a 404 for an older server, and may then go on without the call."""

    def refusing(advice: str) -> Callable[[Request], Awaitable[Response]]:
        async def refuse(request: Request) -> Response:
            raise InvalidInput(f"{request.url.path[:200]} is not supported: {advice}")

        return refuse

    for route, advice in advice_by_route.items():
        router.add_api_route(route, refusing(advice), methods=["POST"], include_in_schema=False)


def with_claims(app: ASGIApp, budget: MemoryBudget) -> ASGIApp:
    """Middleware that gives each call a claim on the budget, until its reply has been sent."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        claim = scope["claim"] = Claim(budget)

        async def counting(message: Message) -> None:
            claim.end_tokenising()  # nobody may wait for a slow reader
            size = len(message.get("body", b""))
            if size > SMALL_BODY_BYTES and not message.get("more_body"):
                # uvicorn buffers a message whole, and waits for the reader only before the next.
                claim.note(size)
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}
            await send(message)

        with contextlib.closing(claim):
            await app(scope, receive, counting)

    return call


def claim_of(request: Request) -> Claim:
    return request.scope["claim"]


async def _read_counted(request: Request, claim: Claim) -> bytes:
    """Bytes count as they arrive, so that a body which is only declared keeps nobody out."""
    most = request.app.state.frontend.settings.max_body_bytes
    pieces, size = [], 0
    try:
        async with asyncio.timeout(BODY_SILENCE_SECONDS) as deadline:
            async for piece in wire.bounded_body(request, most, "--max-body-bytes"):
                if (size := size + len(piece)) > SMALL_BODY_BYTES:
                    claim.admit(len(piece))
                pieces.append(piece)
                deadline.reschedule(asyncio.get_running_loop().time() + BODY_SILENCE_SECONDS)
    except TimeoutError:
        raise InvalidInput(f"the body stopped for {BODY_SILENCE_SECONDS} seconds") from None
    return b"".join(pieces)


async def read_fields(request: Request) -> dict[str, Any]:
    body = await _read_counted(request, claim := claim_of(request))
    if len(body) > SMALL_BODY_BYTES:
        await claim.begin_tokenising(len(body))
        claim.admit(parsed_bytes(body))
    else:
        claim.note(parsed_bytes(body))
    return wire.parse_fields(body)


async def read_body(request: Request, kind: type[Kind], refused: tuple[str, ...] = ()) -> Kind:
    refuse_fields(fields := await read_fields(request), refused)
    return convert(fields, kind)


async def results_of(generation: Generation, request: Request) -> list[SampleResult]:
    """The finished samples. If the client leaves first, they are ended."""
    try:
        return await while_connected(request.receive, generation.finished())
    finally:
        generation.abandon()


async def _in_pieces(value: Any) -> AsyncIterator[bytes]:
    pieces = lazy_json.pieces(value)
    while piece := await asyncio.to_thread(next, pieces, b""):
        yield piece


class _Stream(StreamingResponse):
    """It notices a lost client also while there is nothing to send."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(ClientDisconnect):
            await while_connected(receive, self.stream_response(send))


def reply_to(results: list[SampleResult], content: Any) -> Response:
    """`content` is lazy JSON. Nothing in it may fail, since its status is sent first."""
    if sum(result.size for result in results) <= INLINE_BYTES:
        return Json(content)
    return _Stream(_in_pieces(content), media_type=Json.media_type)


class ServerSentEvents(_Stream):
    def __init__(self, encoded: AsyncIterator[bytes], on_end: Callable[[], None]) -> None:
        super().__init__(encoded, media_type="text/event-stream")
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._on_end()


class EventStream(ServerSentEvents):
    """Server-sent JSON events, of which an error is the last. Each comes with its largest size."""

    def __init__(self, events: AsyncIterator[tuple[Any, int]], on_end: Callable[[], None]) -> None:
        async def encoded() -> AsyncIterator[bytes]:
            try:
                async for event, size in events:
                    if size <= INLINE_BYTES:
                        yield wire.event(event)
                        await asyncio.sleep(0)  # many samples may have news at once
                        continue
                    yield b"data: "
                    async for piece in _in_pieces(event):
                        yield wire.on_one_line(piece)
                    yield b"\n\n"
            except RolloutError as error:
                yield wire.event(error_body(str(error), error.status))
            yield wire.LAST_EVENT

        super().__init__(encoded(), on_end)
