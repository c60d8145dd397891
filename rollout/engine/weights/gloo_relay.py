"""Receive gloo broadcasts in a process of their own.

gloo aborts its process when a message is longer than the buffer that awaits it. So each group's
member is a relay process, which receives into memory that it shares with the rank. A bad broadcast
then costs only its group, and a good one is not copied again.

Importing torch takes seconds, so a rank starts one fork server, which forks a relay for each group.

    rank                                  relay
    Join               ------------->     joins the group
    map, unmap         ------------->     holds one bucket's buffer
    receive            ------------->     takes one broadcast into it
                       <-------------     after a join or a broadcast: an error's text, or none
"""

import contextlib
import functools
import math
import mmap
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading

import torch
import torch.distributed as dist
from msgspec import Struct, msgpack
from setproctitle import setproctitle
from torch import Tensor

from rollout.protocol.weight_commands import JoinGroup
from rollout.runtime.process_groups import join_as_client

_MESSAGE_BYTES = 2**16
_NO_MEMORY = torch.empty(0, dtype=torch.uint8)


class _RelayJoin(Struct):
    group: JoinGroup
    rank: int
    timeout: float
    own_address: str


def _channel_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _mapped(descriptor: int, size: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)


@functools.cache
def _fork_server() -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """It exits when its channel closes, so it never outlives the rank."""
    ours, theirs = _channel_pair()
    with theirs:
        return ours, subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )


class GlooRelay:
    """The rank's end of one relay. Its methods raise `OSError` or `RuntimeError`."""

    def __init__(self, group: JoinGroup, rank: int, timeout: float, own_address: str) -> None:
        if _fork_server()[1].poll() is not None:  # something has killed it
            _fork_server.cache_clear()
        self._channel, theirs = _channel_pair()
        with theirs:
            socket.send_fds(_fork_server()[0], [b"fork"], [theirs.fileno()])
        self._channel.send(msgpack.encode(_RelayJoin(group, rank, timeout, own_address)))
        self._finish("the process that was to join it has ended")

    def allocate(self, size: int) -> Tensor:
        """uint8 [size]. Until `release`, broadcasts arrive at its start."""
        with open(os.memfd_create("rollout-broadcast"), "r+b") as file:
            file.truncate(size)
            socket.send_fds(self._channel, [msgpack.encode(["map", size])], [file.fileno()])
            return _mapped(file.fileno(), size)

    def release(self) -> None:
        with contextlib.suppress(OSError):  # a relay that has died holds no memory
            self._channel.send(msgpack.encode(["unmap", 0]))

    def start(self, tensor: Tensor) -> None:
        self._channel.send(msgpack.encode(["receive", tensor.nbytes]))

    def has_arrived(self, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        if is_ready := bool(poller.poll(math.ceil(1000 * seconds))):
            self._finish("gloo aborted, as it does on a broadcast that is longer than declared")
        return is_ready

    def _finish(self, if_it_died: str) -> None:
        answer = self._channel.recv(_MESSAGE_BYTES)
        if error := msgpack.decode(answer) if answer else if_it_died:
            raise RuntimeError(error)

    def close(self) -> None:
        self._channel.close()


def _exit_on_hangup(channel: socket.socket) -> None:
    """Exit when the channel closes, even if the main thread is stuck in a collective."""
    poller = select.poll()
    poller.register(channel, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _relay(channel: socket.socket) -> None:
    threading.Thread(target=_exit_on_hangup, args=(channel,), daemon=True).start()
    join = msgpack.decode(channel.recv(_MESSAGE_BYTES), type=_RelayJoin)
    backend = join_as_client(join.group, join.rank, join.timeout, join.own_address)
    from_rank_0 = dist.BroadcastOptions()
    from_rank_0.rootRank = 0
    memory = _NO_MEMORY
    channel.send(msgpack.encode(None))
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, _MESSAGE_BYTES, 1)
        match msgpack.decode(message):
            case ["map", size]:
                memory = _mapped(descriptors[0], size)
                os.close(descriptors[0])
            case ["unmap", _]:
                memory = _NO_MEMORY
            case ["receive", size]:
                backend.broadcast([memory[:size]], from_rank_0).wait()
                channel.send(msgpack.encode(None))


def _serve_forks() -> None:
    setproctitle("rollout::gloo relay")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # updates go on while the server drains
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system reaps the relays
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    requests = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(requests, _MESSAGE_BYTES, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as channel:
            if os.fork() == 0:
                try:
                    requests.close()
                    _relay(channel)
                except Exception as error:
                    channel.send(msgpack.encode(str(error)[:4096] or repr(error)))
                finally:
                    os._exit(0)
    os._exit(0)  # torch is slow to shut down


if __name__ == "__main__":
    _serve_forks()
