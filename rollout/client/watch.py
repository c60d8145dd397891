"""Look after servers that no request reaches: a restart would otherwise go unseen until a push."""

import asyncio

from rollout.client.fleet import Fleet, on_each
from rollout.client.server import RemoteServer

WATCH_SECONDS = 1.0


async def _release(server: RemoteServer) -> None:
    await server.call("POST", "/pause_generation", {"mode": "retract"})
    await server.call("POST", "/release_memory_occupation")


async def _watch(fleet: Fleet) -> None:
    while fleet.catch_up or fleet.releases:
        await asyncio.sleep(WATCH_SECONDS)
        if fleet.is_updating:
            continue
        known = {server: server.id for server in fleet.servers}
        infos, _ = await on_each(known, RemoteServer.quick_info)
        if fleet.is_updating:
            continue
        for server, info in infos.items():
            if server.is_current and server.id == known[server] not in (None, info["server_id"]):
                server.set_aside("it has restarted")
        async with fleet.releasing:
            awake = [server for server, info in infos.items() if info["state"] == "serving"]
            await on_each(awake if fleet.releases else [], _release)
        if len(fleet.current) < len(fleet.servers) and not fleet.releases:
            fleet.probe()


async def start_watching(fleet: Fleet) -> None:
    """It goes on while servers can catch up, or are meant to be released."""
    if fleet.watcher is None or fleet.watcher.done():
        fleet.watcher = asyncio.create_task(_watch(fleet))
