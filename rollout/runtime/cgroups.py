"""The limits that Linux's control groups put on this process, as in a container or a Slurm job.

A limit may be on our own group or on any above it, and version 1 and 2 may be mounted side by
side. joblib, loky and Ray read only the top group of the usual mount, and so miss nested limits.
"""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

_SELF = Path("/proc/self")


def _read(file: Path) -> str:
    """A group has no files for the controllers that are off in it."""
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _numbers(*files: Path) -> list[int]:
    """This leaves out "max" and -1, which stand for no limit."""
    return [int(word) for file in files for word in _read(file).split() if word.isdecimal()]


def _path(escaped: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped))


def _groups(controller: str) -> Iterator[Path]:
    """The folders of our group and of its ancestors, as far as they are mounted."""
    own = {}
    for line in _read(_SELF / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(_SELF / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind not in own or (kind == "cgroup" and controller not in options.split(",")):
            continue
        root, folder = map(_path, mount.split(" ")[3:5])
        with contextlib.suppress(ValueError):  # this mount shows another part of the tree
            inner = own[kind].relative_to(root)
            yield from (folder / each for each in (inner, *inner.parents))


def _memory_left_in(group: Path) -> float:
    stat = {
        name: int(value)
        for name, value in map(str.split, _read(group / "memory.stat").splitlines())
    }
    # Past `memory.high` the kernel throttles the group, which is as bad for a server as the limit.
    limits = _numbers(group / "memory.max", group / "memory.high", group / "memory.limit_in_bytes")
    if inherited := stat.get("hierarchical_memory_limit"):  # also from groups that we cannot see
        limits.append(inherited)
    used = sum(_numbers(group / "memory.current", group / "memory.usage_in_bytes"))
    # The kernel drops cached files before it kills. Version 1 counts children only in the totals.
    cached = sum(
        stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file")
    )
    return max(min(limits, default=math.inf) - max(used - cached, 0), 0)


def memory_left() -> float:
    """The bytes that the tightest group can still take, counting all of its processes."""
    return min(map(_memory_left_in, _groups("memory")), default=math.inf)


def cpu_quota() -> float:
    """How many cores' worth of time the tightest group may use."""
    files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    pairs = (_numbers(*(group / name for name in files)) for group in _groups("cpu"))
    return min((pair[0] / pair[1] for pair in pairs if len(pair) == 2), default=math.inf)
