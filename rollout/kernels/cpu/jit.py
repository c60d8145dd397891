"""How the CPU kernels are compiled and where the machine code is kept."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba


def _cache_folder() -> Path:
    # Numba notices edits to a kernel's own file only, not to the helpers compiled into it.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("NUMBA_CACHE_DIR") or Path(home, "rollout", "kernels")
    return Path(root, hashlib.sha256(sources).hexdigest()[:16])


numba.config.CACHE_DIR = str(_cache_folder())  # if it is not writable, Numba picks another

Decorator = Callable[[Callable[..., Any]], Any]

# No `fastmath` anywhere: it would let the compiler reorder sums, and so change bits.
_OPTIONS = {"nogil": True, "error_model": "numpy"}
kernel: Decorator = numba.njit(parallel=True, cache=True, **_OPTIONS)
serial_kernel: Decorator = numba.njit(cache=True, **_OPTIONS)
allocating_helper: Decorator = numba.njit(**_OPTIONS)
# These count no references. Otherwise each view of an array would be an atomic write to a
# cache line that all threads share. So they may neither allocate an array nor return one.
helper: Decorator = numba.njit(_nrt=False, **_OPTIONS)
inlined: Decorator = numba.njit(_nrt=False, forceinline=True, **_OPTIONS)
