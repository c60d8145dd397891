"""The process and its machine: memory, file descriptors, priorities and garbage collection."""

import contextlib
import gc
import os
import resource
import sys
from pathlib import Path

import psutil

BACKGROUND_NICENESS = 5
# Beside generation on a CPU, an update rests this many times as long as it has worked.
REST_PER_WORK = 3


def free_memory() -> int:
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's limit, where there is one
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def allow_many_connections() -> None:
    """Every request in flight holds a file descriptor, and 1,024 is a common soft limit."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def lower_thread_priority() -> None:
    """Lower this thread's priority. A CPU kernel waits for its slowest thread, so an equal rival
    on one core slows the whole step. Only Linux has a priority for each thread.
    """
    if sys.platform == "linux":
        os.nice(BACKGROUND_NICENESS)


def collect_rarely() -> None:
    """Call before the large imports, which would otherwise be collected over and over."""
    gc.set_threshold(100_000, 20, 100)


def freeze_startup_objects() -> None:
    """Call after start-up. By default, Python walks every long-lived object again and again, and
    a step's time would grow faster than its batch.
    """
    gc.collect()
    gc.freeze()
    collect_rarely()
