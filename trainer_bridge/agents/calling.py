"""Call a user's episode, which may be a coroutine function or a blocking one."""

import asyncio
import inspect
import re
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def _needed_a_loop(error: RuntimeError) -> bool:
    """Whether a plain function failed to make the task or future that it meant to return."""
    frames = traceback.extract_tb(error.__traceback__)[-2:]
    is_in_tasks = any(frame.filename == asyncio.tasks.__file__ for frame in frames)
    return is_in_tasks and bool(re.search("no (running|current) event loop", str(error)))


async def _on_a_thread(function: Callable[..., Any], *args: Any) -> Any:
    """A thread of its own, since it may last long, and a daemon, since nothing can cancel it."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except StopIteration as error:  # which no asyncio future can hold
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="episode", daemon=True).start()
    return await asyncio.wrap_future(future)


async def call_episode(episode: Callable[..., Any], *args: Any) -> Any:
    if not inspect.iscoroutinefunction(episode):
        try:
            result = await _on_a_thread(episode, *args)
        except RuntimeError as error:
            if not _needed_a_loop(error):
                raise
        else:
            return await result if inspect.isawaitable(result) else result
    return await episode(*args)
