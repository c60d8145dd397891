"""SiLU of the gate, times the up projection."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.triton.launch import launch

BLOCK = 1024


@triton.jit
def gated_silu_kernel(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates, inside = gate_up + token * 2 * WIDTH + features, features < WIDTH
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    result = gate / (1 + tl.exp(-gate)) * tl.load(gates + WIDTH, inside, 0.0)
    tl.store(out + token * WIDTH + features, result.to(out.dtype.element_ty), inside)


def gated_silu(gate_up: Tensor) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out, grid = gate_up.new_empty((tokens, width)), (tokens, triton.cdiv(width, BLOCK))
    launch(gated_silu_kernel, grid, gate_up, out, WIDTH=width, BLOCK=BLOCK)
    return out
