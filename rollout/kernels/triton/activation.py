"""SiLU of the gate, times the up projection."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.triton.launch import ceil_div, launch, wait_for_inputs

BLOCK = 1024


@triton.jit
def silu_times(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    wide = gate.to(tl.float32)
    return (wide / (1 + tl.exp(-wide)) * up.to(tl.float32)).to(gate.dtype)


@triton.jit
def gated_silu_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAPS)
    token, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates, inside = gate_up + token * 2 * WIDTH + features, features < WIDTH
    result = silu_times(tl.load(gates, inside, 0.0), tl.load(gates + WIDTH, inside, 0.0))
    tl.store(out + token * WIDTH + features, result, inside)


def gated_silu(gate_up: Tensor) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out, grid = gate_up.new_empty((tokens, width)), (tokens, ceil_div(width, BLOCK))
    launch(gated_silu_kernel, grid, gate_up, out, WIDTH=width, BLOCK=BLOCK)
    return out
