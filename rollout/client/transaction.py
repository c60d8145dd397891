"""One weight update over several servers, committed in two phases.

First every server gets all of the update and checks it, and a single refusal ends it for all. Then
each switches. One that fails to is set aside, and gets no more requests until it has caught up.
Checkpoints on disk, a trainer's buckets, adapters and catching up all go this way.
"""

import logging
import time
from dataclasses import dataclass
from typing import Any

from rollout.client.connection import ServerLost
from rollout.client.fleet import Fleet, Survey, on_each
from rollout.client.monitor import held_weights
from rollout.client.records import HeldWeights, ServerRecord
from rollout.errors import InvalidInput
from rollout.runtime.tasks import gather_or_cancel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Push:
    """What came of an update."""

    weight_version: str
    checksum: str
    servers: list[str]  # those that now serve it
    seconds: float
    stall_seconds: float  # the longest that a server's samples stood still, recomputation included
    bytes_sent: int | None = None  # to each server, by a `WeightSync`
    changed_share: float | None = None  # of the elements, in a push of deltas


class FleetTransaction:
    """Once `begin` has been called, `commit` must succeed or `abort` must be called."""

    def __init__(self, fleet: Fleet, servers: Survey) -> None:
        self.servers = servers
        self._fleet = fleet
        self._ids: dict[ServerRecord, str] = {}  # of the transactions that are open on them
        self._adapter: str | None = None
        self._has_buckets = self._holds_lock = False
        self._began = time.monotonic()

    @property
    def server_ids(self) -> list[str]:
        return [info["server_id"] for info in self.servers.values()]

    async def load_adapter(self, name: str, content: bytes, version: str, checksum: str) -> None:
        """An adapter under a new name changes nothing, until the commit makes it the default."""
        query = {"lora_name": name, "weight_version": version, "checksum": checksum}
        await gather_or_cancel(
            server.connection.call("POST", "/load_lora_adapter_from_tensors", content, **query)
            for server in self.servers
        )
        self._adapter = name

    @property
    def servers_hold_the_base(self) -> bool:
        """Whether the last push was of an adapter too, and no server has missed it or restarted."""
        return bool(self._fleet.pushed_adapter) and all(each.is_current for each in self.servers)

    async def all_hold(self, checksum: str) -> bool:
        found = await gather_or_cancel(map(held_weights, self.servers))
        return all(held.checksum == checksum for _, held in found)

    async def begin(self, base_checksum: str | None = None) -> None:
        """Open a transaction on each server. Deltas need the checksum of their base."""
        await self._fleet.updating.acquire()
        self._holds_lock = True

        async def begin_on(server: ServerRecord) -> None:
            call = server.connection.call
            await call("POST", "/abort_weight_update")  # what a dead trainer left open
            reply = await call("POST", "/begin_weight_update", {"base_checksum": base_checksum})
            self._ids[server] = reply["transaction_id"]

        await gather_or_cancel(map(begin_on, self.servers))

    async def _post(self, server: ServerRecord, route: str, body: dict[str, Any] | bytes) -> Any:
        return await server.connection.call("POST", route, body, transaction_id=self._ids[server])

    async def stage(self, body: dict[str, Any] | bytes) -> None:
        self._has_buckets = True
        await gather_or_cancel(self._post(s, "/update_weights", body) for s in self.servers)

    async def commit(self, version: str, in_flight: str, checksum: str | None) -> Push:
        """`checksum` is that of the staged weights, or of the adapter if nothing is staged."""
        options = {"weight_version": version, "in_flight": in_flight, "default_lora": self._adapter}
        check = options | {"check_only": True, "checksum": checksum if self._has_buckets else None}
        # Wait for all checks, since a server refuses an abort while it is checking.
        _, refusals = await on_each(self._ids, lambda s: self._post(s, "/end_weight_update", check))
        if refusals:
            raise next(iter(refusals.values()))

        monitor, stalls = self._fleet.monitor, list[float]()
        base = monitor.expected.checksum if monitor.expected and not self._has_buckets else checksum

        async def switch(server: ServerRecord) -> tuple[str, HeldWeights]:
            stalls.append(
                (await self._post(server, "/end_weight_update", options))["stall_seconds"]
            )
            if base is None:
                return await held_weights(server)
            return self.servers[server]["server_id"], HeldWeights(version, base, self._adapter)

        with monitor.switching():
            switched, failed = await on_each(self.servers, switch)
            if not switched:
                raise next(iter(failed.values()))
            weights = next(iter(switched.values()))[1]
            monitor.expect(weights, switched, is_own_push=True)
        self._unlock()
        for server, error in failed.items():
            log.warning("%s missed version %s: %s", server.url, version, error)
        if any(held != weights for _, held in switched.values()):
            raise InvalidInput(
                "the servers read different weights from one path, or differ in dtype"
            )
        urls, seconds = [server.url for server in switched], time.monotonic() - self._began
        return Push(version, checksum or weights.checksum, urls, seconds, max(stalls))

    async def abort(self) -> None:
        try:
            _, failed = await on_each(
                self._ids, lambda s: self._post(s, "/abort_weight_update", {})
            )
        finally:
            self._unlock()
        for error in failed.values():
            if not isinstance(error, ServerLost):
                log.warning("could not abort the update: %s", error)

    def _unlock(self) -> None:
        if self._holds_lock:
            self._holds_lock = False
            self._fleet.updating.release()
