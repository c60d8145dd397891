"""One weight update over several servers, committed in two phases.

First every server gets all of the update and checks it, and a single refusal ends it for all. Then
each switches. One that fails to is set aside, and gets no more requests until a later push.
Checkpoints on disk, a trainer's buckets and adapters all go this way.
"""

import logging
import time
from dataclasses import dataclass
from typing import Any

from rollout.client.fleet import Fleet, on_each
from rollout.client.server import HeldWeights, RemoteServer, ServerLost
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
    stall_seconds: float  # the longest that a server's generation stood still for the switch
    bytes_sent: int | None = None  # to each server, by a `WeightSync`
    changed_share: float | None = None  # of the elements, in a push of deltas


class FleetTransaction:
    def __init__(self, fleet: Fleet, servers: dict[RemoteServer, dict[str, Any]]) -> None:
        """`servers` is a survey of the fleet."""
        self.servers = servers
        self._fleet = fleet
        self._ids: dict[RemoteServer, str] = {}  # of the transactions that are open on them
        self._adapter: str | None = None
        self._has_buckets = False
        self._began = time.monotonic()

    @property
    def server_ids(self) -> list[str]:
        return [info["server_id"] for info in self.servers.values()]

    async def load_adapter(self, name: str, content: bytes, version: str, checksum: str) -> None:
        """An adapter under a new name changes nothing, until the commit makes it the default."""
        query = {"lora_name": name, "weight_version": version, "checksum": checksum}
        await gather_or_cancel(
            server.call("POST", "/load_lora_adapter_from_tensors", content, **query)
            for server in self.servers
        )
        self._adapter = name

    @property
    def servers_hold_the_base(self) -> bool:
        """Whether the last push was of an adapter too, and no server has missed it or restarted."""
        are_current = (s.is_current and s.id == x["server_id"] for s, x in self.servers.items())
        return self._fleet.pushed_adapter is not None and all(are_current)

    async def all_hold(self, checksum: str) -> bool:
        held = await gather_or_cancel(server.weights() for server in self.servers)
        return all(each.checksum == checksum for each in held)

    async def begin(self, base_checksum: str | None = None) -> None:
        """Open a transaction on each server. Deltas need the checksum of their base."""
        self._fleet.is_updating = True
        async with self._fleet.catching_up:  # which now ends with its bucket
            body = {"base_checksum": base_checksum}

        async def begin_on(server: RemoteServer) -> None:
            await server.call("POST", "/abort_weight_update")  # what a dead trainer left open
            reply = await server.call("POST", "/begin_weight_update", body)
            self._ids[server] = reply["transaction_id"]

        await gather_or_cancel(map(begin_on, self.servers))

    async def _post(self, server: RemoteServer, route: str, body: dict[str, Any] | bytes) -> Any:
        return await server.call("POST", route, body, transaction_id=self._ids[server])

    async def stage(self, body: dict[str, Any] | bytes) -> None:
        self._has_buckets = True
        await gather_or_cancel(self._post(s, "/update_weights", body) for s in self.servers)

    async def commit(self, version: str, in_flight: str, checksum: str | None) -> Push:
        """`checksum` is that of the staged weights, or of the adapter if nothing is staged."""
        options = {"weight_version": version, "in_flight": in_flight, "default_lora": self._adapter}
        check = options | {"check_only": True, "checksum": checksum if self._has_buckets else None}
        await gather_or_cancel(self._post(s, "/end_weight_update", check) for s in self._ids)

        switched, failed = await on_each(self.servers, lambda s: self._switch(s, options, checksum))
        for server, error in failed.items():
            log.warning("%s missed version %s: %s", server.url, version, error)
        if not switched:
            raise next(iter(failed.values()))
        for server in switched:
            server.id = self.servers[server]["server_id"]
        base = next(iter(switched.values()))[0]
        holders = [server for server, (held, _) in switched.items() if held == base]
        self._fleet.expect(HeldWeights(version, base, self._adapter), holders, is_own=True)
        self._fleet.is_updating = False
        if len(holders) < len(switched):
            raise InvalidInput(
                "the servers read different weights from one path, or differ in dtype"
            )
        stall = max(seconds for _, seconds in switched.values())
        urls = [server.url for server in holders]
        return Push(version, checksum or base, urls, time.monotonic() - self._began, stall)

    async def _switch(
        self, server: RemoteServer, options: dict[str, Any], checksum: str | None
    ) -> tuple[str, float]:
        """The checksum of the server's base weights afterwards, and the seconds that it stalled."""
        reply = await self._post(server, "/end_weight_update", options)
        if not self._has_buckets:
            assert self._fleet.expected is not None
            checksum = self._fleet.expected.checksum
        return checksum or (await server.weights()).checksum, reply["stall_seconds"]

    async def abort(self) -> None:
        self._fleet.is_updating = False
        _, failed = await on_each(self._ids, lambda s: s.call("POST", "/abort_weight_update"))
        for error in failed.values():
            if not isinstance(error, ServerLost):
                log.warning("could not abort the update: %s", error)
