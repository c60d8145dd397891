"""End a user's function that runs inside this process, with the programs that it has started.

Python cannot kill a thread, but it can raise an exception in one, which arrives at the thread's
next bytecode. So a call into C ends only once it returns. Killing the programs makes a wait for
them return. A coroutine is ended by cancelling it, unless it never gives the event loop back: the
exception is then raised in the loop's thread, and only while that runs a step of this coroutine.
"""

import asyncio
import contextlib
import ctypes
import functools
import sys
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator, Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import psutil

CLEANUP_SECONDS = 3.0  # that ended code has for its `finally` blocks
REPEAT_SECONDS = 0.5  # after those, for code that catches the exception

_programs: ContextVar[list[Any] | None] = ContextVar("programs", default=None)


class Interrupted(BaseException):
    """It is no `Exception`, so that the user's `except Exception` lets it pass."""


def with_descendants(pids: Iterable[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            found += [process := psutil.Process(pid), *process.children(recursive=True)]
    return found


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def children_of(thread: threading.Thread) -> list[int]:
    with contextlib.suppress(OSError):
        path = Path(f"/proc/self/task/{thread.native_id}/children")
        return list(map(int, path.read_text().split()))
    return []


@functools.cache
def _track_programs() -> None:
    """Coroutines share a thread, so only the context tells which of them starts a program."""

    def note(event: str, _: object) -> None:
        if event == "subprocess.Popen" and (programs := _programs.get()) is not None:
            programs.append(sys._getframe(1).f_locals.get("self"))  # the event carries no pid

    sys.addaudithook(note)


class Interruptible:
    """One call of a user's function, which any thread may `end`."""

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None  # while it runs the user's code
        self._since = 0.0
        self._task: asyncio.Task[Any] | None = None  # if it is a coroutine
        self._is_ended = False
        self._programs: list[Any] = []  # `Popen`s
        self._lock = threading.Lock()

    @property
    def is_awaited(self) -> bool:
        return self._task is not None

    def run(self, function: Callable[[], Any]) -> Any:
        """Call it on this thread. Raises `Interrupted` if it is ended."""
        try:
            try:
                with self._lock:
                    if self._is_ended and self._task is None:
                        raise Interrupted
                    self.thread, self._since = threading.current_thread(), time.monotonic()
                return function()
            finally:
                self._leave()
        except Interrupted:
            self._leave()  # it may have arrived during the first attempt
            raise

    def _leave(self) -> None:
        with self._lock:
            self.thread = None
        if self._is_ended and self._task is None:  # later, they would pass to another thread
            kill_all(with_descendants(children_of(threading.current_thread())))

    async def run_async(self, work: Coroutine[Any, Any, Any], longest_step: float) -> Any:
        """Await it, and raise `Interrupted` if it holds the event loop for so many seconds."""
        _track_programs()
        _programs.set(self._programs)
        self._task = asyncio.current_task()
        done = threading.Event()

        def watch() -> None:
            while not done.wait(REPEAT_SECONDS):
                self._interrupt(if_running_for=longest_step)

        threading.Thread(target=watch, daemon=True).start()
        try:
            return await self._step_by_step(work)
        finally:
            done.set()

    @types.coroutine
    def _step_by_step(self, work: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        step = functools.partial(work.send, None)
        while True:
            try:
                awaited = self.run(step)
            except StopIteration as stop:
                return stop.value
            try:
                step = functools.partial(work.send, (yield awaited))
            except BaseException as error:  # a cancellation, which is the coroutine's to handle
                step = functools.partial(work.throw, error)

    def programs(self) -> list[psutil.Process]:
        """Those that it has started and that still run, with their descendants."""
        pids = [each.pid for each in self._programs if each.pid and each.returncode is None]
        thread = self.thread
        return with_descendants(
            pids + (children_of(thread) if thread and self._task is None else [])
        )

    def _interrupt(self, if_running_for: float = 0.0) -> bool:
        """Returns whether it was running."""
        with self._lock:
            thread = self.thread
            if not thread or not thread.ident or time.monotonic() - self._since < if_running_for:
                return False
            programs = self.programs()
            raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in(ctypes.c_ulong(thread.ident), ctypes.py_object(Interrupted))
        kill_all(programs)
        return True

    def _strike(self) -> bool:
        """Try once to end it, and return whether it was still running."""
        if self._task is None:
            return self._interrupt()
        kill_all(self.programs())
        if self._task.done() or self._task.get_loop().is_closed():
            return False
        self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        return True

    def end(self) -> None:
        """Does not wait."""

        def insist() -> None:
            time.sleep(CLEANUP_SECONDS)
            while self._strike():
                time.sleep(REPEAT_SECONDS)

        was_ended, self._is_ended = self._is_ended, True
        if not was_ended and self._strike():
            threading.Thread(target=insist, daemon=True).start()
