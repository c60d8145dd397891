"""A client's servers: which of them may take requests, and which takes the next.

A server is current if it answers and holds the weights last pushed. Any other is set aside, and
is probed until it is current again.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from rollout.client.server import HeldWeights, RemoteServer, ServerLost
from rollout.errors import InvalidInput, RolloutError, Unavailable
from rollout.protocol.messages import DRAINING

PROBE_SECONDS = 0.5  # between probes of the servers that are set aside
SLOW_SECONDS = 2.0  # the longest that a survey or a probe waits for a server that is set aside

Result = TypeVar("Result")


class NoCurrentServer(Unavailable):
    """Every server is down, or holds other weights than those last pushed."""


async def gather_or_cancel(jobs: Iterable[Awaitable[Result]]) -> list[Result]:
    """Like `asyncio.gather`, but the first failure ends the rest."""
    tasks = list(map(asyncio.ensure_future, jobs))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def on_each(
    servers: Iterable[RemoteServer], action: Callable[[RemoteServer], Awaitable[Result]]
) -> tuple[dict[RemoteServer, Result], dict[RemoteServer, BaseException]]:
    """Act on all servers at once, whether or not some fail: the results, and the failures."""
    servers = list(servers)
    found = await asyncio.gather(*map(action, servers), return_exceptions=True)
    outcomes = list(zip(servers, found, strict=True))
    results = {server: each for server, each in outcomes if not isinstance(each, BaseException)}
    return results, {server: each for server, each in outcomes if isinstance(each, BaseException)}


class Fleet:
    def __init__(self, urls: list[str], timeout: float, key: str | None = None) -> None:
        self.servers = [RemoteServer(url, timeout, key) for url in urls]
        if not urls or len({server.url for server in self.servers}) < len(urls):
            raise InvalidInput("give at least one server's URL, and none twice")
        self.timeout = timeout
        self.expected: HeldWeights | None = None  # until the first push, any weights will do
        self.on_push: list[Callable[[], None]] = []
        self._server_of_group: dict[Hashable, RemoteServer] = {}
        self._members = Counter[Hashable]()
        self._probes: dict[RemoteServer, asyncio.Task[None]] = {}
        self._round: asyncio.Task[None] | None = None
        self._probed_at = 0.0

    @property
    def current(self) -> list[RemoteServer]:
        return [server for server in self.servers if server.is_current]

    def expect(self, weights: HeldWeights, holders: list[RemoteServer]) -> None:
        """From now on, only servers that hold these weights get requests."""
        self.expected = weights
        for server in self.servers:
            if server in holders:
                server.is_current = True
            elif server.is_current:
                server.set_aside(f"it missed version {weights.version}")
        for listener in self.on_push:
            listener()

    async def expect_what_they_hold(self) -> HeldWeights:
        servers = list(await self.survey())
        held = set(await gather_or_cancel(server.weights() for server in servers))
        if len(held) > 1:
            raise InvalidInput("the servers hold different weights or versions: push to them first")
        self.expect(weights := held.pop(), servers)
        return weights

    async def model_infos(self) -> list[dict[str, Any]]:
        """The `/model_info` of each server that answers. Its `token_limit` bounds a sample."""
        infos, failed = await on_each(await self.survey(), lambda s: s.call("GET", "/model_info"))
        if not infos:
            raise next(iter(failed.values()))
        return list(infos.values())

    @contextlib.contextmanager
    def member_of(self, group: Hashable) -> Iterator[None]:
        """While a group has members, all go to one server, which computes their prompt once."""
        self._members[group] += 1
        try:
            yield
        finally:
            self._members[group] -= 1
            if not self._members[group]:
                del self._members[group]
                self._server_of_group.pop(group, None)

    async def choose(self, group: Hashable = None) -> RemoteServer:
        if len(self.current) < len(self.servers):
            self.probe()
        deadline = time.monotonic() + self.timeout
        while not self.current:
            if time.monotonic() > deadline:
                raise self._none_left()
            await asyncio.shield(self.probe())
        server = self._server_of_group.get(group)
        if server is None or not server.is_current:
            server = min(self.current, key=lambda server: server.load)
            if group in self._members:
                self._server_of_group[group] = server
        return server

    def probe(self) -> asyncio.Task[None]:
        """Check whether any server that is set aside is current again. Callers await one task."""
        if self._round is None or self._round.done():
            self._round = asyncio.create_task(self._probe_all())
        return self._round

    async def _probe_all(self) -> None:
        await asyncio.sleep(self._probed_at + PROBE_SECONDS - time.monotonic())
        for server in self.servers:
            if not server.is_current and (
                server not in self._probes or self._probes[server].done()
            ):
                self._probes[server] = asyncio.create_task(self._probe(server))
        await asyncio.wait(
            self._probes.values() or [asyncio.create_task(asyncio.sleep(0))], timeout=SLOW_SECONDS
        )
        self._probed_at = time.monotonic()

    async def _probe(self, server: RemoteServer) -> None:
        try:
            await server.call("GET", "/health")
            held = await server.weights(self.expected) if self.expected else None
        except RolloutError as error:
            server.problem = str(error).removeprefix(f"{server.url}: ")
            return
        if held == self.expected:
            server.is_current = True
        elif held and not server.is_current:
            server.problem = f"it holds other weights, as version {held.version!r}"

    async def survey(self) -> dict[RemoteServer, dict[str, Any]]:
        """The servers that answer, current or not, with their `/server_info`. Waits for one."""

        async def ask(server: RemoteServer) -> dict[str, Any] | None:
            timeout = None if server.is_current else SLOW_SECONDS
            with contextlib.suppress(ServerLost, TimeoutError):
                info = await asyncio.wait_for(server.call("GET", "/server_info"), timeout)
                if info["state"] != "draining":
                    return info
                server.set_aside(DRAINING)
            return None

        deadline = time.monotonic() + self.timeout
        while not any(infos := await gather_or_cancel(map(ask, self.servers))):
            if time.monotonic() > deadline:
                raise self._none_left()
            await asyncio.sleep(PROBE_SECONDS)
        return {server: info for server, info in zip(self.servers, infos, strict=True) if info}

    def _none_left(self) -> NoCurrentServer:
        problems = "; ".join(f"{server.url}: {server.problem}" for server in self.servers)
        return NoCurrentServer(f"no server was usable for {self.timeout:g} seconds ({problems})")

    async def close(self) -> None:
        for task in filter(None, [self._round, *self._probes.values()]):
            task.cancel()
        for server in self.servers:
            await server.close()
