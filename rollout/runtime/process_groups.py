"""Process groups over NCCL or gloo: a trainer with its servers, or the ranks of a replica.

Rank 0 hosts the store. The backend is built straight on that store, under the
key prefixes that AReaL's, slime's and SGLang's helpers use, so no default group is needed.
"""

import contextlib
import os
import socket
import threading
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.protocol.weight_commands import JoinGroup
from rollout.runtime.threads import on_daemon_thread

_HOST = "NCCL_HOSTID"
# torch gives each NCCL group a watchdog, which by default ends the process on a failure.
_GENTLE_WATCHDOG = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2", "TORCH_NCCL_ENABLE_MONITORING": "0"}
# Even a watchdog that spares the process flags the failure for all of it, and a trainer's own group
# then aborts eight minutes later. A group with blocking waits has no watchdog.
_NO_WATCHDOG = {"TORCH_NCCL_BLOCKING_WAIT": "1"}
_environment_lock = threading.Lock()


def address_towards(host: str) -> str:
    """Our address on the route to a host. Connecting a datagram socket sends nothing."""
    family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def gpu_identity(index: int) -> str:
    """How NCCL tells GPUs apart. It refuses a group in which two ranks have the same one."""
    return f"{os.environ.get(_HOST, '')}{torch.cuda.get_device_properties(index).uuid}"


def allow_gpu_sharing() -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    os.environ[_HOST] = f"{uuid.uuid4().hex}/"


def host_store(address: str, port: int, timeout: timedelta) -> dist.TCPStore:
    """A store that listens at one address, not on every interface. Port 0 picks a free one."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, None, True, timeout, False, master_listen_fd=listener.detach()
    )


def build_backend(
    kind: str,
    store: dist.Store,
    name: str,
    rank: int,
    size: int,
    timeout: timedelta,
    address: str = "127.0.0.1",
    is_polled: bool = True,
) -> Any:
    """Over gloo, this listens at `address` and returns once every rank has called it.

    If `is_polled`, the caller looks for failures itself, and a wait over NCCL blocks its thread.
    """
    for prefix in (name, f"{name}/", "cuda/" if kind == "nccl" else "cpu/"):
        store = dist.PrefixStore(prefix, store)
    if kind == "gloo" and "GLOO_SOCKET_IFNAME" in os.environ:
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    if kind == "gloo":  # left alone, it would listen wherever the host's name points
        gloo: Any = dist.ProcessGroupGloo
        chosen = gloo._Options()
        chosen._devices = [gloo.create_device(hostname=address)]
        chosen._timeout = timeout
        return gloo(store, rank, size, chosen)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    with _environment(_NO_WATCHDOG if is_polled else _GENTLE_WATCHDOG):
        return dist.ProcessGroupNCCL(store, rank, size, options)


def join_as_client(group: JoinGroup, rank: int, timeout: float, own_address: str) -> Any:
    """The backend of a server's rank in a trainer's group."""
    limit = timedelta(seconds=timeout)
    store = dist.TCPStore(group.address, group.port, group.world_size, False, limit)
    return build_backend(
        group.backend, store, group.name, rank, group.world_size, limit, own_address
    )


@contextlib.contextmanager
def _environment(wanted: dict[str, str]) -> Iterator[None]:
    with _environment_lock:
        before = {key: os.environ[key] for key in wanted if key in os.environ}
        os.environ.update(wanted)
        try:
            yield
        finally:
            for key in wanted:
                del os.environ[key]
            os.environ.update(before)


class PendingBroadcast:
    """A broadcast from rank 0 that is under way.

    Even starting one can block: NCCL connects inside a group's first, and waits for every rank.
    """

    def __init__(self, backend: Any, tensor: Tensor) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

        def start() -> Any:
            if stream is not None:
                torch.cuda.set_device(tensor.device)
                torch.cuda.set_stream(stream)
            return backend.broadcast([tensor], options)

        self._started = on_daemon_thread(start)

    def is_completed(self) -> bool:
        return self._started.done() and self._started.result().is_completed()

    def wait(self) -> None:
        """Raises what went wrong, if anything."""
        self._started.result().wait()
