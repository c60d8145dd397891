"""The checksum of `checkpoint/checksum.py` in one pass, which can also cast, copy and check.

A row is summed just after it is written, while it lies in the core's first cache.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from numpy import ndarray

from rollout.kernels.cpu.jit import helper, inlined, serial_kernel
from rollout.kernels.cpu.vector import narrowed


def _as_element(target: ndarray, value: Any) -> Any:
    """A float32 is rounded to the target's 16 bits. An integer has the target's bits already."""


@overload(_as_element, inline="always")
def _element_by_type(target, value):  # type: ignore[no-untyped-def]
    if value == types.float32:
        return lambda target, value: narrowed(target, value)
    return lambda target, value: value


@inlined
def _multiplier(key: int, index: int) -> int:
    mixed = np.uint64(key) + np.uint64(index) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64(mixed ^ mixed >> np.uint64(31)) | 1  # type: ignore[return-value]


@helper
def _copy_row(source: ndarray, target: ndarray) -> None:
    for column in range(len(source)):
        target[column] = _as_element(target, source[column])


@helper
def _sum_row(bits: ndarray, lows: ndarray, highs: ndarray, magnitude: Any) -> tuple[Any, Any]:
    """AVX2 cannot multiply 64 bits, so a multiplier has two halves. The upper may wrap at 32."""
    low, high, largest = np.int64(0), np.int32(0), np.int32(0)
    for column in range(len(bits)):
        value = np.int32(bits[column])
        low += np.int64(value) * np.int64(lows[column])
        high = np.int32(high + np.int32(value * highs[column]))
        largest = max(largest, np.int32(value & magnitude))
    return low + (np.int64(high) << 32), largest


@serial_kernel
def digest(
    source: ndarray,  # to copy into `target` first, or without rows
    target: ndarray,
    bits: ndarray,  # `target`, as signed integers
    row_key: int,
    first_row: int,
    column_key: int,
    first_column: int,
) -> tuple[int, int]:
    """Returns the digest, and the bits of the largest magnitude."""
    columns = bits.shape[1]
    lows, highs, constant = np.empty(columns, np.int32), np.empty(columns, np.int32), 0
    for column in range(columns):
        multiplier = _multiplier(column_key, first_column + column)
        lows[column] = multiplier
        highs[column] = (multiplier - lows[column]) >> 32
        constant += multiplier
    total, largest, magnitude = 0, 0, np.int32(2 ** (8 * bits.itemsize - 1) - 1)
    for row in range(len(bits)):
        if len(source):
            _copy_row(source[row], target[row])
        own, peak = _sum_row(bits[row], lows, highs, magnitude)
        total += (own + constant) * _multiplier(row_key, first_row + row)
        largest = max(largest, peak)
    return total, largest
