"""Who may call a route: the holder of a key, and no page from another site."""

import hashlib
import hmac
import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

from fastapi import Request

from rollout.errors import Forbidden, InvalidInput, Unauthorised
from rollout.protocol.keys import Keys

Level = Literal["open", "user", "admin"]

OPEN_VARIABLE = "ROLLOUT_ALLOW_UNAUTHENTICATED"


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time taken tells nothing of a key's length either."""
    return hashlib.sha256(key.encode()).digest()


def is_among(given: str, keys: Iterable[str]) -> bool:
    matches = [hmac.compare_digest(_digest(given), _digest(key)) for key in keys]
    return any(matches)


def is_loopback(host: str) -> bool:
    """Whether listening at `host` reaches this machine only. An empty one is every interface."""
    try:
        found = socket.getaddrinfo(host.strip("[]") or "0.0.0.0", None)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot listen on {host!r}: {error}") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def require_key_beyond_loopback(host: str, api_key: str | None, is_waived: bool) -> None:
    """An admin key does not count, since it leaves generation open."""
    if not (api_key or is_waived or os.environ.get(OPEN_VARIABLE) == "1" or is_loopback(host)):
        raise InvalidInput(
            f"--host {host} is beyond loopback, so it needs --api-key or ROLLOUT_API_KEY. To let "
            f"in anyone who reaches it, give --allow-unauthenticated or {OPEN_VARIABLE}=1"
        )


def require_own_host(request: Request, names: Iterable[str]) -> None:
    """Refuse a `Host` that DNS rebinding could have pointed here. A key makes this needless.

    After rebinding, another site's page is same-origin, so no other header gives it away.
    """
    host = request.headers.get("host", "localhost").lower()  # a browser always sends one
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        if name not in map(str.lower, ("localhost", socket.gethostname(), *names)):
            raise Forbidden(
                f"Host: {name[:100]!r} is not a name of this server. Use its address, "
                "or start it with --api-key or --allowed-hosts"
            ) from None


def require_own_origin(request: Request) -> None:
    headers = request.headers
    page = headers.get("origin", headers.get("referer"))
    is_own = page is None or page.partition("://")[2].partition("/")[0] == headers.get("host")
    if not is_own or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise Forbidden("requests from pages of other origins are refused")


def guard(level: Level, keys: Keys) -> Callable[[Request], Awaitable[None]]:
    """A dependency of routes. It runs before they read any of the body."""
    accepted: list[str] = []
    if level == "user" and keys.api_key:
        accepted = [keys.api_key, keys.admin_api_key or keys.api_key]
    elif level == "admin" and keys.strongest:
        accepted = [keys.strongest]
    flag = "--admin-api-key" if level == "admin" and keys.admin_api_key else "--api-key"

    async def check(request: Request) -> None:
        require_own_origin(request)
        if accepted:
            as_anthropic = f"Bearer {request.headers.get('x-api-key', '')}"
            scheme, _, key = request.headers.get("authorization", as_anthropic).partition(" ")
            if scheme.lower() != "bearer" or not is_among(key.strip(), accepted):
                raise Unauthorised(f"send `Authorization: Bearer KEY` with the server's {flag}")

    return check
