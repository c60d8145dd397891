"""HTTP as a server and an episode's address both speak it: bodies, events and lost clients."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, TypeVar

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive

from rollout.dialects import lazy_json
from rollout.errors import InvalidInput, TooLarge
from rollout.protocol.validation import parse_json, without_nulls
from rollout.runtime.system import allow_many_connections

Kind = TypeVar("Kind")

BACKLOG = 8192  # trainers open thousands of connections at once
KEEP_ALIVE_SECONDS = 600  # above clients' own, so that they never send on one that we just closed
LAST_EVENT = b"data: [DONE]\n\n"  # of a stream whose events have no names


def listen(host: str, port: int) -> socket.socket:
    allow_many_connections()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family, backlog=BACKLOG)
    except (OSError, TypeError, OverflowError) as error:
        raise InvalidInput(f"cannot listen on {host!r} port {port}: {error}") from None


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, last_replies_seconds: int = 1) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_level="warning",
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=last_replies_seconds,
            log_config=None,
            access_log=False,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the caller's: waiting requests must be answered before uvicorn can stop


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return lazy_json.encode(content)


async def bounded_body(request: Request, most: int, flag: str) -> AsyncIterator[bytes]:
    """The body's pieces. One that declares too many bytes is refused before any is read."""
    size = 0
    if int(request.headers.get("content-length", 0)) <= most:
        async for piece in request.stream():
            if (size := size + len(piece)) > most:
                break
            yield piece
        else:
            return
    raise TooLarge(f"the body is above the limit of {most} bytes ({flag})")


async def fields_of(request: Request, most: int) -> dict[str, Any]:
    pieces = bounded_body(request, most, "--max-body-bytes")
    return parse_fields(b"".join([piece async for piece in pieces]))


def parse_fields(body: bytes) -> dict[str, Any]:
    """The body's JSON object. No body is an empty object, and null is a field's default."""
    fields = parse_json(body, "the body") if body.strip() else None
    if not isinstance(fields, dict | None):
        raise InvalidInput("the body must be a JSON object")
    return without_nulls(fields or {})


async def while_connected(receive: Receive, work: Coroutine[Any, Any, Kind]) -> Kind:
    """Run `work`, but cancel it if the client leaves. The body must have been read."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(disconnect())
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


def on_one_line(text: bytes) -> bytes:
    # JSON may hold these as they are, but httpx and `str.splitlines` end a line at each.
    for character in "\x85\u2028\u2029":
        text = text.replace(character.encode(), b"\\u%04x" % ord(character))
    return text


def event(value: Any) -> bytes:
    return b"data: " + on_one_line(lazy_json.encode(value)) + b"\n\n"


def named_event(value: dict[str, Any]) -> bytes:
    return b"event: %s\n%s" % (value["type"].encode(), event(value))
