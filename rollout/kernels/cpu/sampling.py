"""Log-softmax and sampling. Top-k and top-p find a threshold by bisection, and sort nothing."""

import numpy as np
from numba import prange
from numpy import ndarray

from rollout.kernels.cpu.jit import allocating_helper, helper, inlined, kernel
from rollout.kernels.cpu.vector import (
    LANES,
    Vector,
    exp,
    if_less,
    largest,
    load_up_to,
    splat,
    store,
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
def _mass(weights: ndarray, logprobs: ndarray, threshold: float) -> float:
    """The sum of the weights whose log-probability is at least `threshold`."""
    mass, zeros, thresholds = 0.0, splat(0.0), splat(threshold)
    for start in range(0, len(weights), BLOCK):
        sums = zeros
        for offset in range(start, min(start + BLOCK, len(weights)), LANES):
            weight = load_up_to(weights, offset, 0.0)
            sums = sums + if_less(load_up_to(logprobs, offset, 0.0), thresholds, zeros, weight)
        mass += total(sums)
    return mass


@helper
def _largest_threshold(weights: ndarray, logprobs: ndarray, wanted: float) -> float:
    """Bisect for the largest threshold whose kept tokens' weights add up to `wanted`.

    That is a mass for top-p, and a count for top-k. The bisection runs over a float's bits, since
    floats of one sign are ordered as their bits are.
    """
    low, high = 0, INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        if _mass(weights, logprobs, -np.int32(middle).view(np.float32)) >= wanted:
            high = middle
        else:
            low = middle + 1
    return -np.int32(low).view(np.float32)  # type: ignore[return-value]


@helper
def to_logprobs(row: ndarray, temperature: float) -> None:
    peak, scale, mass = splat(largest(row)), splat(1 / temperature), 0.0
    for start in range(0, len(row), BLOCK):
        sums = splat(0.0)
        for offset in range(start, min(start + BLOCK, len(row)), LANES):
            sums = sums + exp((load_up_to(row, offset, -np.inf) - peak) * scale)
        mass += total(sums)
    shift = splat(np.log(mass))
    for offset in range(0, len(row), LANES):
        store_up_to(row, offset, (load_up_to(row, offset, 0.0) - peak) * scale - shift)


@kernel
def log_softmax(logits: ndarray, temperatures: ndarray) -> None:
    for row in prange(len(logits)):
        to_logprobs(logits[row], temperatures[row])


@allocating_helper
def _filter_threshold(logprobs: ndarray, top_k: int, top_p: float, min_p: float) -> float:
    threshold = np.float32(-np.inf)
    if top_k < len(logprobs):
        threshold = _largest_threshold(np.ones_like(logprobs), logprobs, float(top_k))
    if top_p < 1:
        weights = np.empty_like(logprobs)
        _exponentiate(logprobs, weights)
        wanted = max(top_p * _mass(weights, logprobs, threshold), 1e-300)
        threshold = max(threshold, _largest_threshold(weights, logprobs, wanted))
    if min_p > 0:
        threshold = max(threshold, np.float32(largest(logprobs) + np.log(min_p)))
    return threshold  # type: ignore[return-value]


@inlined
def _kept_weights(logprobs: ndarray, offset: int, threshold: float) -> Vector:
    values = load_up_to(logprobs, offset, -np.inf)
    return if_less(values, splat(threshold), splat(0.0), exp(values))


@helper
def _find(masses: ndarray, target: float) -> tuple[int, float]:
    """Where the running sum passes `target`, and what is left of the target there.

    If rounding leaves some of the target over, the last place with a mass takes it.
    """
    found, left = 0, target
    for index, mass in enumerate(masses):
        if mass > 0:
            found, left, target = index, target, target - mass
            if target < 0:
                break
    return found, left


@allocating_helper
def _draw(logprobs: ndarray, threshold: float, uniform: float) -> int:
    """One pass over the vocabulary finds the block, and a short one the token."""
    masses, weights = np.empty((len(logprobs) + BLOCK - 1) // BLOCK), np.empty(BLOCK, np.float32)
    for block in range(len(masses)):
        sums = splat(0.0)
        for offset in range(block * BLOCK, min((block + 1) * BLOCK, len(logprobs)), LANES):
            sums = sums + _kept_weights(logprobs, offset, threshold)
        masses[block] = total(sums)
    block, target = _find(masses, uniform * masses.sum())
    for offset in range(0, BLOCK, LANES):
        store(weights, offset, _kept_weights(logprobs, block * BLOCK + offset, threshold))
    return block * BLOCK + _find(weights, target)[0]


@kernel
def sample(
    logprobs: ndarray,
    top_k: ndarray,
    top_p: ndarray,
    min_p: ndarray,
    uniform: ndarray,
    tokens: ndarray,
    thresholds: ndarray,
) -> None:
    for row in prange(len(logprobs)):
        if top_k[row] == 1:
            tokens[row] = np.argmax(logprobs[row])
            thresholds[row] = logprobs[row, tokens[row]]
        else:
            thresholds[row] = _filter_threshold(logprobs[row], top_k[row], top_p[row], min_p[row])
            tokens[row] = _draw(logprobs[row], thresholds[row], uniform[row])
