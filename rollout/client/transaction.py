"""One weight update over several servers, committed in two phases."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

from rollout.client.fleet import Fleet, gather_or_cancel
from rollout.client.server import Server, ServerLost, Weights
from rollout.errors import InvalidInput, RolloutError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Push:
    """What came of an update."""

    weight_version: str
    checksum: str
    servers: list[str]  # those that now serve it
    seconds: float
    stall_seconds: float  # the longest that a server's generation stood still for the switch


class Transaction:
    def __init__(self, fleet: Fleet, servers: dict[Server, dict[str, Any]]) -> None:
        """`servers` is a survey of the fleet."""
        self.servers = servers
        self._fleet = fleet
        self._ids: dict[Server, str] = {}
        self._began = time.monotonic()

    async def begin(self) -> None:
        async def begin_on(server: Server) -> None:
            await server.call("POST", "/abort_weight_update")  # what a dead trainer left open
            self._ids[server] = (await server.call("POST", "/begin_weight_update"))[
                "transaction_id"
            ]

        await gather_or_cancel(map(begin_on, self.servers))

    async def _post(self, server: Server, route: str, body: dict[str, Any] | bytes) -> Any:
        return await server.call("POST", route, body, transaction_id=self._ids[server])

    async def stage(self, body: dict[str, Any] | bytes) -> None:
        await gather_or_cancel(
            self._post(server, "/update_weights", body) for server in self.servers
        )

    async def commit(
        self, version: str, in_flight: str, checksum: str | None, adapter: str | None = None
    ) -> Push:
        """No server switches unless all have passed the check. After that, each is on its own."""
        options = {"weight_version": version, "in_flight": in_flight}
        check = options | {"check_only": True, "checksum": checksum}
        await gather_or_cancel(self._post(s, "/end_weight_update", check) for s in self.servers)

        async def switch(server: Server) -> tuple[float, str]:
            reply = await self._post(server, "/end_weight_update", options)
            if adapter and not (await server.weights(Weights(version, "", adapter))).adapter:
                raise ServerLost("it came up after the adapter was sent")
            return reply["stall_seconds"], checksum or (await server.weights()).checksum

        outcomes = await asyncio.gather(*map(switch, self.servers), return_exceptions=True)
        switched: dict[Server, tuple[float, str]] = {}
        for server, outcome in zip(self.servers, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                log.warning("%s missed version %s: %s", server.url, version, outcome)
            else:
                switched[server], server.id = outcome, self.servers[server]["server_id"]
        if not switched:
            raise outcomes[0] if isinstance(outcomes[0], BaseException) else AssertionError
        digest = next(iter(switched.values()))[1]
        holders = [server for server, (_, own) in switched.items() if own == digest]
        self._fleet.expect(Weights(version, digest, adapter), holders)
        if len(holders) < len(switched):
            raise InvalidInput(
                "the servers read different weights from one path, or differ in dtype"
            )
        stall = max(seconds for seconds, _ in switched.values())
        urls = [server.url for server in holders]
        return Push(version, digest, urls, time.monotonic() - self._began, stall)

    async def abort(self) -> None:
        async def abort_on(server: Server) -> None:
            try:
                await server.call("POST", "/abort_weight_update")
            except RolloutError as error:
                if not isinstance(error, ServerLost):
                    log.warning("could not abort the update: %s", error)

        await asyncio.gather(*map(abort_on, self._ids))
