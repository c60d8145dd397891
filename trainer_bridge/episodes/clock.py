"""An episode's clock.

It runs during the episode's own work and while a server decodes for it. It stops while the episode
waits for a server, so that a reward does not depend on the load.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from rollout.client.fleet import NoCurrentServer
from rollout.client.sampling import TimeBudget

Result = TypeVar("Result")


async def once_a_server_is_current(action: Callable[[], Awaitable[Result]]) -> Result:
    """Wait without end: `next_batch` has the deadline, and can push again."""
    while True:
        with contextlib.suppress(NoCurrentServer):
            return await action()


class EpisodeClock:
    def __init__(self, seconds: float | None) -> None:
        self.deadline = asyncio.timeout(seconds)
        self._waiting = 0  # calls, which may overlap
        self._left: float | None = None

    @contextlib.contextmanager
    def stopped(self) -> Iterator[TimeBudget | None]:
        """Gives the time that is left, which the block may spend."""
        now = asyncio.get_running_loop().time
        if not self._waiting and (end := self.deadline.when()) is not None:
            self.deadline.reschedule(None)  # raises if the episode has swallowed its timeout
            self._left = end - now()
        if self._left is None:
            yield None
            return
        budget = TimeBudget(self._left)
        self._waiting += 1
        try:
            yield budget
        finally:
            self._waiting -= 1
            self._left = min(self._left, budget.seconds)
            if not self._waiting:
                self.end_in(self._left)

    def end_in(self, seconds: float) -> None:
        with contextlib.suppress(RuntimeError):  # the episode has returned without this task
            self.deadline.reschedule(asyncio.get_running_loop().time() + seconds)

    async def waiting_for(self, action: Callable[[], Awaitable[Result]]) -> Result:
        with self.stopped():
            return await once_a_server_is_current(action)
