"""Run a user's reward function, so that one which hangs or crashes is never a score."""

import asyncio
import contextlib
import inspect
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import psutil
from msgspec.structs import asdict

from rollout.data.prompts import Row, copy_of
from rollout.data.reward_worker import RewardFailed, RewardWorker, pickled
from rollout.data.sample import Sample
from rollout.errors import InvalidInput
from rollout.runtime.interruption import Interrupted, Interruptible
from rollout.runtime.system import usable_cores
from rollout.runtime.tasks import contained
from rollout.runtime.threads import on_daemon_thread

THREADS = 32
DEFAULT_PROCESSES = 8  # at most, for a built-in reward that needs processes


Functions = Mapping[str, Callable[[Any, Row], Any]]  # each takes a sample, or a list of them


class Runners:
    """Runs named rewards off the event loop: on threads, or else in so many `processes`."""

    def __init__(self, functions: Functions, timeout: float, processes: int) -> None:
        if timeout <= 0 or processes < 0:
            raise InvalidInput("reward_timeout must be positive, and reward_processes not negative")
        self._isolated = {
            name: function
            for name, function in functions.items()
            if processes or getattr(function, "needs_process", False)
        }
        self._processes = _Processes(self._isolated, timeout)
        self._process_slots = asyncio.Semaphore(processes or min(usable_cores(), DEFAULT_PROCESSES))
        self._threads = _Threads(functions, timeout)
        self._thread_slots = asyncio.Semaphore(THREADS)

    async def run(self, name: str, subject: Any, row: Row) -> Any:
        """Raises `RewardFailed` or `TimeoutError`."""
        if name in self._isolated:
            async with self._process_slots:
                return await self._processes.run(name, subject, row)
        async with self._thread_slots:
            return await self._threads.run(name, subject, row)

    def close(self) -> None:
        self._processes.close()
        self._threads.close()


def _copy_of_samples(subject: Any) -> Any:
    if isinstance(subject, list):
        return list(map(_copy_of_samples, subject))
    return Sample(**copy_of(asdict(subject)))


class _Processes:
    def __init__(self, functions: Functions, timeout: float) -> None:
        self._functions = pickled(functions)
        self._timeout = timeout
        self._idle: list[RewardWorker] = []

    async def run(self, name: str, subject: Any, row: Row) -> Any:
        worker = self._idle.pop() if self._idle else RewardWorker(self._functions)
        try:
            running = on_daemon_thread(lambda: worker.run(name, subject, row, self._timeout))
            value = await asyncio.wrap_future(running)
        except BaseException:
            worker.kill()
            raise
        self._idle.append(worker)
        return value

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()


@dataclass(eq=False)
class _ThreadCall:
    code: Interruptible = field(default_factory=Interruptible)
    thread: tuple[int, int] | None = None  # its CPU clock and its native id, once it runs
    has_finished: bool = False  # though a busy event loop may not have heard of it yet
    rivals: set["_ThreadCall"] = field(default_factory=set)  # the first to run beside it

    def activity(self) -> tuple[float, bool]:
        """The CPU time of its thread and of the programs that it is running, such as a sample's
        tests, and whether any of them wants a core just now.
        """
        seconds = 0.0
        is_runnable = self.thread is None
        with contextlib.suppress(OSError, psutil.Error):  # any of them may just have ended
            if self.thread:
                clock, native_id = self.thread
                seconds += time.clock_gettime(clock)
                is_runnable = psutil.Process(native_id).status() == psutil.STATUS_RUNNING
                for each in self.code.programs():
                    seconds += sum(each.cpu_times()[:4])
                    is_runnable |= each.status() == psutil.STATUS_RUNNING
        return seconds, is_runnable


class _Threads:
    """Rewards in one process wait for each other: for a core, a lock or a judge's queue.

    That must not count as their own time. So one that is overdue gets as long again if a rival has
    just finished, or if it is computing beside rivals and has not had that much CPU time.
    """

    def __init__(self, functions: Functions, timeout: float) -> None:
        self._functions = functions
        self._timeout = timeout
        self._running: set[_ThreadCall] = set()
        self._abandoned: set[_ThreadCall] = set()  # still running, though nobody waits for them

    async def run(self, name: str, subject: Any, row: Row) -> Any:
        call = _ThreadCall(rivals=set(self._running))
        for other in self._running:
            if len(other.rivals) < THREADS:
                other.rivals.add(call)
        self._running.add(call)
        task = asyncio.create_task(self._call(call, name, subject, row))
        try:
            used = 0.0
            finished = 0
            while not (await asyncio.wait([task], timeout=self._timeout))[0]:
                before = used
                used, is_runnable = call.activity()
                is_computing = is_runnable or abs(used - before) > self._timeout / (4 * THREADS)
                is_starved = is_computing and used < self._timeout and bool(call.rivals)
                earlier, finished = finished, sum(each.has_finished for each in call.rivals)
                if finished == earlier and not is_starved and not call.has_finished:
                    raise TimeoutError
            return task.result()
        except TimeoutError:
            call.code.end()
            raise
        except asyncio.CancelledError:
            self._abandon(call)
            raise
        finally:
            if not call.code.is_awaited:  # or it has been cancelled, and may be cleaning up
                task.cancel()
            call.has_finished = task.done()
            call.rivals.clear()  # or each call would keep all earlier ones alive
            self._running.discard(call)

    def _abandon(self, call: _ThreadCall) -> None:
        """A function may be changing shared state, so it keeps its time. A coroutine ends now."""

        def end() -> None:
            self._abandoned.discard(call)
            call.code.end()

        if call.code.thread:
            self._abandoned.add(call)
            asyncio.get_running_loop().call_later(self._timeout, end)
        else:
            end()

    def close(self) -> None:
        for call in self._running | self._abandoned:
            call.code.end()

    async def _call(self, call: _ThreadCall, name: str, subject: Any, row: Row) -> Any:
        def work() -> Any:
            call.thread = (
                time.pthread_getcpuclockid(threading.get_ident()),
                threading.get_native_id(),
            )
            function, copies = self._functions[name], (_copy_of_samples(subject), copy_of(row))
            value = call.code.run(lambda: function(*copies))
            call.has_finished = not inspect.isawaitable(value)
            return value

        try:
            value = await asyncio.wrap_future(on_daemon_thread(work))
            if inspect.isawaitable(value):
                return await call.code.run_async(contained(value), self._timeout)
            return value
        except Interrupted:
            call.has_finished = True  # it has held up its rivals, which get their time again
            raise TimeoutError from None
        except Exception as error:
            hint = " (use reward_processes)" if "main thread" in str(error) else ""
            raise RewardFailed(f"raised {error!r}{hint}") from error
