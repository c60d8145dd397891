"""Who may call a route: the holder of a key, and no page from another site."""

import hashlib
import hmac
import ipaddress
from collections.abc import Awaitable, Callable
from typing import Literal

from fastapi import Request

from rollout.errors import Forbidden, Unauthorised
from rollout.protocol.keys import Keys

Level = Literal["open", "user", "admin"]


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time taken tells nothing of a key's length either."""
    return hashlib.sha256(key.encode()).digest()


def is_fixed_address(host: str) -> bool:
    """An IP address or localhost. Any other name could be pointed here by DNS rebinding."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return True


def is_from_another_site(request: Request, has_keys: bool) -> bool:
    headers = request.headers
    host = request.headers.get("host", "")
    if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return True
    if (page := headers.get("origin", headers.get("referer"))) is None:
        return False
    is_own = page.partition("://")[2].partition("/")[0] == host
    return not (is_own and (has_keys or is_fixed_address(host)))


def guard(level: Level, keys: Keys) -> Callable[[Request], Awaitable[None]]:
    """A dependency of routes. It runs before they read any of the body."""
    accepted: list[str] = []
    if level == "user" and keys.api_key:
        accepted = [keys.api_key, keys.admin_api_key or keys.api_key]
    elif level == "admin" and keys.strongest:
        accepted = [keys.strongest]
    digests = list(map(_digest, accepted))
    flag = "--admin-api-key" if level == "admin" and keys.admin_api_key else "--api-key"

    async def check(request: Request) -> None:
        if is_from_another_site(request, has_keys=bool(keys.api_key)):
            raise Forbidden("requests from pages of other origins are refused")
        if digests:
            as_anthropic = f"Bearer {request.headers.get('x-api-key', '')}"
            scheme, _, key = request.headers.get("authorization", as_anthropic).partition(" ")
            given = _digest(key.strip())
            matches = [hmac.compare_digest(given, digest) for digest in digests]
            if scheme.lower() != "bearer" or not any(matches):
                raise Unauthorised(f"send `Authorization: Bearer KEY` with the server's {flag}")

    return check
