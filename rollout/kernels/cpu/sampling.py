"""Log-probabilities and draws. Cuts are found by bisection, so nothing is sorted."""

import numpy as np
from numba import prange
from numpy import ndarray

from rollout.kernels.cpu.jit import helper, kernel
from rollout.kernels.cpu.vector import (
    LANES,
    exp,
    if_less,
    largest,
    load_up_to,
    splat,
    store_up_to,
    total,
)

BLOCK = 16 * LANES  # summed in float32; blocks add up in float64, or a long tail would round away
INFINITY_BITS = 0x7F800000


@helper
def _exponentiate(row: ndarray, out: ndarray) -> None:
    for offset in range(0, len(row), LANES):
        store_up_to(out, offset, exp(load_up_to(row, offset, 0.0)))


@helper
def _mass(weights: ndarray, logprobs: ndarray, floor: float) -> float:
    """The sum of the weights whose log-probability is at least `floor`."""
    mass, zeros, floors = 0.0, splat(0.0), splat(floor)
    for start in range(0, len(weights), BLOCK):
        sums = zeros
        for offset in range(start, min(start + BLOCK, len(weights)), LANES):
            weight = load_up_to(weights, offset, 0.0)
            sums = sums + if_less(load_up_to(logprobs, offset, 0.0), floors, zeros, weight)
        mass += total(sums)
    return mass


@helper
def _highest_floor(weights: ndarray, logprobs: ndarray, wanted: float) -> float:
    """The highest floor that keeps a mass of `wanted`. Floats of one sign order as their bits."""
    low, high = 0, INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        if _mass(weights, logprobs, -np.int32(middle).view(np.float32)) >= wanted:
            high = middle
        else:
            low = middle + 1
    return -np.int32(low).view(np.float32)  # type: ignore[return-value]


@helper
def _normalise(row: ndarray, temperature: float) -> None:
    peak, scale = largest(row), np.float32(1 / temperature)
    for index in range(len(row)):
        row[index] = (row[index] - peak) * scale
    weights = np.empty_like(row)
    _exponentiate(row, weights)
    shift = np.float32(np.log(_mass(weights, row, -np.inf)))
    for index in range(len(row)):
        row[index] -= shift


@kernel
def log_softmax(logits: ndarray, temperatures: ndarray) -> None:
    for row in prange(len(logits)):
        _normalise(logits[row], temperatures[row])


@helper
def _draw(
    logprobs: ndarray, top_k: int, top_p: float, min_p: float, uniform: float
) -> tuple[int, float]:
    if top_k == 1:
        best = int(np.argmax(logprobs))
        return best, logprobs[best]
    weights = np.empty_like(logprobs)
    _exponentiate(logprobs, weights)
    floor = np.float32(-np.inf)
    if top_k < len(logprobs):
        floor = _highest_floor(np.ones_like(logprobs), logprobs, float(top_k))
    if top_p < 1:
        wanted = max(top_p * _mass(weights, logprobs, floor), 1e-300)
        floor = max(floor, _highest_floor(weights, logprobs, wanted))
    if min_p > 0:
        floor = max(floor, np.float32(largest(logprobs) + np.log(min_p)))

    # If rounding leaves some of the target over, the last kept token takes it.
    target, token = uniform * _mass(weights, logprobs, floor), 0
    for index in range(len(logprobs)):
        if logprobs[index] >= floor and weights[index] > 0:
            token = index
            target -= weights[index]
            if target < 0:
                break
    return token, floor  # type: ignore[return-value]


@kernel
def sample(
    logprobs: ndarray,
    top_k: ndarray,
    top_p: ndarray,
    min_p: ndarray,
    uniform: ndarray,
    tokens: ndarray,
    floors: ndarray,
) -> None:
    for row in prange(len(logprobs)):
        token, floor = _draw(logprobs[row], top_k[row], top_p[row], min_p[row], uniform[row])
        tokens[row] = token
        floors[row] = floor
