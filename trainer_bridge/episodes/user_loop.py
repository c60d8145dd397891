"""Where a stream runs the user's code: never on the client's event loop, which answers its calls.

Async episodes, rewards and filters share one loop, so that they can share clients and semaphores.
If that loop is found blocked, as a blocking client does it, each later episode gets a loop of its
own. A plain function always gets a thread of its own.
"""

import asyncio
import contextlib
import functools
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import psutil

from rollout.runtime.loop_thread import other_tasks
from rollout.runtime.tasks import contained

log = logging.getLogger(__name__)

BLOCKED_SECONDS = 0.5  # asleep inside one step of a coroutine
CLEAN_UP_SECONDS = 5.0  # for cancelled tasks to run their `finally` blocks


class _UserThread:
    """An event loop on a daemon thread, since nothing can cancel a blocking call."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="episode", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        async def clean_up() -> None:
            for task in (tasks := other_tasks()):
                if not task.cancelling():
                    task.cancel()
            if tasks:
                await asyncio.wait(tasks, timeout=CLEAN_UP_SECONDS)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()
            runner.run(clean_up())

    async def run(self, work: Awaitable[Any]) -> Any:
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(contained(work), self._loop)
        )

    async def is_blocked(self) -> bool:
        """Whether the loop's thread sleeps in a blocking call. Computing does not count."""
        assert self._thread.ident and self._thread.native_id
        clock = time.pthread_getcpuclockid(self._thread.ident)
        turned = asyncio.ensure_future(self.run(asyncio.sleep(0)))
        used = time.clock_gettime(clock)
        while not (await asyncio.wait([turned], timeout=BLOCKED_SECONDS))[0]:
            before, used = used, time.clock_gettime(clock)
            status = psutil.Process(self._thread.native_id).status()
            if used - before < BLOCKED_SECONDS / 5000 and status == psutil.STATUS_SLEEPING:
                turned.cancel()
                return True
        return False

    def stop(self, wait_seconds: float = 0.0) -> None:
        with contextlib.suppress(RuntimeError):  # it has been stopped before
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(wait_seconds)


async def _call_on_a_thread(function: Callable[..., Any], *args: Any) -> Any:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            # The loop is set but not running, so the function may call `asyncio.run`.
            with contextlib.closing(asyncio.new_event_loop()) as loop:
                asyncio.set_event_loop(loop)
                result = function(*args)
                future.set_result(
                    loop.run_until_complete(result) if asyncio.isfuture(result) else result
                )
        except StopIteration as error:  # which no asyncio future can hold
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="episode", daemon=True).start()
    return await asyncio.wrap_future(future)


class UserLoop:
    """Call its coroutines from the client's event loop."""

    def __init__(self) -> None:
        self._was_blocked = False
        self._starting = asyncio.Lock()

    @functools.cached_property
    def _shared(self) -> _UserThread:
        """It starts on first use, and so only on the rank that samples."""
        return _UserThread()

    async def run(self, work: Awaitable[Any]) -> Any:
        return await self._shared.run(work)

    async def run_episode(
        self, episode: Callable[..., Any], *args: Any, waiting: Callable[[], Any]
    ) -> Any:
        """Call `episode` once, and await what it returns. `waiting` wraps the wait for a loop."""
        is_async = inspect.iscoroutinefunction(episode)
        work = None if is_async else await contained(_call_on_a_thread(episode, *args))
        if not is_async and not inspect.isawaitable(work):
            return work
        # Episodes start one by one, so that none is queued behind a step that blocks.
        with waiting():
            async with self._starting:
                if not self._was_blocked and await self._shared.is_blocked():
                    log.info("an async episode blocks, so each will have an event loop of its own")
                    self._was_blocked = True
                thread = _UserThread() if self._was_blocked else self._shared
                running = asyncio.ensure_future(thread.run(work or episode(*args)))
        try:
            return await running
        finally:
            running.cancel()
            if thread is not self._shared:
                thread.stop()

    def close(self) -> None:
        if "_shared" in vars(self):
            self._shared.stop(CLEAN_UP_SECONDS)
