"""The sockets between an engine's process and whoever commands it, and how such a process ends."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn

import msgspec
import zmq

from rollout.errors import RolloutError
from rollout.protocol.calls import Answer, Call, Report

PING_MILLISECONDS, SILENCE_MILLISECONDS = 500, 3000


def exit_after(work: Callable[[], object]) -> NoReturn:
    """Run `work`, then exit without clean-up: other threads may be blocked in a collective."""
    try:
        work()
    except SystemExit as reason:
        print(f"rollout: {reason}", file=sys.stderr, flush=True)
        os._exit(1)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def in_background(work: Callable[[], object]) -> None:
    """Run `work` on a thread, and exit the process when it returns or raises."""
    threading.Thread(target=exit_after, args=(work,), daemon=True).start()


def new_socket(kind: int, peer: str | None = None) -> zmq.Socket[bytes]:
    """If `peer` names the other end, this process exits when that end dies or falls silent."""
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.set_hwm(0)
    if peer is not None:
        # ZeroMQ's own threads answer these, however busy Python is.
        socket.heartbeat_ivl, socket.heartbeat_timeout = PING_MILLISECONDS, SILENCE_MILLISECONDS
        events = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)

        def await_loss() -> NoReturn:
            events.recv_multipart()
            time.sleep(0.2)  # in an orderly shutdown we are killed by then, and log nothing
            raise SystemExit(f"lost {peer}")

        in_background(await_loss)
    return socket


def answers_to(call: Call, done: Future[Any]) -> list[Answer]:
    error = done.exception()
    if error is not None and not isinstance(error, RolloutError):
        traceback.print_exception(error)
        error = RolloutError(f"{type(error).__name__}: {error}")
    if call.id is None:
        return []
    if error is not None:
        return [Answer(call.id, error=(error.status, str(error)))]
    return [Answer(call.id, done.result())]


class Channel:
    """The receiving end of a caller's commands. Any thread may send reports back."""

    def __init__(self, addresses: tuple[str, str], peer: str | None = None) -> None:
        self._calls, self._reports = new_socket(zmq.PULL, peer), new_socket(zmq.PUSH)
        for socket, address in zip((self._calls, self._reports), addresses, strict=True):
            socket.ipv6 = "[" in address
            socket.connect(address)
        self._decoder = msgspec.msgpack.Decoder(Call)
        self._sending = threading.Lock()

    def receive(self) -> Call:
        return self._decoder.decode(self._calls.recv())

    def send(self, report: Report) -> None:
        data = msgspec.msgpack.encode(report)
        with self._sending:
            self._reports.send(data)

    def answer(self, call: Call, done: Future[Any]) -> None:
        if answers := answers_to(call, done):
            self.send(Report([], answers, None))

    def acknowledge(self, call: Call, error: tuple[int, str] | None = None) -> None:
        """Answer a call that has no result. `error` is an HTTP status and a message."""
        if call.id is not None:
            self.send(Report([], [Answer(call.id, error=error)], None))
