"""A client's servers: which of them may take requests, and which takes the next.

A server is current if it answers and holds the weights last pushed. Any other is set aside, and
is probed until it is current again. The push may be another client's: see `follow`.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from rollout.client.server import SLOW_SECONDS, HeldWeights, RemoteServer, ServerLost
from rollout.errors import InvalidInput, RolloutError, Unavailable
from rollout.protocol.messages import DRAINING
from rollout.runtime.tasks import gather_or_cancel

log = logging.getLogger(__name__)

PROBE_SECONDS = 0.5  # between probes of the servers that are set aside

Result = TypeVar("Result")


class NoCurrentServer(Unavailable):
    """Every server is down, or holds other weights than those last pushed."""


async def on_each(
    servers: Iterable[RemoteServer], action: Callable[[RemoteServer], Awaitable[Result]]
) -> tuple[dict[RemoteServer, Result], dict[RemoteServer, BaseException]]:
    """Act on all servers at once, whether or not some fail: the results, and the failures."""
    servers = list(servers)
    found = await asyncio.gather(*map(action, servers), return_exceptions=True)
    outcomes = list(zip(servers, found, strict=True))
    results = {server: each for server, each in outcomes if not isinstance(each, BaseException)}
    return results, {server: each for server, each in outcomes if isinstance(each, BaseException)}


def _is_later(one: HeldWeights, other: HeldWeights) -> bool:
    new, old = one.version, other.version
    return old.isdecimal() and new.isdecimal() and int(new) > int(old)


class Fleet:
    def __init__(self, urls: list[str], timeout: float, key: str | None = None) -> None:
        self.servers = [RemoteServer(url, timeout, key) for url in urls]
        if not urls or len({server.url for server in self.servers}) < len(urls):
            raise InvalidInput("give at least one server's URL, and none twice")
        self.timeout = timeout
        self._key = key
        self._removed: list[RemoteServer] = []  # whose calls may still be under way
        self._added: set[RemoteServer] = set()  # whose own version, from another run, says nothing
        self.is_updating = False
        # While a `WeightSync` is open: gives a server the current weights. A push waits for it.
        self.catch_up: Callable[[RemoteServer, HeldWeights], Awaitable[None]] | None = None
        self.catching_up = asyncio.Lock()
        # By a server's id and the weights that it lacks: when to try again, and after how long.
        self._retries: dict[tuple[str | None, HeldWeights], tuple[float, float]] = {}
        self.expected: HeldWeights | None = None  # until the first push, any weights will do
        self._is_own_push = False
        self.holds_pause = False
        self.releases = 0  # the `released` blocks that are open
        self.releasing = asyncio.Lock()  # or restoring
        self.watcher: asyncio.Task[None] | None = None
        self.on_push: list[Callable[[], None]] = []
        self._server_of_group: dict[Hashable, RemoteServer] = {}
        self._members = Counter[Hashable]()
        self._probes: dict[RemoteServer, asyncio.Task[None]] = {}
        self._round: asyncio.Task[None] | None = None
        self._probed_at = 0.0
        self._model_info: dict[str, Any] = {}
        self._asking = asyncio.Lock()

    @property
    def current(self) -> list[RemoteServer]:
        return [server for server in self.servers if server.is_current]

    @property
    def pushed_adapter(self) -> str | None:
        """Requests name it, so that those in flight finish on it and a push recomputes nothing."""
        return self.expected.adapter if self.expected and self._is_own_push else None

    def _require_awake(self) -> None:
        if self.releases or self.holds_pause:
            raise InvalidInput("servers cannot be added or removed while paused or released")

    def add(self, url: str) -> None:
        self._require_awake()
        server = RemoteServer(url, self.timeout, self._key)
        if any(each.url == server.url for each in self.servers):
            raise InvalidInput(f"{server.url} is one of the servers already")
        self.servers = [*self.servers, server]
        self._added.add(server)
        self.probe()

    def remove(self, url: str) -> None:
        self._require_awake()
        url = RemoteServer(url, self.timeout).url
        kept = [each for each in self.servers if each.url != url]
        if len(kept) in (0, len(self.servers)):
            raise InvalidInput(f"{url} is {'not a' if kept else 'the only'} server of this client")
        (server,) = set(self.servers) - set(kept)
        if probe := self._probes.pop(server, None):
            probe.cancel()
        server.set_aside("it was removed")
        self.servers = kept
        self._removed.append(server)

    def expect(
        self, weights: HeldWeights, holders: list[RemoteServer], is_own: bool = False
    ) -> None:
        """From now on, only servers that hold these weights get requests."""
        self.expected = weights
        self._is_own_push = is_own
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

    async def follow(self) -> None:
        """Adopt another client's push. It shows as a new version on a server that is current."""
        if (known := self.expected) is None:
            return

        async def ask(server: RemoteServer) -> HeldWeights | None:
            info = await server.quick_info()
            if info["server_id"] != server.id:
                server.set_aside("it has restarted")
            elif info["weight_version"] != known.version:
                return await server.weights()
            return None

        found, _ = await on_each(self.current, ask)
        changed = [held for held in found.values() if held]
        if changed and self.expected is known:  # or else we have pushed meanwhile
            self.expect(changed[0], [s for s, held in found.items() if held == changed[0]])

    async def infos(self) -> list[dict[str, Any]]:
        """The `/server_info` and `/model_info`, in one, of each server that answers."""
        survey = await self.survey()
        models, failed = await on_each(survey, lambda server: server.call("GET", "/model_info"))
        if not models:
            raise next(iter(failed.values()))
        return [survey[server] | model for server, model in models.items()]

    async def model_info(self) -> dict[str, Any]:
        """One server's `infos`, asked for once, for what never changes."""
        async with self._asking:
            self._model_info = self._model_info or (await self.infos())[0]
        return self._model_info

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
            held = await server.weights() if self.expected else None
        except RolloutError as error:
            server.problem = str(error).removeprefix(f"{server.url}: ")
            return
        if held == self.expected:
            server.is_current = True
        elif held and self._is_a_later_push(held):
            self.expect(held, [server])
        elif held and not server.is_current:
            server.problem = f"it holds other weights, as version {held.version!r}"
            await self._bring_up_to_date(server, held)

    async def _bring_up_to_date(self, server: RemoteServer, held: HeldWeights) -> None:
        async with self.catching_up:
            wanted = self.expected
            if not (self.catch_up and wanted and self.current and self._is_own_push):
                return
            if server.is_current or self.is_updating or wanted.adapter:
                return
            if time.monotonic() < self._retries.get((server.id, wanted), (0, 0))[0]:
                return
            try:
                if _is_later(held, wanted) and server not in self._added:
                    raise InvalidInput(f"another client has given it version {held.version!r}")
                self._added.discard(server)
                await self.catch_up(server, wanted)
                server.is_current = await server.weights() == self.expected
            except RolloutError as error:
                log.warning("%s could not catch up, and will try again: %s", server.url, error)
                wait = min(2 * self._retries.get((server.id, wanted), (0, PROBE_SECONDS))[1], 60)
                self._retries[server.id, wanted] = time.monotonic() + wait, wait

    def _is_a_later_push(self, held: HeldWeights) -> bool:
        """Whether another client has brought servers up to date that all had restarted."""
        if self.current or self._is_own_push or self.expected is None:
            return False
        return _is_later(held, self.expected)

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

        deadline, servers = time.monotonic() + self.timeout, self.servers
        while not any(infos := await gather_or_cancel(map(ask, servers))):
            if time.monotonic() > deadline:
                raise self._none_left()
            await asyncio.sleep(PROBE_SECONDS)
        return {server: info for server, info in zip(servers, infos, strict=True) if info}

    async def call_all(self, route: str, **body: Any) -> list[Any]:
        """Call every server that answers. A refusal is raised once the others have been served."""
        servers = await self.survey()
        replies, failed = await on_each(servers, lambda server: server.call("POST", route, body))
        refusals = [error for error in failed.values() if not isinstance(error, ServerLost)]
        if refusals or not replies:
            raise (refusals or list(failed.values()))[0]
        return list(replies.values())

    def _none_left(self) -> NoCurrentServer:
        problems = "; ".join(f"{server.url}: {server.problem}" for server in self.servers)
        return NoCurrentServer(f"no server was usable for {self.timeout:g} seconds ({problems})")

    async def close(self) -> None:
        for task in filter(None, [self.watcher, self._round, *self._probes.values()]):
            task.cancel()
        for server in self.servers + self._removed:
            await server.close()
