"""One server, as its client knows it: connections to it, and whether it is still there."""

import asyncio
import functools
import logging
import ssl
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import httpx
import msgspec

from rollout.errors import InvalidInput, Overloaded, RolloutError, Unavailable, error_for
from rollout.protocol.messages import DRAINING

log = logging.getLogger(__name__)

UPLOAD_PIECE = 2**20
PINGS_PER_TIMEOUT = 4
SLOW_SECONDS = 2.0  # the longest wait for a server that we can do without
LONG_WAIT_SECONDS = 60.0  # between the lines that say what a wait is for


class ServerLost(Unavailable):
    """A server did not answer, or said that it cannot serve."""


@dataclass(frozen=True)
class HeldWeights:
    version: str
    checksum: str
    adapter: str | None = None  # the name of the default LoRA adapter


def tokenizer_named_in(info: dict[str, Any]) -> str | None:
    """`info` is a server's `/server_info`."""
    return None if info["skip_tokenizer_init"] else info["tokenizer_path"] or info["model_path"]


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def encode_json(body: Any) -> bytes:
    try:
        return msgspec.json.encode(body)
    except (TypeError, UnicodeError) as error:
        raise InvalidInput(f"the request cannot be written as JSON: {error}") from None


async def _pieces(content: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(content), UPLOAD_PIECE):
        yield content[start : start + UPLOAD_PIECE]


class KeyedUrl(str):
    """A URL that brings its server's key along, outside its text, so that no log shows it."""

    key: str


def with_key(url: str, key: str) -> KeyedUrl:
    keyed = KeyedUrl(url)
    keyed.key = key
    return keyed


class RemoteServer:
    """Calls one server over HTTP."""

    def __init__(self, url: str, timeout: float, key: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        try:
            if (parsed := httpx.URL(self.url)).scheme not in ("http", "https") or not parsed.host:
                raise httpx.InvalidURL("it needs http or https, and a host")
        except httpx.InvalidURL as error:
            raise InvalidInput(f"{url!r} is not a server's URL: {error}") from None
        self.id: str | None = None  # of the process that was last seen there
        self.is_current = False  # it answers, and holds the weights that it should
        self.problem = "it has not answered yet"
        self.load = 0
        self._timeout = timeout
        key = url.key if isinstance(url, KeyedUrl) else key
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        # Our own pool, of one connection per transport. httpx's takes quadratic time in its size.
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._calls: set[asyncio.Timeout] = set()
        self._quiet_since = 0.0
        self._watcher: asyncio.Task[None] | None = None

    def set_aside(self, problem: str) -> None:
        self.is_current = False
        self.problem = problem

    async def call(
        self, method: str, route: str, body: dict[str, Any] | bytes | None = None, **query: str
    ) -> Any:
        """A call may take any time, as long as the server answers health checks meanwhile."""
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        if not self._calls:
            self._quiet_since = time.monotonic()
        try:
            async with asyncio.timeout(None) as call:
                self._calls.add(call)
                try:
                    return await self._exchange(method, route, body, query)
                finally:
                    self._calls.discard(call)
                    self._quiet_since = time.monotonic()
        except TimeoutError:
            raise self._lost(f"it was silent for {self._timeout:g} seconds") from None

    async def quick_info(self) -> Any:
        """Its `/server_info`, for a caller that can do without: raises `TimeoutError` if slow."""
        return await asyncio.wait_for(self.call("GET", "/server_info"), SLOW_SECONDS)

    async def weights(self) -> HeldWeights:
        reply = await self.call("GET", "/weights_checksum")
        self.id = reply["server_id"]
        return HeldWeights(reply["weight_version"], reply["checksum"], reply.get("default_lora"))

    async def describe(self) -> str:
        """What the server is doing, for a log."""
        try:
            info = await asyncio.wait_for(
                self._exchange("GET", "/server_info", None, {}), SLOW_SECONDS
            )
        except (RolloutError, TimeoutError):
            return f"{self.url} does not answer"
        state = (
            info["state"] if self.is_current else f"{info['state']} but set aside ({self.problem})"
        )
        return (
            f"{self.url} is {state}, at version {info['weight_version']!r}, with "
            f"{info['num_running_reqs']} requests running and {info['num_waiting_reqs']} waiting"
        )

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._timeout / PINGS_PER_TIMEOUT)
            if not self._calls:
                return
            if time.monotonic() - self._quiet_since > LONG_WAIT_SECONDS:
                self._quiet_since = time.monotonic()
                log.warning("no reply for %g seconds: %s", LONG_WAIT_SECONDS, await self.describe())
            try:
                await asyncio.wait_for(self._exchange("GET", "/health", None, {}), self._timeout)
            except (TimeoutError, ServerLost) as error:
                # A draining server still finishes the calls that it has.
                while self._calls and not str(error).endswith(DRAINING):
                    self._calls.pop().reschedule(0)

    async def _exchange(self, method: str, route: str, body: Any, query: dict[str, str]) -> Any:
        content: Any = b"" if body is None else body
        if isinstance(body, bytes):
            headers = {"content-type": "application/octet-stream", "content-length": str(len(body))}
            content = _pieces(body)
        else:
            content = encode_json(body or {})
            headers = {"content-type": "application/json"}
        request = httpx.Request(
            method, self.url + route, params=query, headers=headers | self._headers, content=content
        )
        connection = self._idle.pop() if self._idle else httpx.AsyncHTTPTransport(verify=_tls())
        try:
            response = await connection.handle_async_request(request)
            await response.aread()
        except BaseException as error:
            await connection.aclose()  # which also tells the server to stop generating
            if isinstance(error, httpx.TransportError | OSError):
                raise self._lost(str(error) or type(error).__name__) from None
            raise
        self._idle.append(connection)
        return self._read(response)

    def _read(self, response: httpx.Response) -> Any:
        if response.headers.get("content-type") == "application/vnd.msgpack":
            return msgspec.msgpack.decode(response.content)
        try:
            reply = msgspec.json.decode(response.content or b"null")
        except msgspec.DecodeError:
            reply = None
        if response.is_success:
            return reply
        is_ours = isinstance(reply, dict) and reply.get("success") is False  # and not a proxy's
        message = reply.get("message") if isinstance(reply, dict) else None
        message = message or f"status {response.status_code}: {response.text[:200]!r}"
        if response.status_code == 503 and "retry-after" in response.headers and is_ours:
            raise Overloaded(f"{self.url}: {message}")
        if response.status_code in (502, 503, 504):
            raise self._lost(message)
        raise error_for(response.status_code, f"{self.url}: {message}")

    def _lost(self, problem: str) -> ServerLost:
        self.set_aside(problem)
        return ServerLost(f"{self.url}: {problem}")

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        while self._idle:
            await self._idle.pop().aclose()
