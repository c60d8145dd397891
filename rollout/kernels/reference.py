"""Every kernel in plain float32 torch: slow, short, and the oracle for the others."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.kernels import composed
from rollout.kernels.interface import (
    DenseLayer,
    Filters,
    ForwardBatch,
    HeadNorm,
    LayerCache,
    Matrix,
)
from rollout.protocol.constants import PAGE_SIZE

QUERY_BLOCK = 256  # queries scored at once, which bounds the memory of a long prefill


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, -1)
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


class ReferenceKernels:
    name = "reference"
    is_asynchronous = False
    activation_dtype = cache_dtype = torch.float32

    gated_linear = composed.gated_linear
    add_lora = composed.add_lora
    route = composed.route
    mix_experts = composed.mix_experts
    sample = composed.sample

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def new_matrix(self, rows: int, columns: int, dtype: torch.dtype) -> Matrix:
        return Matrix(torch.zeros(rows, columns, dtype=dtype, device=self.device), rows, columns)

    def write_rows(self, matrix: Matrix, start: int, rows: Tensor) -> None:
        matrix.data[start : start + len(rows)] = rows

    def take_rows(self, matrix: Matrix, indices: Tensor) -> Tensor:
        return matrix.data[indices.to(matrix.data.device)].float()

    def new_cache(self, pages: int, kv_heads: int, head_size: int) -> LayerCache:
        keys = torch.empty(pages * PAGE_SIZE, kv_heads, head_size, device=self.device)
        return LayerCache(keys, torch.empty_like(keys))

    def linear(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None = None, as_terms: bool = False
    ) -> Tensor:
        return F.linear(x, matrix.data.float(), bias)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.linear(x, matrix)

    def grouped_linear(self, x: Tensor, matrix: Matrix, starts: Tensor, rows: int) -> Tensor:
        groups = zip(
            x.split(starts.diff().tolist()), matrix.data.chunk(len(starts) - 1), strict=True
        )
        return torch.cat([F.linear(own, weight[:rows].float()) for own, weight in groups])

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _rms_norm(residual.add_(x), weight, eps)

    def rotate_and_cache(
        self,
        qkv: Tensor,
        angles: Tensor,
        norm: HeadNorm | None,
        cache: LayerCache,
        batch: ForwardBatch,
    ) -> Tensor:
        kv_heads = cache.keys.shape[1]
        queries, keys, values = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        if norm is not None:
            queries = _rms_norm(queries, norm.query, norm.eps)
            keys = _rms_norm(keys, norm.key, norm.eps)
        cache.keys[batch.kv_indices] = _rotate(keys, angles[batch.positions])
        cache.values[batch.kv_indices] = values
        return _rotate(queries, angles[batch.positions])

    def attend(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: ForwardBatch,
        window: int,
        softcap: float = 0.0,
    ) -> Tensor:
        group = queries.shape[1] // cache.keys.shape[1]
        output = torch.empty_like(queries)
        starts = batch.starts.tolist()
        for start, end in itertools.pairwise(starts):
            pages = batch.page_table[batch.slots[start]]
            seen = torch.arange(int(batch.positions[end - 1]) + 1, device=self.device)
            kv_indices = pages[seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE
            keys = cache.keys[kv_indices].repeat_interleave(group, 1)
            values = cache.values[kv_indices].repeat_interleave(group, 1)
            for first in range(start, end, QUERY_BLOCK):
                rows = slice(first, min(first + QUERY_BLOCK, end))
                scores = torch.einsum("qhd,khd->hqk", queries[rows], keys) / keys.shape[2] ** 0.5
                scores = (scores / softcap).tanh() * softcap if softcap else scores
                distance = batch.positions[rows, None] - seen
                scores.masked_fill_((distance < 0) | (distance >= window), -torch.inf)
                output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        return output

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    def fuse(self, layers: Sequence[DenseLayer]) -> None:
        return None

    def log_softmax(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        return (logits / temperatures[:, None]).log_softmax(-1)

    def draw(self, logprobs: Tensor, filters: Filters) -> tuple[Tensor, Tensor]:
        ranked = logprobs.sort(-1, descending=True).values
        thresholds = ranked.gather(1, filters.top_k[:, None] - 1)

        mass = (ranked.double().exp() * (ranked >= thresholds)).cumsum(-1)
        last = (mass < filters.top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True)
        nucleus = torch.maximum(thresholds, ranked.gather(1, last))
        thresholds = torch.where(filters.top_p[:, None] < 1, nucleus, thresholds)
        thresholds = torch.maximum(
            thresholds, (ranked[:, :1] + filters.min_p[:, None].log()).float()
        )

        mass = (logprobs.double().exp() * (logprobs >= thresholds)).cumsum(-1)
        drawn = (mass <= filters.uniform[:, None] * mass[:, -1:]).sum(-1)
        drawn = drawn.clamp(max=logprobs.shape[1] - 1)
        return torch.where(filters.top_k == 1, logprobs.argmax(-1), drawn), thresholds[:, 0]
