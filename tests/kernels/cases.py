"""Inputs for comparing one set of kernels with another."""

from types import SimpleNamespace

import torch

from rollout.constants import PAGE_SIZE
from rollout.engine.batch import BatchBuilder
from rollout.engine.plan import Chunk
from rollout.kernels.interface import Filters, HeadNorm

# top_k, top_p and min_p, for a vocabulary of 301
CUTS = [
    (301, 1, 0),
    (1, 1, 0),
    (7, 1, 0),
    (301, 0.8, 0),
    (301, 1, 0.1),
    (40, 0.7, 0.2),
    (301, 1e-9, 0),
]


def attention_case(heads, kv_heads, size, spans):
    """Sequences on shuffled pages. Each span is the (start, end) of a sequence's new tokens."""
    needed = [-(-end // PAGE_SIZE) for _, end in spans]
    order = torch.randperm(sum(needed)).split(needed)
    turns = torch.rand(max(end for _, end in spans), size // 2) * 6
    return SimpleNamespace(
        spans=spans,
        kv_heads=kv_heads,
        pages=[pages.tolist() for pages in order],
        qkv=[torch.randn(end, heads + 2 * kv_heads, size) for _, end in spans],
        angles=torch.cat([turns.cos(), turns.sin()], 1),
        norms=(1 + torch.rand(2, size)) if kv_heads % 2 else None,
    )


def run_attention(kernels, case, window, writer=None):
    """Cache what comes before each span, and attend for the span. `writer` may do the caching."""
    device, dtype, total = kernels.device, kernels.activation_dtype, sum(map(len, case.pages))
    cache = kernels.new_cache(total + 1, case.kv_heads, case.angles.shape[1])
    cache.keys.fill_(torch.nan)  # slots that were never written must not leak in
    cache.values.fill_(torch.nan)
    norm = None if case.norms is None else HeadNorm(*case.norms.to(device, dtype), 1e-6)
    for spans in ([(0, start) for start, _ in case.spans], case.spans):
        parts = [p for p in zip(spans, case.pages, case.qkv, strict=True) if p[0][0] < p[0][1]]
        plan = [
            Chunk([0] * (end - start), start, slot, pages)
            for slot, ((start, end), pages, _) in enumerate(parts)
        ]
        batch = BatchBuilder(device, total).build(plan)
        qkv = torch.cat([qkv[start:end] for (start, end), _, qkv in parts]).to(device, dtype)
        queries = (writer or kernels).rotate_and_cache(
            qkv, case.angles.to(device), norm, cache, batch
        )
    return kernels.attend(queries, cache, batch, window).float()


def filters(rows, top_k, top_p, min_p, device="cpu"):
    def column(value):
        return torch.full((rows,), value, dtype=torch.float64, device=device)

    uniform = torch.rand(rows, dtype=torch.float64, device=device)
    return Filters(column(top_k).long(), column(top_p), column(min_p), uniform)
