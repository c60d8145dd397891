"""Tracks whether this client has paused its servers, or made them free their GPU memory."""

import asyncio

from rollout.client.fleet import Fleet, on_each
from rollout.client.monitor import SLOW_SECONDS, WATCH_SECONDS
from rollout.client.records import ServerRecord
from rollout.protocol.messages import PauseMode

_RELEASED = ["weights", "kv_cache"]  # the graphs stay, since capturing them again takes seconds


class Holds:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._is_paused = False
        self._releases = 0  # the `released` blocks that are open
        self._moving_memory = asyncio.Lock()
        self._keeper: asyncio.Task[None] | None = None

    @property
    def is_released(self) -> bool:
        return self._releases > 0

    @property
    def is_held(self) -> bool:
        return self._is_paused or self.is_released

    async def interrupt(self, pause: bool) -> int:
        self._is_paused |= pause
        replies = await self._fleet.call_all("/interrupt", pause=pause)
        return sum(reply["num_interrupted_requests"] for reply in replies)

    async def pause(self, mode: PauseMode) -> None:
        self._is_paused = True
        await self._fleet.call_all("/pause_generation", mode=mode)

    async def resume(self) -> None:
        await self._fleet.call_all("/continue_generation")
        self._is_paused = False

    async def release(self) -> None:
        self._releases += 1
        if self._releases == 1:
            async with self._moving_memory:
                await self._fleet.call_all("/pause_generation", mode="retract")
                await self.free_memory()
                self._keeper = asyncio.create_task(self._keep_released())

    async def free_memory(self) -> None:
        await self._fleet.call_all("/release_memory_occupation", tags=_RELEASED)

    async def restore(self) -> None:
        self._releases = max(self._releases - 1, 0)
        if not self._releases:
            async with self._moving_memory:
                self.close()
                await self._fleet.call_all("/resume_memory_occupation")
                if not self._is_paused:
                    await self.resume()

    async def _keep_released(self) -> None:
        """A server that restarts takes its memory again, which the trainer may be using."""

        async def release_if_awake(server: ServerRecord) -> None:
            info = await self._fleet.monitor.look(server, SLOW_SECONDS)
            if info and info["state"] == "serving":
                await server.connection.call("POST", "/pause_generation", {"mode": "retract"})
                await server.connection.call(
                    "POST", "/release_memory_occupation", {"tags": _RELEASED}
                )

        while True:
            await asyncio.sleep(WATCH_SECONDS)
            async with self._moving_memory:
                await on_each(self._fleet.monitor.servers, release_if_awake)

    def close(self) -> None:
        if self._keeper:
            self._keeper.cancel()
