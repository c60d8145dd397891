"""A process that runs a reward on its main thread, where signals work and a kill ends any hang."""

import asyncio
import contextlib
import inspect
import os
import pickle
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from rollout.data.prompts import Row
from rollout.errors import InvalidInput
from rollout.runtime.interruption import kill_all, with_descendants
from rollout.runtime.threads import end_with_parent

START_SECONDS = 600.0  # for the imports of the reward's module


class RewardFailed(Exception):
    """Its text completes the sentence "the reward ..."."""


def pickled(value: Any) -> bytes:
    """Lambdas and the main script's functions go by value, so no worker runs that script."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise InvalidInput(
            f"reward_processes: the reward and the rows must pickle: {error}"
        ) from None


class RewardWorker:
    def __init__(self, functions: bytes) -> None:
        self._functions: bytes | None = functions  # until it has been sent
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # so that a kill also ends the programs that it started
            )

    def run(self, name: str, subject: Any, row: Row, timeout: float) -> Any:
        """Blocks. The timeout leaves out the process's start."""
        if self._functions:
            self._exchange(self._functions, START_SECONDS)
            self._functions = None
        return self._exchange(pickled((name, subject, row)), timeout)

    def _exchange(self, message: bytes, timeout: float) -> Any:
        try:
            self._pipe.send_bytes(message)
            answer = self._pipe.recv() if self._pipe.poll(timeout) else None
        except (EOFError, OSError):
            raise RewardFailed("ended its process") from None
        if answer is None:
            raise TimeoutError
        value, error = answer
        if error:
            raise RewardFailed(f"raised {error}")
        return value

    def kill(self) -> None:
        family = with_descendants([self._process.pid])  # some may have left its process group
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        kill_all(family)
        self._process.wait()


def _serve(pipe: Connection) -> None:
    end_with_parent()
    loop = asyncio.new_event_loop()
    functions = None
    while True:
        message = pipe.recv_bytes()
        try:
            if functions is None:
                functions, value = pickle.loads(message), None
            else:
                name, subject, row = pickle.loads(message)
                if inspect.isawaitable(value := functions[name](subject, row)):
                    value = loop.run_until_complete(value)
            pipe.send((value, None))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            pipe.send((None, repr(error)))


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        _serve(Connection(int(sys.argv[1])))
