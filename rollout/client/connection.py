"""HTTP calls to one server. What a failure means for the server is the monitor's to decide."""

import asyncio
import functools
import ssl
import time
from collections.abc import AsyncIterator
from typing import Any

import httpx
import msgspec

from rollout.errors import InvalidInput, Overloaded, Unavailable, error_for

UPLOAD_PIECE = 2**20


class ServerLost(Unavailable):
    """A server did not answer, or said that it cannot serve."""

    def __init__(self, problem: str, url: str | None = None) -> None:
        super().__init__(f"{url}: {problem}" if url else problem)
        self.problem = problem


class KeyedUrl(str):
    """A URL that brings its server's key along, outside its text, so that no log shows it."""

    key: str


def with_key(url: str, key: str) -> KeyedUrl:
    keyed = KeyedUrl(url)
    keyed.key = key
    return keyed


def normal_url(url: str) -> str:
    whole = (url if "://" in url else f"http://{url}").rstrip("/")
    try:
        if (parsed := httpx.URL(whole)).scheme not in ("http", "https") or not parsed.host:
            raise httpx.InvalidURL("it needs http or https, and a host")
    except httpx.InvalidURL as error:
        raise InvalidInput(f"{url!r} is not a server's URL: {error}") from None
    return whole


def encode_json(body: Any) -> bytes:
    try:
        return msgspec.json.encode(body)
    except (TypeError, UnicodeError) as error:
        raise InvalidInput(f"the request cannot be written as JSON: {error}") from None


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


async def _pieces(content: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(content), UPLOAD_PIECE):
        yield content[start : start + UPLOAD_PIECE]


class Connection:
    def __init__(self, url: str, key: str | None) -> None:
        self.url = normal_url(url)
        key = url.key if isinstance(url, KeyedUrl) else key
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        # Our own pool, of one socket per transport. httpx's takes quadratic time in its size.
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._calls: dict[asyncio.Timeout, float] = {}  # when each began
        self._served_at = 0.0
        self._failure = ""

    @property
    def waiting_since(self) -> float | None:
        """Since when calls have been under way and no POST has been answered."""
        return max(next(iter(self._calls.values())), self._served_at) if self._calls else None

    def fail_calls(self, problem: str) -> None:
        """Make the calls that are under way raise `ServerLost`."""
        self._failure = problem
        while self._calls:
            self._calls.popitem()[0].reschedule(0)

    async def call(
        self, method: str, route: str, body: dict[str, Any] | bytes | None = None, **query: str
    ) -> Any:
        try:
            async with asyncio.timeout(None) as call:
                self._calls[call] = time.monotonic()
                try:
                    response = await self._exchange(method, route, body, query)
                finally:
                    self._calls.pop(call, None)
        except TimeoutError:
            raise ServerLost(self._failure, self.url) from None
        self._served_at = time.monotonic() if method == "POST" else self._served_at
        return self._read(response)

    async def _exchange(
        self, method: str, route: str, body: Any, query: dict[str, str]
    ) -> httpx.Response:
        content: Any
        if isinstance(body, bytes):
            headers = {"content-type": "application/octet-stream", "content-length": str(len(body))}
            content = _pieces(body)
        else:
            headers, content = {"content-type": "application/json"}, encode_json(body or {})
        request = httpx.Request(
            method, self.url + route, params=query, headers=headers | self._headers, content=content
        )
        transport = self._idle.pop() if self._idle else httpx.AsyncHTTPTransport(verify=_tls())
        try:
            response = await transport.handle_async_request(request)
            await response.aread()
        except BaseException as error:
            await transport.aclose()  # which also tells the server to stop generating
            if isinstance(error, httpx.TransportError | OSError):
                raise ServerLost(str(error) or type(error).__name__, self.url) from None
            raise
        self._idle.append(transport)
        return response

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
            raise ServerLost(message, self.url)
        raise error_for(response.status_code, f"{self.url}: {message}")

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()
