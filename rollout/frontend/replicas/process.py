"""Start a replica's processes, talk to its rank 0, and notice when one dies or hangs."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from rollout.errors import Unavailable
from rollout.frontend.replicas.placement import placements
from rollout.protocol.calls import Report, UnansweredCalls
from rollout.protocol.commands import Command
from rollout.protocol.messages import Output, Placement, Status, addresses
from rollout.protocol.settings import Settings

WORKER = "rollout.engine.process.worker"
TICK_SECONDS = 0.1
LONGEST_SOCKET_FOLDER = 70  # a socket's path holds about 100 bytes


def private_folder() -> str:
    is_short = len(os.fsencode(tempfile.gettempdir())) <= LONGEST_SOCKET_FOLDER
    return tempfile.mkdtemp(prefix="rollout-", dir=None if is_short else "/tmp")


def _spawn(placement: Placement) -> subprocess.Popen[bytes]:
    # The same package as ours, and not one that happens to lie in the working folder (-P).
    root = str(Path(__file__).parents[3])
    path = [] if root in sys.path[1:] else [root]
    path += filter(None, [os.environ.get("PYTHONPATH")])
    return subprocess.Popen(
        [sys.executable, "-P", "-m", WORKER, msgspec.json.encode(placement).decode()],
        stdin=subprocess.PIPE,  # it exits when this closes
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
        start_new_session=True,  # Ctrl-C is ours to handle
    )


class RankProcesses:
    """The processes of a replica's ranks on this node."""

    def __init__(self, placements: list[Placement]) -> None:
        self._processes = {placement.rank: _spawn(placement) for placement in placements}

    def ended(self) -> str | None:
        for rank, process in self._processes.items():
            if (code := process.poll()) is not None:
                how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
                return f"the engine's process (rank {rank}) {how}"
        return None

    def kill(self) -> None:
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.communicate()  # closes its input and reaps it


class EngineProcess:
    """One replica, as the front end sees it."""

    status: Status  # the latest; there is one as soon as `Start` is answered

    def __init__(
        self, settings: Settings, replica: int, on_output: Callable[[Output], None]
    ) -> None:
        self.folder = private_folder()
        self.stopped: asyncio.Future[str] = asyncio.Future()  # with the reason
        self._on_output = on_output
        self._unanswered = UnansweredCalls()
        self._silent_ticks = 0

        self._context = zmq.asyncio.Context()
        self._calls, self._reports = self._context.socket(zmq.PUSH), self._context.socket(zmq.PULL)
        for socket, address in zip(
            (self._calls, self._reports), addresses(self.folder), strict=True
        ):
            socket.set_hwm(0)
            socket.bind(address)
        self._ranks = RankProcesses(placements(settings, replica, self.folder))
        self._tasks = [
            asyncio.create_task(job)
            for job in (self._read(), self._watch(settings.watchdog_timeout))
        ]

    def send(self, command: Command, answer: asyncio.Future[Any] | None = None) -> None:
        """Send without waiting. Commands arrive in the order sent."""
        if self.stopped.done():
            raise Unavailable(self.stopped.result())
        self._calls.send(self._unanswered.encode(command, answer))

    def call(self, command: Command) -> asyncio.Future[Any]:
        self.send(command, answer := asyncio.Future[Any]())
        return answer

    async def _read(self) -> None:
        decoder = msgspec.msgpack.Decoder(Report)
        try:
            while True:
                self._absorb(decoder.decode(await self._reports.recv()))
        except Exception as error:
            self.stop(f"the engine's report could not be handled: {error!r}")

    def _absorb(self, report: Report) -> None:
        if report.status is not None:
            self.status = report.status
            self._silent_ticks = 0
        for output in report.outputs:
            self._on_output(output)
        self._unanswered.resolve(report.answers)

    async def _watch(self, timeout: float) -> None:
        # Ticks are counted, not seconds: if this process was itself held up, the engine is not
        # to blame. Loading may take any time.
        while (reason := self._ranks.ended()) is None:
            await asyncio.sleep(TICK_SECONDS)
            self._silent_ticks += hasattr(self, "status")
            if self._silent_ticks * TICK_SECONDS > timeout:
                return self.stop(
                    f"the engine was stuck for over {timeout:g} s (--watchdog-timeout)"
                )
        self.stop(reason)

    def stop(self, reason: str) -> None:
        if self.stopped.done():
            return
        self.stopped.set_result(reason)
        for task in self._tasks:
            task.cancel()
        self._unanswered.fail(Unavailable.status, reason)
        self._ranks.kill()
        self._calls.close(linger=0)
        self._reports.close(linger=0)
        self._context.term()
        shutil.rmtree(self.folder, ignore_errors=True)
