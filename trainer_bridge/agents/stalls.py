"""Say where an episode blocks the event loop. If it waits for its own address, it waits forever."""

import asyncio
import contextlib
import logging
import sys
import threading
import traceback

log = logging.getLogger(__name__)

STALL_SECONDS = 10.0


def warn_of_stalls(
    loop: asyncio.AbstractEventLoop, loop_thread: int, stop: threading.Event
) -> None:
    """Run it on a thread of its own."""
    with contextlib.suppress(RuntimeError):  # the loop has been closed
        while not stop.wait(STALL_SECONDS):
            loop.call_soon_threadsafe((has_turned := threading.Event()).set)
            if has_turned.wait(STALL_SECONDS) or asyncio.current_task(loop) is None:
                continue
            log.warning(
                "an async episode has blocked all others, and their addresses, for %g seconds. "
                "Await its calls, or make it a plain function. It is at:\n%s",
                STALL_SECONDS,
                "".join(traceback.format_stack(sys._current_frames().get(loop_thread))),
            )
            return
