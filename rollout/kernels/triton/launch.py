"""The one place where a kernel is launched, so that a report can see every real launch."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Launch:
    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]  # compile-time constants, and the compiler's options


_recordings: list[list[Launch]] = []


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    options["enable_fp_fusion"] = True  # Triton's default depends on its version
    if _recordings:
        _recordings[-1].append(Launch(kernel, args, options))
    else:
        kernel[grid](*args, **options)


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collect launches instead of running them."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
