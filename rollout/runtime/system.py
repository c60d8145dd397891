"""The process and its machine: memory, cores, descriptors, priorities and garbage collection."""

import contextlib
import gc
import os
import resource
import sys

import psutil

from rollout.errors import InvalidInput
from rollout.runtime import cgroups

BACKGROUND_NICENESS = 5
# Beside generation on a CPU, an update rests this many times as long as it has worked.
REST_PER_WORK = 3
CPUS_VARIABLE = "ROLLOUT_CPUS"  # a share of the cores that nothing enforces, such as Ray's


def free_memory() -> int:
    return int(min(psutil.virtual_memory().available, cgroups.memory_left()))


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """A quota is rounded down, because a group that exceeds it has all its threads stopped."""
    cores = min(_visible_cores(), cgroups.cpu_quota())
    if share := os.environ.get(CPUS_VARIABLE):
        if not share.isdecimal():
            raise InvalidInput(f"{CPUS_VARIABLE} must be a whole number, not {share!r}")
        cores = min(cores, int(share))
    return max(int(cores), 1)


def limit_thread_pools(threads: int | None) -> None:
    """Call before importing torch or numpy, which size their pools by the host's cores."""
    if (threads := threads or usable_cores()) < _visible_cores():
        for name in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):  # MKL and OpenBLAS read the first
            os.environ.setdefault(name, str(threads))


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
