"""Run a user's reward function, so that one which hangs or crashes is never a score."""

import asyncio
import contextlib
import inspect
import math
from collections.abc import Awaitable
from typing import Any

from rollout.data.prompts import Row
from rollout.data.rewards import Reward
from rollout.data.sample import Sample
from rollout.errors import RolloutError
from rollout.runtime.threads import on_daemon_thread

MOST_AT_ONCE = 32


class Scorer:
    """Runs a reward off the event loop. One that crashes or hangs is an error, never a score."""

    def __init__(self, reward: Reward, timeout: float) -> None:
        self._reward = reward
        self._timeout = timeout
        self._slots = asyncio.Semaphore(MOST_AT_ONCE)

    async def score(self, sample: Sample, row: Row, where: str) -> float:
        async with self._slots:
            try:
                async with asyncio.timeout(self._timeout) as limit:
                    running = on_daemon_thread(lambda: self._reward(sample, row))
                    value = await asyncio.wrap_future(running)
                    value = await contained(value) if inspect.isawaitable(value) else value
            except Exception as error:
                hung = f"took over {self._timeout:g} seconds"
                what = hung if limit.expired() else f"raised {error!r}"
                raise RolloutError(f"the reward {what} on {where}") from error
        return checked_reward(value, where)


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
