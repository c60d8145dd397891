"""The trainer's end of the side group through which it broadcasts to its servers."""

import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import httpx
import torch.distributed as dist
from torch import Tensor

from rollout.side_group import build_backend, start_broadcast
from trainer_bridge.blocking import RolloutClient
from trainer_bridge.fleet import gather_or_cancel
from trainer_bridge.server import Server, ServerLost

NAME = "trainer_bridge"
LIMIT = timedelta(minutes=10)


def _address_towards(url: str) -> str:
    """Our address on the route to a server. Connecting a datagram socket sends nothing."""
    family, kind, _, _, target = socket.getaddrinfo(httpx.URL(url).host, 9, type=socket.SOCK_DGRAM)[
        0
    ]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def _in_background(action: Callable[[], Any]) -> Future[Any]:
    done: Future[Any] = Future()

    def run() -> None:
        try:
            done.set_result(action())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return done


def _await(is_done: Callable[[], bool], servers: Future[Any]) -> None:
    """A collective may never notice that a server has died. The calls to the servers do."""
    began = time.monotonic()
    while not is_done():
        if servers.done():
            servers.result()
        time.sleep(min((time.monotonic() - began) / 10, 0.01))


class Group:
    def __init__(
        self, client: RolloutClient, servers: list[Server], backend: str, address: str | None
    ) -> None:
        address, size = address or _address_towards(servers[0].url), len(servers) + 1
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family)  # not on every interface
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            address, port, size, True, LIMIT, False, master_listen_fd=listener.detach()
        )
        body = {"master_address": address, "master_port": port, "world_size": size}
        body |= {"group_name": NAME, "backend": backend}

        async def join() -> None:
            await gather_or_cancel(
                server.call("POST", "/init_weights_update_group", body | {"rank_offset": rank})
                for rank, server in enumerate(servers, 1)
            )

        joined = client._start(join())
        built = _in_background(lambda: build_backend(backend, store, NAME, 0, size, LIMIT))
        try:
            _await(built.done, joined)
            self._backend = [built.result()]
            joined.result()
        except RuntimeError as error:
            raise ServerLost(f"the update group could not be formed: {error}") from None
        finally:
            joined.cancel()

    def broadcast(self, tensor: Tensor, staged: Future[None]) -> None:
        try:
            work = start_broadcast(self._backend[0], tensor)
            _await(work.is_completed, staged)
            work.wait()
        except RuntimeError as error:
            raise ServerLost(f"the broadcast failed: {error}") from None

    def close(self) -> None:
        """Off this thread: a gloo backend's end waits for its last broadcast, however long."""
        _in_background(lambda: self._backend.pop().abort())
