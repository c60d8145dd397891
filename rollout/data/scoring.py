"""Run a user's reward function, so that one which hangs or crashes is never a score."""

import asyncio
import contextlib
import inspect
import math
import threading
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import asdict

from rollout.data.prompts import Row, copy_of
from rollout.data.reward_worker import RewardFailed, RewardWorker, pickled
from rollout.data.rewards import Reward
from rollout.data.sample import Sample
from rollout.errors import InvalidInput, RolloutError
from rollout.runtime.system import usable_cores
from rollout.runtime.threads import on_daemon_thread

THREADS = 32
DEFAULT_PROCESSES = 8  # at most, for a built-in reward that needs processes


class Scorer:
    """Runs a reward off the event loop: on threads, or else in so many `processes`."""

    def __init__(self, reward: Reward, timeout: float, processes: int = 0) -> None:
        if timeout <= 0 or processes < 0:
            raise InvalidInput("reward_timeout must be positive, and reward_processes not negative")
        if getattr(reward, "needs_process", False):
            processes = processes or min(usable_cores(), DEFAULT_PROCESSES)
        self._runner = (_Processes if processes else _Threads)(reward, timeout)
        self._slots = asyncio.Semaphore(processes or THREADS)
        self._timeout = timeout

    async def score(self, sample: Sample, row: Row, where: str) -> float:
        async with self._slots:
            try:
                value = await self._runner.run(sample, row)
            except RewardFailed as failure:
                raise RolloutError(f"the reward {failure} on {where}") from failure.__cause__
            except TimeoutError:
                raise RolloutError(
                    f"the reward took over {self._timeout:g} seconds on {where}"
                ) from None
        return checked_reward(value, where)

    def close(self) -> None:
        if isinstance(self._runner, _Processes):
            self._runner.close()


class _Processes:
    def __init__(self, reward: Reward, timeout: float) -> None:
        self._reward = pickled(reward)
        self._timeout = timeout
        self._idle: list[RewardWorker] = []

    async def run(self, sample: Sample, row: Row) -> Any:
        worker = self._idle.pop() if self._idle else RewardWorker(self._reward)
        try:
            running = on_daemon_thread(lambda: worker.run(sample, row, self._timeout))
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
    thread: tuple[int, int] | None = None  # its CPU clock and its native id, once it runs
    has_finished: bool = False
    rivals: set["_ThreadCall"] = field(default_factory=set)  # the first to run beside it

    def cpu_seconds(self) -> float:
        """Of its thread, and of the programs that it is running, such as a sample's tests."""
        seconds = 0.0
        with contextlib.suppress(OSError, psutil.Error):  # any of them may just have ended
            if self.thread:
                clock, native_id = self.thread
                seconds += time.clock_gettime(clock)
                for pid in Path(f"/proc/self/task/{native_id}/children").read_text().split():
                    child = psutil.Process(int(pid))
                    seconds += sum(sum(x.cpu_times()[:4]) for x in (child, *child.children(True)))
        return seconds


class _Threads:
    """Rewards in one process wait for each other: for a core, a lock or a judge's queue.

    That must not count as their own time. So one that is overdue gets as long again if a rival has
    just finished, or if it is computing beside rivals and has not had that much CPU time.
    """

    def __init__(self, reward: Reward, timeout: float) -> None:
        self._reward = reward
        self._timeout = timeout
        self._running: set[_ThreadCall] = set()

    async def run(self, sample: Sample, row: Row) -> Any:
        call = _ThreadCall(rivals=set(self._running))
        for other in self._running:
            if len(other.rivals) < THREADS:
                other.rivals.add(call)
        self._running.add(call)
        task = asyncio.create_task(self._call(call, sample, row))
        try:
            used = 0.0
            finished = 0
            while not (await asyncio.wait([task], timeout=self._timeout))[0]:
                before, used = used, call.cpu_seconds()
                is_computing = abs(used - before) > self._timeout / (4 * THREADS)
                is_starved = is_computing and used < self._timeout and bool(call.rivals)
                earlier, finished = finished, sum(each.has_finished for each in call.rivals)
                if finished == earlier and not is_starved:
                    raise TimeoutError
            return task.result()
        finally:
            task.cancel()
            call.has_finished = task.done()
            call.rivals.clear()  # or each call would keep all earlier ones alive
            self._running.discard(call)

    async def _call(self, call: _ThreadCall, sample: Sample, row: Row) -> Any:
        def work() -> Any:
            call.thread = (
                time.pthread_getcpuclockid(threading.get_ident()),
                threading.get_native_id(),
            )
            return self._reward(Sample(**copy_of(asdict(sample))), copy_of(row))

        try:
            value = await asyncio.wrap_future(on_daemon_thread(work))
            return await contained(value) if inspect.isawaitable(value) else value
        except Exception as error:
            hint = " (use reward_processes)" if "main thread" in str(error) else ""
            raise RewardFailed(f"raised {error!r}{hint}") from error


async def contained(work: Awaitable[Any]) -> Any:
    """Await a user's code, whose `sys.exit` or stray cancellation must not end our event loop."""
    try:
        return await work
    except (SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(repr(error)) from error


def checked_reward(value: Any, where: str) -> float:
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if not isinstance(value, str) and math.isfinite(float(value)):
            return float(value)
    raise RolloutError(f"the reward returned {value!r:.60} on {where}, not a finite number")
