"""Inputs for comparing one set of kernels with another."""

import dataclasses
import itertools
import random
from types import SimpleNamespace

import torch

from rollout.engine.execution.batch import BatchBuilder
from rollout.engine.scheduling.plan import Chunk
from rollout.kernels.interface import (
    DeltaRule,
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


def latent_case(heads, rank, rope_dim, length):
    """One sequence on shuffled pages."""
    return SimpleNamespace(
        queries=torch.randn(length, heads, rank + rope_dim),
        latents=torch.randn(length, rank + rope_dim).bfloat16().float().split([rank, rope_dim], 1),
        pages=torch.randperm(-(-length // PAGE_SIZE)).tolist(),
    )


def run_latents(kernels, case, cuts=()):
    """Attend in steps that end at the `cuts`. Returns the results and the cache."""
    device, dtype = kernels.device, kernels.activation_dtype
    cache = kernels.new_latent_cache(len(case.pages), *(x.shape[1] for x in case.latents))
    cache.keys.fill_(torch.nan)  # slots that were never written must not leak in
    cache.values.fill_(torch.nan)
    results = []
    for start, end in itertools.pairwise([0, *cuts, len(case.queries)]):
        batch = BatchBuilder(device, 0).build([Chunk([0] * (end - start), start, 0, case.pages)])
        queries, *latents = (x[start:end].to(device, dtype) for x in (case.queries, *case.latents))
        results.append(kernels.attend_to_latents(queries, tuple(latents), cache, batch, 0.1))
    return torch.cat(results).float(), cache


def delta_case(key_heads, key_size, value_heads, value_size, length, dtype=torch.float32):
    """One sequence. Its heads range from never forgetting to forgetting all in one token.

    A stretch of it repeats one token, whose equal keys are the hardest case for a chunk's solve.
    """
    channels = 2 * key_heads * key_size + value_heads * value_size
    x = torch.randn(length, channels + 2 * value_heads)
    x[:, channels:] *= 3
    x[length // 2 : length // 2 + 20] = x[length // 2]
    weights = torch.randn(4, channels), torch.linspace(-9, 3, value_heads), torch.randn(value_heads)
    sizes = key_heads, key_size, value_heads, value_size
    return SimpleNamespace(x=x.to(dtype), sizes=sizes, weights=weights)


def run_delta(kernels, case, steps, size=0):
    """Each step lists its runs as (start, end, the row to read, the rows for its last tokens).

    Returns each token's latest result. With a `size`, steps are padded as for a graph.
    """
    device, dtype = kernels.device, kernels.activation_dtype
    rule = DeltaRule(*case.sizes, *(each.to(device) for each in case.weights))
    rows = 1 + max(row for step in steps for *_, writes in step for row in writes)
    cache = kernels.new_states(rows, rule)
    for field in dataclasses.fields(cache):
        getattr(cache, field.name).fill_(torch.nan)  # leftovers must not leak in
    spec = SimpleNamespace(has_recurrent_state=True, has_vision=False, window=0)
    x, builder = case.x.to(device, dtype), BatchBuilder(device, 0, spec)
    results = x.new_full((len(x), *case.sizes[2:]), torch.nan)
    for step in steps:
        plan = [
            Chunk([0] * (end - start), start, 0, [0] * end, state_read=read, state_writes=writes)
            for start, end, read, writes in step
        ]
        batch = builder.build(plan, size=size)
        out = kernels.gated_delta(x[batch.positions], rule, cache, batch.runs)
        assert out.isfinite().all(), "a graph's padding goes on through the model too"
        for (start, end, *_), own in zip(step, _by_chunk(out, plan), strict=True):
            results[start:end] = own
    return results.float()


def _by_chunk(out, plan):
    lengths = [len(chunk.tokens) for chunk in plan]
    return out[: sum(lengths)].split(lengths)


def delta_in_every_way(kernels, case):
    """The results for the whole sequence, by each way's name."""
    length, generator = len(case.x), random.Random(0)

    def split_at(cuts, row_of=lambda index: 0):
        spans = enumerate(itertools.pairwise([0, *cuts, length]))
        return [[(*span, row_of(k - 1) if k else -1, [row_of(k)])] for k, span in spans]

    # Each step has a token and four drafts, and the next goes on after those that were accepted.
    drafts, start, row = [], 0, -1
    while start < length:
        end = min(start + 5, length)
        writes = [0, *(other for other in range(1, 6) if other != row)][: end - start]
        drafts.append([(start, end, row, writes)])
        accepted = generator.randrange(end - start)
        start, row = start + 1 + accepted, writes[accepted]
    cuts, fork = sorted(generator.sample(range(1, length), length // 14)), length // 3
    siblings = [(fork, fork + 1, 0, [1]), (0, 19, -1, [2]), (fork, length, 0, [])]
    ways = {
        "as a prefill": (split_at([]),),
        "as decodes": (split_at(range(1, length)),),
        "split anywhere": (split_at(cuts),),
        "through snapshots": (split_at(sorted({*cuts, *range(16, length, 16)}), lambda k: k % 3),),
        "as drafts in a graph": (drafts, 8),
        "beside others": ([[(0, fork, -1, [0])], siblings],),
    }
    return {name: run_delta(kernels, case, *way) for name, way in ways.items()}
