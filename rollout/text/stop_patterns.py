"""A request's stop patterns, and the limits that keep them from holding up other requests.

RE2 matches in linear time, but with a factor that grows with the pattern. It also holds the GIL
while it compiles, so a thread would not help. A call's patterns therefore have a limited size, and
their matching has a limited time.
"""

import functools
import time
from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

from rollout.errors import InvalidInput

FIELD = "sampling_params.stop_regex"
LARGEST_SIZE = 100_000  # RE2 instructions for one call, which compile in about 0.1 s
# Parsing takes time whatever instructions come of it, and is charged before it begins.
CHARACTER_SIZE = 4
UNICODE_CLASS_SIZE = 500
MEMORY_BYTES = 2**21  # for one pattern: RE2 gives up when its program would not fit

SECONDS_PER_TOKEN = 0.002  # to match, on average
BURST_SECONDS = 0.25  # above that average

_TOO_LARGE = (
    f"{FIELD}: the call's patterns need over {LARGEST_SIZE} RE2 instructions; "
    "use fewer, or smaller repeat counts and fewer Unicode classes"
)


def _compile(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    options.max_mem = MEMORY_BYTES
    options.never_capture = True
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        problem = f"{FIELD}: not an RE2 pattern: {reason}"
        raise InvalidInput(_TOO_LARGE if "too large" in reason else problem) from None


@functools.lru_cache(maxsize=128)
def _checked_size(pattern: str) -> int:
    classes = pattern.lower().count("\\p")
    parsing = len(pattern) * CHARACTER_SIZE + classes * UNICODE_CLASS_SIZE
    if parsing > LARGEST_SIZE:
        raise InvalidInput(_TOO_LARGE)
    compiled = _compile(pattern)
    # Between them, these three places satisfy every assertion that can hold together.
    if any(compiled.fullmatch(text, at, at) for text, at in (("", 0), ("a", 0), ("a", 1))):
        raise InvalidInput(f"{FIELD}: {pattern[:100]!r} matches without any text")
    return parsing + compiled.programsize


def check_stop_patterns(lists: Iterable[list[str]]) -> None:
    """Check one call's patterns. Prompts that have the same list share it, so it counts once."""
    size = 0
    for patterns in dict.fromkeys(map(tuple, lists)):
        for pattern in patterns:
            if (size := size + _checked_size(pattern)) > LARGEST_SIZE:
                raise InvalidInput(_TOO_LARGE)


class StopPatterns:
    """Compiled patterns and their account of time. All samples with the same patterns share one."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._compiled = list(map(_compile, patterns))
        self._seconds_left = BURST_SECONDS

    def find(self, text: str, start: int, seen: int) -> list[tuple[int, str]]:
        """Each pattern's first match from `start` on that ends after `seen`, with its place."""
        found = []
        self._seconds_left = min(self._seconds_left + SECONDS_PER_TOKEN, BURST_SECONDS)
        for pattern in self._compiled:
            if self._seconds_left < 0:
                raise InvalidInput(f"{FIELD}: too slow to match, and would hold up other requests")
            began = time.thread_time()
            new = (match for match in pattern.finditer(text, start) if match.end() > seen)
            if match := next(new, None):
                found.append((match.start(), match[0]))
            self._seconds_left -= time.thread_time() - began
        return found


_in_use = WeakValueDictionary[tuple[str, ...], StopPatterns]()


def shared_patterns(patterns: list[str]) -> StopPatterns:
    key = tuple(patterns)
    return _in_use.get(key) or _in_use.setdefault(key, StopPatterns(key))
