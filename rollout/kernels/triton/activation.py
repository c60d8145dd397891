"""A function of the gate, times the up projection."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.triton.launch import ceil_div, launch, wait_for_inputs
from rollout.protocol.model_spec import SILU, Activation

BLOCK = 1024


@triton.jit
def activated(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    wide, factor = gate.to(tl.float32), up.to(tl.float32)
    if KIND == "silu":
        result = wide / (1 + tl.exp(-wide)) * factor
    elif KIND == "sigmoid":
        result = factor / (1 + tl.exp(-wide))
    elif KIND == "gelu":  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        inner = 1.5957691216057308 * wide * (1 + 0.044715 * wide * wide)
        result = wide / (1 + tl.exp(-inner)) * factor
    else:  # a NaN passes these comparisons
        wide = tl.where(wide > LIMIT, LIMIT, wide)
        factor = tl.where(factor > LIMIT, LIMIT, tl.where(factor < -LIMIT, -LIMIT, factor))
        result = wide / (1 + tl.exp(-ALPHA * wide)) * (factor + 1)
    return result.to(gate.dtype)


def constants_of(activation: Activation) -> dict[str, Any]:
    return {"KIND": activation.kind, "ALPHA": activation.alpha, "LIMIT": activation.limit}


@triton.jit
def activate_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAPS)
    token, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates, inside = gate_up + token * 2 * WIDTH + features, features < WIDTH
    gate, up = tl.load(gates, inside, 0.0), tl.load(gates + WIDTH, inside, 0.0)
    tl.store(out + token * WIDTH + features, activated(gate, up, KIND, ALPHA, LIMIT), inside)


def activate(gate_up: Tensor, activation: Activation = SILU) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out, grid = gate_up.new_empty((tokens, width)), (tokens, ceil_div(width, BLOCK))
    launch(
        activate_kernel, grid, gate_up, out, WIDTH=width, BLOCK=BLOCK, **constants_of(activation)
    )
    return out
