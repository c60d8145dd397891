"""The choice of experts, and all of a layer's experts in one call."""

from typing import Any

import numpy as np
from numpy import ndarray

from rollout.kernels.cpu.jit import allocating_helper, helper, serial_kernel
from rollout.kernels.cpu.linear import grouped_linear
from rollout.kernels.cpu.rowwise import activate
from rollout.kernels.cpu.sampling import to_logprobs


@helper
def _choose(merits: ndarray, is_free: ndarray, chosen: ndarray) -> None:
    """The best of the free ones, best first. Even a row of NaNs chooses distinct ones."""
    for choice in range(len(chosen)):
        best = -1
        for index in range(len(merits)):
            if is_free[index] and (best < 0 or merits[index] > merits[best]):
                best = index
        chosen[choice] = best
        is_free[best] = False


@serial_kernel
def route_by_softmax(logits: ndarray, normalises: bool, chosen: ndarray, gates: ndarray) -> None:
    for token in range(len(logits)):
        logprobs, own = logits[token], gates[token]
        to_logprobs(logprobs, np.float32(1))
        _choose(logprobs, np.ones(len(logprobs), np.bool_), chosen[token])
        for choice in range(len(own)):
            own[choice] = logprobs[chosen[token, choice]]
        if normalises:
            to_logprobs(own, np.float32(1))
        for choice in range(len(own)):
            own[choice] = np.exp(np.float64(own[choice]))


@allocating_helper
def _in_best_groups(merits: ndarray, groups: int, kept: int) -> ndarray:
    """A group is as good as its best two experts together."""
    size = len(merits) // groups
    sums, two = np.empty(groups, np.float32), np.empty(2, np.int32)
    for group in range(groups):
        own = merits[group * size : (group + 1) * size]
        _choose(own, np.ones(size, np.bool_), two)
        sums[group] = own[two[0]] + own[two[1]]
    is_left_out = np.ones(groups, np.bool_)
    _choose(sums, is_left_out, np.empty(kept, np.int32))
    is_free = np.empty(len(merits), np.bool_)
    for index in range(len(merits)):
        is_free[index] = not is_left_out[index // size]
    return is_free


@serial_kernel
def route_by_sigmoid(
    logits: ndarray, corrections: ndarray, rule: Any, chosen: ndarray, gates: ndarray
) -> None:
    normalises, groups, kept, scale = rule
    merits = np.empty(logits.shape[1], np.float32)
    for token in range(len(logits)):
        weights, own = logits[token], chosen[token]
        for index in range(len(weights)):
            weights[index] = 1 / (1 + np.exp(-np.float64(weights[index])))
            merits[index] = weights[index] + corrections[index]
        _choose(merits, _in_best_groups(merits, groups, kept), own)
        mass = 1e-20
        for expert in own:
            mass += weights[expert]
        for choice in range(len(own)):
            gates[token, choice] = weights[own[choice]] * scale / (mass if normalises else 1.0)


@allocating_helper
def _gemm(x: ndarray, matrix: Any, starts: ndarray, workers: int) -> ndarray:
    packed, rows, biases = matrix
    out = np.empty((len(x), rows), np.float32)
    grouped_linear(x, packed, starts, workers, out)
    for expert in range(len(biases)):
        for pair in range(starts[expert], starts[expert + 1]):
            for index in range(rows):
                out[pair, index] += biases[expert, index]
    return out


@serial_kernel
def mix(
    x: ndarray,
    gate_up: Any,  # the packed weights, an expert's count of rows, and biases that may be empty
    down: Any,
    experts: int,
    activation: Any,
    chosen: ndarray,
    gates: ndarray,
    workers: int,
    out: ndarray,
) -> None:
    tokens, choices = chosen.shape
    starts = np.zeros(experts + 1, np.int64)
    for expert in chosen.flat:
        starts[expert + 1] += 1
    for expert in range(experts):
        starts[expert + 1] += starts[expert]
    # Each expert's tokens together.
    following, places = starts.copy(), np.empty((tokens, choices), np.int64)
    inputs = np.empty((tokens * choices, x.shape[1]), np.float32)
    for token in range(tokens):
        for choice in range(choices):
            place = places[token, choice] = following[chosen[token, choice]]
            following[chosen[token, choice]] += 1
            for index in range(x.shape[1]):
                inputs[place, index] = x[token, index]
    inner = np.empty((len(inputs), gate_up[1] // 2), np.float32)
    activate(_gemm(inputs, gate_up, starts, workers), activation, inner)
    results = _gemm(inner, down, starts, workers)
    for token in range(tokens):
        own = out[token]
        for choice in range(choices):  # the best first, so that the order never varies
            result, gate = results[places[token, choice]], gates[token, choice]
            for index in range(len(own)):
                own[index] = result[index] * gate + (own[index] if choice else np.float32(0))
