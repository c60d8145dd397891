"""Add to the residual stream and take its RMSNorm, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.triton.launch import launch


@triton.jit
def add_norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    features = tl.arange(0, PADDED)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + features, features < WIDTH
    added = tl.load(x + places, inside, 0.0).to(tl.float32) + tl.load(
        residual + places, inside, 0.0
    )
    tl.store(residual + places, added.to(residual.dtype.element_ty), inside)
    scale = tl.rsqrt(tl.sum(added * added, 0) / WIDTH + eps)
    result = added * scale * tl.load(weight + features, inside, 0.0)
    tl.store(out + places, result.to(out.dtype.element_ty), inside)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, padded = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    shape = {"WIDTH": x.shape[1], "PADDED": padded, "num_warps": min(max(padded // 512, 1), 16)}
    launch(add_norm_kernel, (len(x),), x, residual, weight, out, eps, **shape)
    return out
