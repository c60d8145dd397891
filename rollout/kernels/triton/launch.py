"""The one place where a kernel is launched, so that a report can see every real launch.

From Hopper on, kernels overlap by programmatic dependent launch: each starts while the one before
it still runs, does what needs none of its results, and then calls `wait_for_inputs`. A decode step
is some 300 kernels of a few microseconds, so the gaps between them would be much of its time.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

FIRST_OVERLAPPING_CHIP = 90
# For these, ptxas would spill a few registers to fit one more block, unless it is given a limit.
# A kernel that fills all registers anyway does better without one.
SPILLING_CHIPS = (89, 120, 121)


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]  # compile-time constants, and the compiler's options


@dataclass(frozen=True)
class Chip:
    capability: int = 0  # 90 for sm_90; 0 in Triton's interpreter
    multiprocessors: int = 1


@dataclass(frozen=True)
class _Recording:
    chip: Chip
    launches: list[Launch] = field(default_factory=list)


_recordings: list[_Recording] = []


@functools.cache
def _own_chip() -> Chip:
    if triton.knobs.runtime.interpret or not torch.cuda.is_available():
        return Chip()
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Chip(10 * device.major + device.minor, device.multi_processor_count)


def current_chip() -> Chip:
    return _recordings[-1].chip if _recordings else _own_chip()


@triton.jit
def wait_for_inputs(OVERLAPS: tl.constexpr) -> None:
    """Before this, a kernel may write nothing, and read nothing that the one before it writes.

    The next kernel is let in only afterwards, so no more than two are ever under way.
    """
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    *args: Any,
    may_overlap: bool = True,
    fills_registers: bool = False,
    **options: Any,
) -> None:
    overlaps = may_overlap and current_chip().capability >= FIRST_OVERLAPPING_CHIP
    # The compiler would fuse a multiply and an add in one specialisation and not in another, which
    # changes bits. Kernels call `tl.fma` where they want one.
    options.update(OVERLAPS=overlaps, launch_pdl=overlaps, enable_fp_fusion=False)
    if current_chip().capability in SPILLING_CHIPS and not fills_registers:
        options["maxnreg"] = min(255, 2**16 // (32 * options.get("num_warps", 4)))
    if _recordings:
        _recordings[-1].launches.append(Launch(kernel, grid, args, options))
    else:
        kernel[grid](*args, **options)


@contextlib.contextmanager
def recording(chip: Chip) -> Iterator[list[Launch]]:
    """Collect the launches that this chip would get, instead of running them."""
    _recordings.append(_Recording(chip))
    try:
        yield _recordings[-1].launches
    finally:
        _recordings.pop()


# Triton's own two are compile-time functions, which cost microseconds when the host calls them.
def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()
