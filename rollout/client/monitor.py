"""The one writer of the servers' records, and of the weights that they are expected to hold.

It looks at each server once a second, and whenever a caller asks. Callers report what they saw, a
failed call or a switch of weights, and the monitor decides what follows from it.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

from rollout.client.connection import Connection, ServerLost, normal_url
from rollout.client.records import TRANSITIONS, HeldWeights, ServerEvent, ServerRecord, ServerState
from rollout.errors import InvalidInput, RolloutError

log = logging.getLogger(__name__)

WATCH_SECONDS = 1.0
SLOW_SECONDS = 2.0  # the longest wait for a server that we can do without
LONG_WAIT_SECONDS = 60.0  # between the log lines that say what a wait is for

ServerInfo = dict[str, Any]  # a reply of `/server_info`


async def held_weights(server: ServerRecord) -> tuple[str, HeldWeights]:
    """Ask a server for the id of its process and for its weights."""
    reply = await server.connection.call("GET", "/weights_checksum")
    held = HeldWeights(reply["weight_version"], reply["checksum"], reply["default_lora"])
    return reply["server_id"], held


def describe(server: ServerRecord, info: ServerInfo | None) -> str:
    if info is None:
        return f"{server.url} does not answer"
    aside = "" if server.is_current else f" but set aside ({server.problem})"
    return (
        f"{server.url} is {info['state']}{aside}, at version {info['weight_version']!r}, with "
        f"{info['num_running_reqs']} requests running and {info['num_waiting_reqs']} waiting"
    )


class Monitor:
    def __init__(self, urls: list[str], timeout: float, key: str | None) -> None:
        """Calls to a server fail once it has not answered for `timeout` seconds."""
        self.servers = [ServerRecord(Connection(url, key)) for url in urls]
        if not urls or len({server.url for server in self.servers}) < len(urls):
            raise InvalidInput("give at least one server's URL, and none twice")
        self.expected: HeldWeights | None = None  # until the first push, any weights will do
        self.is_own_push = False  # this client pushed the expected weights
        self.timeout = timeout
        self._key = key
        self._watchers: dict[ServerRecord, asyncio.Task[None]] = {}
        self._switches = 0  # counts their starts and ends, so it is odd during one
        self._new_weights = asyncio.Event()

    @property
    def current(self) -> list[ServerRecord]:
        return [server for server in self.servers if server.is_current]

    @property
    def lagging(self) -> list[ServerRecord]:
        """The servers that need our last push, which leaves out those with a newer version."""
        if not self.expected or not self.is_own_push:
            return []
        behind = (each for each in self.servers if each.state is ServerState.BEHIND)
        return [
            x for x in behind if x.was_added or not (x.held and x.held.is_later_than(self.expected))
        ]

    async def next_weights(self) -> None:
        """Wait until other weights are expected."""
        await self._new_weights.wait()

    def add(self, url: str) -> None:
        if any(each.url == normal_url(url) for each in self.servers):
            raise InvalidInput(f"{normal_url(url)} is one of the servers already")
        self.servers = [*self.servers, ServerRecord(Connection(url, self._key), was_added=True)]
        self._watch_all()

    def remove(self, url: str) -> None:
        """Its calls go on, so it is watched until they have ended."""
        url = normal_url(url)
        kept = [each for each in self.servers if each.url != url]
        if len(kept) in (0, len(self.servers)):
            raise InvalidInput(f"{url} is {'not a' if kept else 'the only'} server of this client")
        (removed,) = set(self.servers) - set(kept)
        removed.state = ServerState.REMOVED
        self.servers = kept

    def note_failure(self, server: ServerRecord, problem: str) -> None:
        self._apply(server, ServerEvent.FAILED, problem)

    @contextlib.contextmanager
    def switching(self) -> Iterator[None]:
        """While this client switches weights, a new version is not taken for another's push."""
        self._switches += 1
        try:
            yield
        finally:
            self._switches += 1

    def expect(
        self,
        weights: HeldWeights,
        found: Mapping[ServerRecord, tuple[str, HeldWeights]],
        is_own_push: bool,
    ) -> None:
        """Send requests only to holders of these weights. `found` is as from `held_weights`."""
        self.expected, self.is_own_push = weights, is_own_push
        for server, (server_id, held) in found.items():
            self._note_answer(server, server_id)
            server.held = held
        for server in self.servers:
            if server.held or server.is_current:
                self._compare(server)
        self._new_weights.set()
        self._new_weights = asyncio.Event()

    async def look(self, server: ServerRecord, seconds: float) -> ServerInfo | None:
        """A server's `/server_info`, or None if it is down, draining or slower than `seconds`."""
        self._watch_all()
        try:
            info = await asyncio.wait_for(server.connection.call("GET", "/server_info"), seconds)
        except TimeoutError:
            return None
        except ServerLost as error:
            self.note_failure(server, error.problem)
            return None
        self._note_answer(server, info["server_id"])
        if info["state"] == "draining":
            self.note_failure(server, "it is draining")
            return None
        if self.expected is None:
            self._apply(server, ServerEvent.MATCHED)
        return info

    async def refresh(self) -> None:
        """Bring all records up to date now. This is how another client's push is noticed."""
        await asyncio.gather(*(self._check(each, SLOW_SECONDS) for each in self.servers))

    async def _check(self, server: ServerRecord, seconds: float) -> ServerInfo | None:
        switches = self._switches
        info, expected = await self.look(server, seconds), self.expected
        if (
            info
            and expected
            and not (server.is_current and info["weight_version"] == expected.version)
        ):
            with contextlib.suppress(ServerLost, TimeoutError):
                patience = self.timeout if server.is_current else seconds
                found = await asyncio.wait_for(held_weights(server), patience)
                if switches == self._switches and not switches % 2:
                    self._note_weights(server, *found)
        return info

    def _note_answer(self, server: ServerRecord, server_id: str) -> None:
        server.answered_at = time.monotonic()
        self._apply(server, ServerEvent.ANSWERED)
        if server.id not in (None, server_id):
            server.held = None
            self._apply(server, ServerEvent.RESTARTED, "it has restarted")
        server.id = server_id

    def _note_weights(self, server: ServerRecord, server_id: str, held: HeldWeights) -> None:
        assert self.expected is not None
        self._note_answer(server, server_id)
        has_moved_on = server.held == self.expected and held.version != self.expected.version
        # Another client pushes, and no server is current: follow the first with newer weights.
        is_revived = not (self.current or self.is_own_push) and held.is_later_than(self.expected)
        server.held = held
        if (has_moved_on or is_revived) and server in self.servers:
            self.expect(held, {}, is_own_push=False)
        self._compare(server)

    def _compare(self, server: ServerRecord) -> None:
        if server.held == self.expected:
            server.was_added = False
            self._apply(server, ServerEvent.MATCHED)
        elif server.state is not ServerState.UNREACHABLE:
            label = f", as version {server.held.version!r}" if server.held else ""
            self._apply(server, ServerEvent.DIFFERED, f"it holds other weights{label}")

    @staticmethod
    def _apply(server: ServerRecord, event: ServerEvent, problem: str | None = None) -> None:
        server.state = TRANSITIONS[server.state].get(event, server.state)
        server.problem = problem or server.problem

    def _watch_all(self) -> None:
        for server in self.servers:
            if server not in self._watchers:
                server.answered_at = time.monotonic()
                self._watchers[server] = asyncio.create_task(self._watch(server))

    async def _watch(self, server: ServerRecord) -> None:
        """A call may take any time, as long as its server answers these checks meanwhile."""
        connection, logged_at = server.connection, time.monotonic()
        while server.state is not ServerState.REMOVED or connection.waiting_since:
            await asyncio.sleep(min(WATCH_SECONDS, self.timeout / 4))
            info, began = None, time.monotonic()
            with contextlib.suppress(RolloutError):  # a refusal is for callers to raise
                info = await self._check(server, self.timeout)
            now = time.monotonic()
            if server.answered_at < began and now - server.answered_at > self.timeout:
                problem = f"it was silent for {self.timeout:g} seconds"
                self.note_failure(
                    server, problem if now - began >= self.timeout else server.problem
                )
                connection.fail_calls(problem)
            if now - max(connection.waiting_since or now, logged_at) > LONG_WAIT_SECONDS:
                logged_at = now
                log.warning(
                    "no reply for %g seconds: %s", LONG_WAIT_SECONDS, describe(server, info)
                )
        await connection.close()

    async def close(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()
        for server in {*self.servers, *self._watchers}:
            await server.connection.close()
