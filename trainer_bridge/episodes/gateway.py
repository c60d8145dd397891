"""One port for all of a stream's episodes. Each has a secret path, which dies with it.

An environment's calls all have one path, and name a session in a header. verifiers would keep a
client for each distinct URL until the run ends.
"""

import asyncio
import contextlib
import ipaddress
import secrets
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rollout.dialects import wire
from rollout.dialects.anthropic.messages import AnthropicMessages
from rollout.dialects.chat.dialect import Dialect, Fields
from rollout.dialects.openai.plain_chat import ChatCompletions
from rollout.dialects.openai.responses import Responses
from rollout.errors import InvalidInput, RolloutError
from trainer_bridge.episodes.address import Address

SESSIONS, SESSION_HEADER = "sessions", "x-session-id"
_COUNT, _MODELS = "v1/messages/count_tokens", "v1/models"
_DIALECTS: dict[str, type[Dialect]] = {
    "v1/chat/completions": ChatCompletions,
    "v1/responses": Responses,
    "v1/messages": AnthropicMessages,
    _COUNT: AnthropicMessages,
}


class _NoSuchAddress(RolloutError):
    status = 404


_ENDED = "no episode has this address: it may have ended"


@dataclass
class _OpenAddress:
    address: Address
    calls: set[asyncio.Task[Response]] = field(default_factory=set)
    sessions: list[str] = field(default_factory=list)


async def _reply(request: Request, route: str, address: Address, session: str) -> Response:
    info = await address.info()
    if (request.method, route) == ("GET", _MODELS):
        model = {"id": info["served_model_name"], "object": "model", "created": 0}
        return wire.Json({"object": "list", "data": [model | {"owned_by": "rollout"}]})
    if request.method != "POST" or route not in _DIALECTS:
        raise _NoSuchAddress(f"an episode's address takes POST to {', '.join(_DIALECTS)}")
    fields: Fields = await wire.fields_of(request, info["max_body_bytes"])
    kind = _DIALECTS[route]
    dialect = Responses(fields, address.responses) if kind is Responses else kind(fields)
    if route == _COUNT:
        return wire.Json({"input_tokens": await address.count_tokens(dialect.read_call().prompt)})
    # A reply that nobody waits for any more is ended, and never recorded.
    answer = await wire.while_connected(request.receive, address.answer(dialect, session))
    events = list(dialect.events(*answer))
    if not fields.get("stream"):
        return wire.Json(dialect.whole())
    if kind is ChatCompletions:
        encoded = [*map(wire.event, events), wire.LAST_EVENT]
    else:
        encoded = list(map(wire.named_event, events))
    return Response(b"".join(encoded), media_type="text/event-stream")


class Gateway:
    def __init__(self, host: str | None) -> None:
        """Create it on its event loop. Without a `host`, it listens once an address is used."""
        self._loop = asyncio.get_running_loop()
        self._host = (host or "127.0.0.1").strip("[]")
        self._addresses: dict[str, _OpenAddress] = {}
        self._sessions: dict[str, _OpenAddress] = {}
        self._opening = threading.Lock()  # blocking episodes ask from their own threads
        self._listener: socket.socket | None = None
        with contextlib.suppress(ValueError):
            host = "" if ipaddress.ip_address(self._host).is_unspecified else host
        if host == "":
            raise InvalidInput("episode_host must be the address by which agents reach this host")
        if host:
            self.url_of("")

    def url_of(self, secret: str) -> str:
        with self._opening:
            if self._listener is None:
                self._listener = wire.listen(self._host, 0)
                self._server = wire.HttpServer(self._handle)
                serving = self._server.serve([self._listener])
                self._serving = asyncio.run_coroutine_threadsafe(serving, self._loop)
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"http://{host}:{self._listener.getsockname()[1]}/{secret}"

    @contextlib.contextmanager
    def opened_for(self, address: Address) -> Iterator[str]:
        """Open an address for the block, and yield its secret."""
        self._addresses[secret := secrets.token_urlsafe(24)] = _OpenAddress(address)
        try:
            yield secret
        finally:
            opened = self._addresses.pop(secret)
            for session in opened.sessions:
                del self._sessions[session]
            for call in opened.calls:
                call.cancel()

    def open_session(self, secret: str, session: str) -> None:
        """Lead the calls of a session to this address. Its name must be as hard to guess."""

        def add() -> None:
            if opened := self._addresses.get(secret):
                self._sessions[session] = opened
                opened.sessions.append(session)

        self._loop.call_soon_threadsafe(add)

    async def _respond(self, request: Request, secret: str, route: str) -> Response:
        session = request.headers.get(SESSION_HEADER, "") if secret == SESSIONS else ""
        if (opened := self._sessions.get(session) or self._addresses.get(secret)) is None:
            raise _NoSuchAddress(_ENDED)
        call = asyncio.create_task(_reply(request, route, opened.address, session))
        opened.calls.add(call)
        await asyncio.wait([call])
        opened.calls.remove(call)
        if call.cancelled():
            raise _NoSuchAddress(_ENDED)
        try:
            return call.result()
        except RecursionError:
            raise InvalidInput("the body is nested too deeply") from None

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        secret, _, route = scope["path"].strip("/").partition("/")
        try:
            response = await self._respond(Request(scope, receive), secret, route)
        except RolloutError as error:
            response = wire.Json(_DIALECTS.get(route, Dialect).error(error), error.status)
        except ClientDisconnect:
            response = Response(status_code=499)
        await response(scope, receive, send)

    async def close(self) -> None:
        if self._listener and not self._serving.done():
            self._server.should_exit = True
            await asyncio.wrap_future(self._serving)
