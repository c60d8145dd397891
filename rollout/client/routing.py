"""Send each call to a current server, and to another if that one is lost."""

import asyncio
import contextlib
import random
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from rollout.client.connection import ServerLost
from rollout.client.fleet import Fleet
from rollout.client.records import ServerRecord
from rollout.errors import Conflict, Overloaded


class FleetRouter:
    def __init__(self, fleet: Fleet, max_retries: int) -> None:
        self._fleet = fleet
        self._max_retries = max_retries
        self._calls = Counter[ServerRecord]()  # in flight
        self._members = Counter[Hashable]()
        self._server_of_group: dict[Hashable, ServerRecord] = {}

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

    async def _choose(self, group: Hashable) -> ServerRecord:
        current = await self._fleet.current()
        if (server := self._server_of_group.get(group)) is None or not server.is_current:
            server = min(current, key=self._calls.__getitem__)
            if group in self._members:
                self._server_of_group[group] = server
        return server

    async def post(self, route: str, body: dict[str, Any], group: Hashable = None) -> Any:
        monitor, retries = self._fleet.monitor, 0
        while True:
            server = await self._choose(group)
            # Given its id, a server refuses the request if it has restarted since it was checked.
            known = {"server_id": server.id, "lora_path": self._fleet.pushed_adapter}
            self._calls[server] += 1
            try:
                return await server.connection.call(
                    "POST", route, body | known if monitor.expected else body
                )
            except Overloaded:  # it is alive and working, so this is a wait and no failure
                await asyncio.sleep(random.SystemRandom().uniform(0.5, 1.5))
            except (ServerLost, Conflict) as error:
                if known["server_id"] == server.id:  # or else the monitor knows more already
                    monitor.note_failure(server, getattr(error, "problem", "it has restarted"))
                if (retries := retries + 1) > self._max_retries:
                    raise
            finally:
                self._calls[server] -= 1
