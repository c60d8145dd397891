"""The gated delta rule in chunks, as three kernels over the pieces of `kernels/pieces.py`.

Take a chunk's keys K, queries Q and values V as rows, and the matrix S of the boundary before it.
G[t] is the decay from that boundary to token t, and R[t, j] the decay from token j to token t.

    U = strengths * (V - G K S)                        what each token would write if it were alone
    T = inverse(I + strengths * R * K K'), below the diagonal only, so that T U is what it writes
    O = G Q S + (R * Q K') T U                         the output
    S = G[last] S + K' (R[last] * T) U                 the matrix at the next boundary

`convolve.py` makes Q, K and V, and `solve.py` the two small matrices that multiply U. Both run all
pieces in parallel. Only `scan.py` goes through a run in order, with a few GEMMs for each piece.

Decodes, drafts and prefills run the same compiled kernels, with each token in the row of its
position. A row depends on no later row, so a token has the same bits however much of its chunk is
there. A state keeps the open chunk's K, U and gates, and S is written only once in a chunk.
Q, K, V and U have the activations' dtype. S and the small matrices are float32.

A run may write the row that it reads. So each part of a state is either written by a later kernel
than the one that reads it, or read and written by a single program.
"""

from typing import Any

import torch
from torch import Tensor

from rollout.kernels.interface import DELTA_CHUNK, DeltaRule, StateCache, StateRuns
from rollout.kernels.triton.delta.convolve import convolve_kernel
from rollout.kernels.triton.delta.scan import scan_kernel
from rollout.kernels.triton.delta.solve import solve_kernel
from rollout.kernels.triton.launch import ceil_div, launch, next_power_of_2

VALUES = 16  # features in one program of the scan, which are the rows of one matrix instruction
SCAN_STAGES = 3  # of the pipeline that loads its pieces


def _padded_size(rule: DeltaRule) -> int:
    return next_power_of_2(max(rule.key_size, rule.value_size, 32))


def new_states(rows: int, rule: DeltaRule, dtype: torch.dtype, device: torch.device) -> StateCache:
    """The tensors of `DeltaRule.state_layout`, with the matrices padded to whole blocks."""
    layout = rule.state_layout(dtype)
    blocks = ceil_div(rule.value_size, VALUES)
    layout[1] = (rule.value_heads, blocks, VALUES * _padded_size(rule)), torch.float32
    return StateCache(*(torch.zeros(rows, *x, dtype=kind, device=device) for x, kind in layout))


def gated_delta(x: Tensor, rule: DeltaRule, cache: StateCache, runs: StateRuns) -> Tensor:
    pieces, heads, channels = len(runs.pieces), rule.value_heads, rule.taps.shape[1]
    padded = _padded_size(rule)
    shared: dict[str, Any] = {
        "tokens": len(x),
        "HEADS": heads,
        "KEY_HEADS": rule.key_heads,
        "KEY_SIZE": rule.key_size,
        "PADDED": padded,
        "num_warps": 1,
    }
    mixed = x.new_empty((2 * rule.key_heads + heads, len(x), padded))
    last_inputs = x.new_empty((pieces, *cache.inputs.shape[1:]))
    launch(
        convolve_kernel,
        (pieces, len(mixed)),
        *(x, rule.taps, cache.inputs, runs.pieces, runs.writes, mixed, last_inputs),
        WIDTH=x.shape[1],
        VALUE_SIZE=rule.value_size,
        **shared,
    )
    keys = x.new_empty((pieces, rule.key_heads, DELTA_CHUNK, padded))
    gates = x.new_empty((pieces, heads, 3, DELTA_CHUNK), dtype=torch.float32)
    solved = x.new_empty((pieces, heads, 2, DELTA_CHUNK, DELTA_CHUNK), dtype=torch.float32)
    launch(
        solve_kernel,
        (pieces, heads),
        *(x, mixed, rule.log_rates, rule.step_biases, cache.keys, cache.gates, runs.pieces),
        *(keys, gates, solved),
        WIDTH=x.shape[1],
        CHUNK=DELTA_CHUNK,
        **shared,
    )
    out = x.new_empty((len(x), heads, rule.value_size))
    launch(
        scan_kernel,
        (ceil_div(rule.value_size, VALUES) + 1, heads, len(runs.starts) - 1),
        *(mixed, last_inputs, keys, gates, solved),
        *(cache.inputs, cache.matrices, cache.keys, cache.changes, cache.gates),
        *(runs.starts, runs.pieces, runs.writes, out),
        SCALE=rule.key_size**-0.5,
        VALUE_SIZE=rule.value_size,
        CHUNK=DELTA_CHUNK,
        BLOCK=VALUES,
        COPIED=next_power_of_2(ceil_div(3 * channels, heads)),
        num_stages=SCAN_STAGES,
        fills_registers=True,
        **shared,
    )
    return out
