"""An event loop on a thread of its own, so that ordinary code can call asyncio code."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from rollout.errors import InvalidInput, Unavailable

Result = TypeVar("Result")


class LoopThread:
    """Any thread may call its methods."""

    def __init__(self, owner: str) -> None:
        self.is_closed = False
        self._owner = owner
        self._lock = threading.RLock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Cancelling the future cancels the work."""
        with self._lock:
            if self.is_closed:
                work.close()
                raise Unavailable(f"the {self._owner} has been closed")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        if threading.current_thread() is self._thread:
            work.close()
            raise InvalidInput("a blocking call would hang here: await the conversation's methods")
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # so that the work ends if Ctrl-C broke the wait

    def close(self, last_work: Coroutine[Any, Any, None]) -> None:
        """Take no more work, and end the loop after `last_work`. A second call does nothing."""
        with self._lock:
            if self.is_closed:
                return last_work.close()
            done = self.start(last_work)
            self.is_closed = True
        done.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        if threading.current_thread() is not self._thread:
            self._thread.join()
            done.result()


def other_tasks() -> set[asyncio.Task[Any]]:
    return asyncio.all_tasks() - {asyncio.current_task()}
