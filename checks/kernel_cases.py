"""Inputs for comparing one set of kernels with another."""

import random
from types import SimpleNamespace

import torch

from rollout.engine.execution.batch import BatchBuilder
from rollout.engine.scheduling.plan import Chunk
from rollout.kernels.interface import (
    ExpertWeights,
    Filters,
    HeadNorm,
    Lora,
    LoraBatch,
    RouterWeights,
)
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import ExpertsSpec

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
    angles = torch.rand(max(end for _, end in spans), size // 2) * 6
    return SimpleNamespace(
        spans=spans,
        kv_heads=kv_heads,
        pages=[pages.tolist() for pages in order],
        qkv=[torch.randn(end, heads + 2 * kv_heads, size) for _, end in spans],
        rope_table=torch.cat([angles.cos(), angles.sin()], 1),
        norms=(1 + torch.rand(2, size)) if kv_heads % 2 else None,
    )


def run_attention(kernels, case, window, writer=None, softcap=0.0):
    """Cache what comes before each span, and attend for the span. `writer` may do the caching."""
    device, dtype, total = kernels.device, kernels.activation_dtype, sum(map(len, case.pages))
    cache = kernels.new_cache(total + 1, case.kv_heads, case.rope_table.shape[1])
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
            qkv, case.rope_table.to(device), norm, cache, batch
        )
    return kernels.attend(queries, cache, batch, window, softcap).float()


def family_of_sequences(count, longest, seed):
    """(length, pages) of sequences that each go on from whole pages of an earlier one."""
    generator, family, pages = random.Random(seed), [], 0
    for _ in range(count):
        length, inherited = generator.choice(family) if family else (0, [])
        inherited = inherited[: generator.randint(length // PAGE_SIZE // 2, length // PAGE_SIZE)]
        inherited = inherited[: (longest - 2) // PAGE_SIZE]
        length = generator.randint(len(inherited) * PAGE_SIZE + 2, longest) if family else longest
        own = -(-length // PAGE_SIZE) - len(inherited)
        family.append((length, inherited + list(range(pages, pages + own))))
        pages += own
    generator.shuffle(family)
    return family, pages


def attend_in_every_way(kernels, heads, kv_heads, size, family, pages, window):
    """The last two tokens of each sequence, as [sequences, 2, heads, size], by each way's name."""
    device, dtype = kernels.device, kernels.activation_dtype
    generator = torch.Generator().manual_seed(0)
    cache = kernels.new_cache(pages, kv_heads, size)
    for stored in (cache.keys, cache.values):
        stored.copy_(torch.randn(stored.shape, generator=generator).half())
    queries = torch.randn(len(family), 2, heads, size, generator=generator).half().to(device, dtype)

    def attend(slots, tokens, is_graph=False):
        plan = [
            Chunk([0] * len(tokens), family[slot][0] - 2 + tokens[0], slot, family[slot][1])
            for slot in slots
        ]
        own = queries[slots][:, tokens]
        batch = BatchBuilder(device, 0).build(plan, size=is_graph * len(slots) * len(tokens))
        return kernels.attend(own.flatten(0, 1), cache, batch, window).view_as(own)

    def decode(slots):
        return torch.cat([attend(slots, [0]), attend(slots, [1])], 1)

    everyone = list(range(len(family)))
    return {
        "alone": torch.cat([decode([slot]) for slot in everyone]),
        "sharing pages": decode(everyone),
        "as drafts": attend(everyone, [0, 1], is_graph=True),
        "as a prefill": attend(everyone, [0, 1]),
    }


def filters(rows, top_k, top_p, min_p, device="cpu"):
    def column(value):
        return torch.full((rows,), value, dtype=torch.float64, device=device)

    uniform = torch.rand(rows, dtype=torch.float64, device=device)
    return Filters(column(top_k).long(), column(top_p), column(min_p), uniform)


def as_matrix(kernels, weight):
    matrix = kernels.new_matrix(*weight.shape, weight.dtype)
    kernels.write_rows(matrix, 0, weight)
    return matrix


def random_weight(rows, columns, dtype):
    return (torch.randn(rows, columns) / columns**0.5).to(dtype)


def experts_case(tokens, hidden, count, inner, dtype):
    """An expert's rows are padded, as in a model."""
    gate_up, down = (rows + -rows % 32 for rows in (2 * inner, hidden))
    return SimpleNamespace(
        x=torch.randn(tokens, hidden).to(dtype),
        count=count,
        inner=inner,
        router=random_weight(count, hidden, dtype),
        gate_up=random_weight(count * gate_up, hidden, dtype),
        down=random_weight(count * down, inner, dtype),
    )


def run_experts(kernels, case, per_token, normalises, tokens=slice(None)):
    x = case.x[tokens].to(kernels.device, kernels.activation_dtype)
    router, gate_up, down = (as_matrix(kernels, w) for w in (case.router, case.gate_up, case.down))
    routing = kernels.route(
        x, RouterWeights(ExpertsSpec(case.count, per_token, case.inner, normalises), router)
    )
    mixed = kernels.mix_experts(x, ExpertWeights(case.count, case.inner, gate_up, down), routing)
    return mixed.float().cpu(), routing.experts.cpu()


def lora_case(tokens, rows, columns, dtype):
    """Three adapters, one of which leaves the projection alone, and tokens that have none."""
    pairs = [(random_weight(r, columns, dtype), random_weight(rows, r, dtype)) for r in (16, 48)]
    x, out = torch.randn(tokens, columns).to(dtype), torch.randn(tokens, rows).to(dtype)
    return SimpleNamespace(x=x, out=out, pairs=[*pairs, None], chosen=torch.arange(tokens) * 7 % 4)


def run_lora(kernels, case, tokens=slice(None)):
    device, dtype = kernels.device, kernels.activation_dtype
    adapters = [
        Lora([None, pair and tuple(as_matrix(kernels, half) for half in pair)], device)
        for pair in case.pairs
    ]
    handles = torch.tensor([*(lora.handle for lora in adapters), 0])[case.chosen[tokens]]
    batch = LoraBatch(handles.to(device), (0, 48), {lora.handle: lora for lora in adapters})
    out = case.out[tokens].to(device, dtype, copy=True)
    kernels.add_lora(out, case.x[tokens].to(device, dtype), batch, 1)
    return out.float().cpu()
