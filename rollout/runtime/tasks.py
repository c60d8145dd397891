"""Asyncio work that must end together, or must not end the event loop."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

Result = TypeVar("Result")


async def gather_or_cancel(jobs: Iterable[Awaitable[Result]]) -> list[Result]:
    """Like `asyncio.gather`, but the first failure ends the rest."""
    tasks = list(map(asyncio.ensure_future, jobs))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def contained(work: Awaitable[Any]) -> Any:
    """Await a user's code, whose `sys.exit` or stray cancellation must not end our event loop."""
    try:
        return await work
    except (SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(repr(error)) from error
