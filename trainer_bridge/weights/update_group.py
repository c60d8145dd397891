"""The trainer's end of the process group through which it broadcasts to its servers."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import httpx
from torch import Tensor

from rollout.client.connection import ServerLost
from rollout.client.records import ServerRecord
from rollout.runtime.loop_thread import LoopThread
from rollout.runtime.process_groups import (
    PendingBroadcast,
    address_towards,
    build_backend,
    host_store,
)
from rollout.runtime.tasks import gather_or_cancel
from rollout.runtime.threads import on_daemon_thread

GROUP_NAME = "trainer_bridge"
CLOSE_SECONDS = 3.0
LIMIT = timedelta(minutes=10)


def _await(is_done: Callable[[], bool], servers: Future[Any]) -> None:
    """A collective may never notice that a server has died. The calls to the servers do."""
    began = time.monotonic()
    while not is_done():
        if servers.done():
            servers.result()
        time.sleep(min((time.monotonic() - began) / 10, 0.01))


class UpdateGroup:
    def __init__(
        self, loop: LoopThread, servers: dict[ServerRecord, int], backend: str, address: str | None
    ) -> None:
        """`servers` maps each server to its number of ranks."""
        address = address or address_towards(httpx.URL(next(iter(servers)).url).host)
        *offsets, size = itertools.accumulate(servers.values(), initial=1)
        store = host_store(address, 0, LIMIT)
        body = {"master_address": address, "master_port": store.port, "world_size": size}
        body |= {"group_name": GROUP_NAME, "backend": backend}

        async def join() -> None:
            await gather_or_cancel(
                server.connection.call(
                    "POST", "/init_weights_update_group", body | {"rank_offset": rank}
                )
                for rank, server in zip(offsets, servers, strict=True)
            )

        joined = loop.start(join())
        built = on_daemon_thread(
            lambda: build_backend(backend, store, GROUP_NAME, 0, size, LIMIT, address)
        )
        try:
            _await(built.done, joined)
            self._backend = [built.result()]  # in a list, for `close` to hand to a thread
            joined.result()
        except RuntimeError as error:
            raise ServerLost(f"the update group could not be formed: {error}") from None
        finally:
            joined.cancel()

    def broadcast(self, tensor: Tensor, staged: Future[None]) -> None:
        try:
            work = PendingBroadcast(self._backend[0], tensor)
            _await(work.is_completed, staged)
            work.wait()
        except RuntimeError as error:
            raise ServerLost(f"the broadcast failed: {error}") from None

    def close(self) -> None:
        """Destroy the backend on a thread, since gloo waits for its last broadcast without limit.

        We wait a little for that thread: one that ends while Python exits aborts the process.
        """
        wait([on_daemon_thread(lambda: self._backend.pop().abort())], CLOSE_SECONDS)
