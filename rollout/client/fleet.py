"""A client's servers as a whole: ask all of them, or wait until one is usable."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from rollout.client.connection import ServerLost
from rollout.client.monitor import SLOW_SECONDS, Monitor, ServerInfo, describe, held_weights
from rollout.client.records import HeldWeights, ServerRecord
from rollout.errors import InvalidInput, Unavailable
from rollout.runtime.tasks import gather_or_cancel

RETRY_SECONDS = 0.5  # between looks at the servers, while none is usable

Result = TypeVar("Result")
Survey = dict[ServerRecord, ServerInfo]


class NoCurrentServer(Unavailable):
    """Every server is down, or holds other weights than those last pushed."""


async def on_each(
    servers: Iterable[ServerRecord], action: Callable[[ServerRecord], Awaitable[Result]]
) -> tuple[dict[ServerRecord, Result], dict[ServerRecord, BaseException]]:
    """Act on all servers at once, whether or not some fail. Returns results and failures."""
    servers = list(servers)
    found = await asyncio.gather(*map(action, servers), return_exceptions=True)
    outcomes = list(zip(servers, found, strict=True))
    results = {server: each for server, each in outcomes if not isinstance(each, BaseException)}
    return results, {server: each for server, each in outcomes if isinstance(each, BaseException)}


class Fleet:
    def __init__(self, urls: list[str], timeout: float, key: str | None = None) -> None:
        self.monitor = Monitor(urls, timeout, key)
        self.updating = asyncio.Lock()  # a `FleetTransaction` holds it from its begin to its end
        self._retry: asyncio.Task[None] | None = None
        self._model_info: ServerInfo = {}
        self._asking = asyncio.Lock()

    @property
    def pushed_adapter(self) -> str | None:
        """The LoRA adapter that we last pushed. Requests name it, so they can finish on it."""
        expected = self.monitor.expected
        return expected.adapter if expected and self.monitor.is_own_push else None

    async def current(self) -> list[ServerRecord]:
        """Wait until some server is current, and return all that are."""
        deadline = time.monotonic() + self.monitor.timeout
        while not (servers := self.monitor.current):
            if time.monotonic() > deadline:
                raise self._none_left()
            if self._retry is None or self._retry.done():  # thousands of samples may wait here
                self._retry = asyncio.create_task(self._refresh_or_rest())
            await asyncio.shield(self._retry)
        return servers

    async def _refresh_or_rest(self) -> None:
        await self.monitor.refresh()
        await asyncio.sleep(0 if self.monitor.current else RETRY_SECONDS)

    async def survey(self) -> Survey:
        """Wait until some server answers, current or not, and return all that do."""
        monitor = self.monitor

        async def look(server: ServerRecord) -> ServerInfo | None:
            return await monitor.look(
                server, monitor.timeout if server.is_current else SLOW_SECONDS
            )

        deadline, servers = time.monotonic() + monitor.timeout, monitor.servers
        while not any(infos := await gather_or_cancel(map(look, servers))):
            if time.monotonic() > deadline:
                raise self._none_left()
            await asyncio.sleep(RETRY_SECONDS)
        return {server: info for server, info in zip(servers, infos, strict=True) if info}

    async def expect_what_they_hold(self) -> HeldWeights:
        servers = list(await self.survey())
        found = dict(zip(servers, await gather_or_cancel(map(held_weights, servers)), strict=True))
        if len(held := {weights for _, weights in found.values()}) > 1:
            raise InvalidInput("the servers hold different weights or versions: push to them first")
        self.monitor.expect(weights := held.pop(), found, is_own_push=False)
        return weights

    async def infos(self) -> list[ServerInfo]:
        """The `/server_info` and `/model_info`, merged, of each server that answers."""
        survey = await self.survey()
        models, failed = await on_each(survey, lambda x: x.connection.call("GET", "/model_info"))
        if not models:
            raise next(iter(failed.values()))
        return [survey[server] | model for server, model in models.items()]

    async def model_info(self) -> ServerInfo:
        """One server's `infos`, which is asked for once. Read only what never changes."""
        async with self._asking:
            self._model_info = self._model_info or (await self.infos())[0]
        return self._model_info

    async def call_all(self, route: str, **body: Any) -> list[Any]:
        """Call every server that answers. A refusal is raised once the others have been served."""
        servers = await self.survey()
        replies, failed = await on_each(servers, lambda x: x.connection.call("POST", route, body))
        refusals = [error for error in failed.values() if not isinstance(error, ServerLost)]
        if refusals or not replies:
            raise (refusals or list(failed.values()))[0]
        return list(replies.values())

    async def describe(self) -> str:
        """What each server is doing, for a log."""
        servers = self.monitor.servers
        infos = await gather_or_cancel(self.monitor.look(each, SLOW_SECONDS) for each in servers)
        return "; ".join(map(describe, servers, infos))

    def _none_left(self) -> NoCurrentServer:
        problems = "; ".join(f"{server.url}: {server.problem}" for server in self.monitor.servers)
        return NoCurrentServer(
            f"no server was usable for {self.monitor.timeout:g} seconds ({problems})"
        )

    async def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        await self.monitor.close()
