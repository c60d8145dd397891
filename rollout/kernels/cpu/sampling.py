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
    lanes_less,
    largest,
    load,
    load_up_to,
    lowest_bit,
    splat,
    store,
    store_up_to,
    total,
)

BLOCK = 16 * LANES  # summed in float32; blocks add up in float64, or a long tail would round away
INFINITY_BITS = 0x7F800000
WHOLE_ROW_PASSES = 8  # of a bisection, after which few tokens are still in doubt
LONGEST_STRIDE = 8.0  # of those passes, in log-probability


@helper
def _exponentiate(row: ndarray, out: ndarray) -> None:
    for offset in range(0, len(row), LANES):
        store_up_to(out, offset, exp(load_up_to(row, offset, 0.0)))


@helper
def _mass(weights: ndarray, logprobs: ndarray, threshold: float) -> float:
    """The sum of the weights whose log-probability is at least `threshold`."""
    mass, zeros, thresholds = 0.0, splat(0.0), splat(threshold)
    whole = len(weights) - len(weights) % BLOCK
    for start in range(0, whole, BLOCK):
        sums = zeros
        for offset in range(0, BLOCK, LANES):  # a fixed count, so the compiler unrolls it
            weight = load(weights, start + offset)
            sums = sums + if_less(load(logprobs, start + offset), thresholds, zeros, weight)
        mass += total(sums)
    sums = zeros
    for offset in range(whole, len(weights), LANES):
        weight = load_up_to(weights, offset, 0.0)
        sums = sums + if_less(load_up_to(logprobs, offset, 0.0), thresholds, zeros, weight)
    return mass + total(sums)


@inlined
def _bits_of(depth: float) -> int:
    return np.int64(np.float32(depth).view(np.int32))  # type: ignore[return-value]


@inlined
def _threshold_of(bits: int) -> float:
    return -np.int32(bits).view(np.float32)  # type: ignore[return-value]


@helper
def _gather_between(
    weights: ndarray, logprobs: ndarray, lowest: float, ceiling: float, out: ndarray
) -> int:
    """Copy the weights and log-probabilities in [lowest, ceiling) to `out`, and count them."""
    count = 0
    for offset in range(0, len(logprobs), LANES):
        values = load_up_to(logprobs, offset, np.inf)
        lanes = lanes_less(values, splat(ceiling)) & ~lanes_less(values, splat(lowest))
        while lanes:
            token = offset + lowest_bit(lanes)
            out[0, count], out[1, count] = weights[token], logprobs[token]
            count, lanes = count + 1, lanes & lanes - 1
    return count


@allocating_helper
def _largest_threshold(weights: ndarray, logprobs: ndarray, wanted: float) -> float:
    """Bisect for the largest threshold whose kept tokens' weights add up to `wanted`.

    That is a mass for top-p, and a count for top-k. The bisection runs over a float's bits, since
    floats of one sign are ordered as their bits are. The first passes halve the range of values
    instead, which settles most tokens. The others then read only those that are left.
    """
    low, high = np.int64(-1), np.int64(INFINITY_BITS)
    settled = 0.0  # the mass that `low` keeps, which is too little
    for _ in range(WHOLE_ROW_PASSES):
        near, far = -_threshold_of(max(low, 0)), -_threshold_of(high)
        middle = _bits_of(min(near + LONGEST_STRIDE, (near + far) / 2))
        mass = _mass(weights, logprobs, _threshold_of(middle))
        if mass >= wanted:
            high = middle
        else:
            low, settled = middle, mass
    left = np.empty((2, len(logprobs)), np.float32)
    ceiling = _threshold_of(low) if low >= 0 else np.float32(np.inf)
    count = _gather_between(weights, logprobs, _threshold_of(high), ceiling, left)
    while high - low > 1:
        middle = (low + high) // 2
        if settled + _mass(left[0, :count], left[1, :count], _threshold_of(middle)) >= wanted:
            high = middle
        else:
            low = middle
    return _threshold_of(high)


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


@helper
def _cut_row(logprobs: ndarray, lowest: float, token: int, ids: ndarray) -> int:
    own, counts = logprobs[token], splat(0.0)
    logprobs[token] = np.inf  # so that it is kept
    for offset in range(0, len(logprobs), LANES):
        values = load_up_to(logprobs, offset, -np.inf)
        counts = counts + if_less(values, splat(lowest), splat(0.0), splat(1.0))
        store_up_to(logprobs, offset, if_less(values, splat(lowest), splat(-np.inf), values))
    count, listed = int(total(counts)), 0
    for offset in range(0, len(logprobs) if count <= len(ids) else 0, LANES):
        lanes = lanes_less(splat(-np.inf), load_up_to(logprobs, offset, -np.inf))
        while lanes:
            ids[listed] = offset + lowest_bit(lanes)
            listed, lanes = listed + 1, lanes & lanes - 1
    logprobs[token] = own
    return count


@kernel
def cut(logprobs: ndarray, lowest: ndarray, tokens: ndarray, counts: ndarray, ids: ndarray) -> None:
    for row in prange(len(logprobs)):
        counts[row] = _cut_row(logprobs[row], lowest[row], tokens[row], ids[row])
