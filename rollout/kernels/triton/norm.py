"""Add up a GEMM's terms, add them to the residual stream and take its RMSNorm, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.triton.launch import launch, next_power_of_2, wait_for_inputs
from rollout.kernels.triton.sums import load_terms, pairwise_sum, term_layout


@triton.jit
def add_norm_kernel(
    x: tl.tensor,  # [TERMS, tokens, WIDTH]
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    term_stride: tl.tensor,
    eps: tl.tensor,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    features = tl.arange(0, PADDED)[None, :]
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + features, features < WIDTH
    gains = tl.load(weight + features, inside, 0.0)
    wait_for_inputs(OVERLAPS)
    gemm = load_terms(x + places, term_stride, inside, TERMS).to(out.dtype.element_ty)
    added = gemm.to(tl.float32) + tl.load(residual + places, inside, 0.0)
    tl.store(residual + places, added.to(residual.dtype.element_ty), inside)
    scale = tl.rsqrt(pairwise_sum(added * added) / WIDTH + eps)
    tl.store(out + places, (added * scale * gains).to(out.dtype.element_ty), inside)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = residual.shape
    terms, term_stride = term_layout(x)
    out, padded = torch.empty_like(residual), next_power_of_2(width)
    launch(
        add_norm_kernel,
        (tokens,),
        *(x, residual, weight, out, term_stride, eps),
        TERMS=terms,
        WIDTH=width,
        PADDED=padded,
        num_warps=min(max(padded // 256, 1), 16),
    )
    return out
