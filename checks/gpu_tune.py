"""Time the candidate tilings on this GPU, and store the best as the table for its kind of chip.

python -m checks.gpu_tune [--log FILE]

Each candidate runs in a graph, beside the norm that follows or precedes it in a model, on weights
that are not in the cache. A new table may split GEMMs elsewhere, and so change sampled bits.
"""

import argparse
import functools
import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import torch
import torch.nn.functional as F
import triton
from msgspec.structs import replace

from checks.compiling import compile_all, registers_and_spills, specialisation_of
from checks.shapes import MEASURED, gemm_shapes
from rollout.engine.execution.batch import BatchBuilder
from rollout.engine.scheduling.plan import Chunk
from rollout.kernels.interface import ExpertWeights, LayerCache, Matrix, Routing
from rollout.kernels.triton import experts, tiles
from rollout.kernels.triton.activation import activate
from rollout.kernels.triton.attention import decode, prefill
from rollout.kernels.triton.attention.sharing import find_tiles
from rollout.kernels.triton.attention.softmax import Problem
from rollout.kernels.triton.launch import ceil_div, current_chip, recording
from rollout.kernels.triton.matmul import matmul
from rollout.kernels.triton.norm import add_norm
from rollout.kernels.triton.tiles import AttentionTiling, Gemm, GemmTiling, TilingsUpTo
from rollout.models.config import read_spec
from rollout.protocol.constants import PAGE_SIZE
from rollout.runtime import cuda

DTYPE = torch.bfloat16
# The batch that is timed, and the largest that its winner serves.
BATCHES = {1: 16, 32: 32, 64: 64, 128: 128, 256: 256, 512: 768, 4096: 4096}
EXPERT_BATCHES = {1: 4, 16: 32, 64: 128, 256: 384, 1024: 2048, 8192: 8192}
PREFETCHES = (0, 256, 1024, 4096)
COLD_BYTES = 150e6  # several times any L2
# Sequences, their context, and how much of it groups of 8 share.
DECODES = [(1, 288, 0), (64, 288, 0), (256, 288, 0), (32, 4096, 1024), (1, 32000, 0)]


@dataclass
class Trial:
    label: dict
    work: Callable[[int], object]  # its argument picks a copy of the weights or the KV
    copies: int
    tiling: GemmTiling | AttentionTiling | None = None  # None is cuBLAS
    microseconds: float = math.inf


class Bench:
    def __init__(self, device):
        self.device, self.trials = device, []
        self._noise = torch.empty(2**30, dtype=DTYPE, device=device).normal_(0, 0.03)
        self._usable = {}
        self._recorder, self._last_graph = cuda.GraphRecorder(device), None

    def noise(self, *shape, copy=0):
        size = math.prod(shape)
        return self._noise[copy * size : (copy + 1) * size].view(shape)

    def copies(self, size):
        return max(min(math.ceil(COLD_BYTES / (2 * size)), 12, len(self._noise) // size), 1)

    def _fits(self, compiled):
        limit = torch.cuda.get_device_properties(self.device).shared_memory_per_block_optin
        return compiled.metadata.shared <= limit and not registers_and_spills(compiled)[1]

    def _compile(self, trials):
        """Returns the trials whose kernels neither spill nor want too much shared memory."""
        needs, new = [], {}
        for trial in trials:
            with recording(current_chip()) as launches:
                trial.work(0)
            needs.append({specialisation_of(launch): launch for launch in launches})
            new |= {key: launch for key, launch in needs[-1].items() if key not in self._usable}
        for launch, compiled in compile_all(new.values()):
            self._usable[specialisation_of(launch)] = self._fits(compiled)
        return [
            t for t, keys in zip(trials, needs, strict=True) if all(map(self._usable.get, keys))
        ]

    def _time(self, trial):
        # The old graph lives until now, so that their common pool of memory does.
        self._last_graph = replay = self._recorder.record(
            lambda: [trial.work(copy) for copy in range(trial.copies)][-1]
        )
        events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
        for event in events:
            replay()
            event.record()
        events[-1].synchronize()
        times = sorted(a.elapsed_time(b) for a, b in itertools.pairwise(events))
        return times[1] * 1e3 / trial.copies

    def run(self, trials):
        for trial in self._compile(trials):
            trial.microseconds = self._time(trial)
        self.trials += trials
        return trials


def fastest(trials):
    return min(trials, key=lambda trial: trial.microseconds)


def gemm_tilings(tokens, rows):
    """Those whose pipeline is deep enough to hide memory, and small enough to fit."""
    for sides in itertools.product(tokens, rows, (64, 128, 256)):
        outputs, stage_bytes = sides[0] * sides[1], 2 * (sides[0] + sides[1]) * sides[2]
        if outputs <= 128 * 256 and 10e3 < stage_bytes < 50e3:
            warps = 8 if outputs >= 128 * 128 else 2 if outputs == 16 * 16 else 4
            stages = (3, 4) if stage_bytes > 30e3 else (4, 6)
            yield from (GemmTiling(*sides, warps, count, ahead=256) for count in stages)


def gemm_trial(bench, kind, rows, columns, tokens, splits, tiling):
    x, copies = bench.noise(tokens, columns), bench.copies(rows * columns)
    width = columns if kind == "gated" else rows
    residual = x.new_zeros(tokens, width) if kind != "logits" else None
    gains = bench.noise(width)

    def multiply(x, weight):
        if tiling is None:
            return activate(F.linear(x, weight)) if kind == "gated" else F.linear(x, weight)
        dtype = torch.float32 if kind == "logits" else DTYPE
        return matmul(x, weight, None, dtype, tiling, splits, kind == "gated")

    def work(copy):
        weight = bench.noise(rows, columns, copy=copy)
        if kind == "gated":
            return multiply(add_norm(x, residual, gains, 1e-6), weight)
        out = multiply(x, weight)
        return out if kind == "logits" else add_norm(out, residual, gains, 1e-6)

    label = {"kind": kind, "rows": rows, "columns": columns, "tokens": tokens, "splits": splits}
    return Trial(label, work, min(copies, 2) if tokens > 512 else copies, tiling)


def gemm_candidates(kind, rows, columns, tokens):
    """(splits, tiling) pairs that give a GPU neither far too few programs nor needless terms."""
    widest = max(min(tokens, 256), 16)
    sides = [side for side in (widest // 4, widest // 2, widest) if side >= min(widest, 32)]
    heights = (
        (16, 32, 64, 128) if widest == 16 else (32, 64, 128) if widest < 128 else (64, 128, 256)
    )
    most_splits = 8 if kind == "linear" else 1
    for splits in (count for count in (1, 2, 4, 8) if count <= min(most_splits, columns // 256)):
        found = []
        for tiling in gemm_tilings(sides, heights):
            programs = ceil_div(tokens, tiling.tokens) * ceil_div(rows, tiling.rows)
            if splits == 1 or (tokens <= 512 and programs * splits <= 400):
                found.append((programs * splits, tiling))
            if splits > 1 and tokens >= 64 and tiling.tokens * tiling.rows <= 128 * 128:
                found.append((programs, replace(tiling, folds=True)))
        enough = min(90, max((programs for programs, _ in found), default=0) // 2)
        yield from ((splits, tiling) for programs, tiling in found if programs >= enough)


def tune_gemm(bench, kind, rows, columns):
    trial = functools.partial(gemm_trial, bench, kind, rows, columns)
    batches = [tokens for tokens in BATCHES if kind != "logits" or tokens <= 256]
    best = {}  # by splits, then by batch
    for tokens in batches:
        trials = bench.run(
            [trial(tokens, *c) for c in gemm_candidates(kind, rows, columns, tokens)]
        )
        for splits, own in itertools.groupby(trials, lambda each: each.label["splits"]):
            best.setdefault(splits, {})[tokens] = fastest(own)
    complete = [splits for splits, own in best.items() if len(own) == len(batches)]
    splits = min(complete, key=lambda n: math.prod(t.microseconds for t in best[n].values()))

    entries = []
    for tokens, winner in best[splits].items():
        tilings = [replace(winner.tiling, ahead=ahead) for ahead in PREFETCHES]
        winner = fastest(bench.run([trial(tokens, splits, tiling) for tiling in tilings]))
        rivals = bench.run([trial(tokens, 1, None)] if kind != "logits" else [])
        entries.append(
            TilingsUpTo(BATCHES[tokens], winner.tiling, fastest([winner, *rivals]) is not winner)
        )
    return Gemm(kind, rows, columns, splits, entries)


def experts_trial(bench, spec, tokens, tiling):
    count, inner, hidden = spec.experts.count, spec.experts.intermediate_size, spec.hidden_size
    gate_up = Matrix(bench.noise(count * 2 * inner, hidden), count * 2 * inner, hidden)
    down = Matrix(bench.noise(count * hidden, inner, copy=2), count * hidden, inner)
    weights, x = ExpertWeights(count, inner, gate_up, down), bench.noise(tokens, hidden)
    torch.manual_seed(0)
    scores = torch.rand(4, count, tokens, device=bench.device)
    gates, chosen = scores.topk(spec.experts.per_token, dim=1)
    routings = [Routing(own.T, gate.T) for own, gate in zip(chosen.int(), gates, strict=True)]
    label = {"kind": "experts", "tokens": tokens}
    return Trial(label, lambda copy: experts.mix(x, weights, routings[copy], tiling), 4, tiling)


def tune_experts(bench, spec):
    entries, fraction = [], spec.experts.per_token / spec.experts.count
    for tokens, most in EXPERT_BATCHES.items():
        load = tokens * fraction
        sides = [n for n in (16, 32, 64, 128, 256) if min(load, 128) <= n <= max(2 * load, 16)]
        tilings = gemm_tilings(sides, (32, 64, 128, 256))
        trials = [experts_trial(bench, spec, tokens, replace(t, ahead=0)) for t in tilings]
        entries.append(TilingsUpTo(most * fraction, fastest(bench.run(trials)).tiling))
    return Gemm("experts", 2 * spec.experts.intermediate_size, spec.hidden_size, 1, entries)


def attention_trials(bench, spec, sequences, context, shared, new, attend, tilings):
    """Each sequence has `new` tokens at the end of its context."""
    width, plan, pages = ceil_div(context, PAGE_SIZE), [], 0
    for slot in range(sequences):
        inherited = plan[-1].pages[: shared // PAGE_SIZE] if slot % 8 else []
        own = list(range(pages, pages := pages + width - len(inherited)))
        plan.append(Chunk([0] * new, context - new, slot, inherited + own))
    builder = BatchBuilder(bench.device, 0)
    builder.reserve(sequences, spec.context_length // PAGE_SIZE)
    batch = builder.build(plan)
    mixer = spec.layers[0].mixer
    shape = (2, pages * PAGE_SIZE, mixer.num_key_value_heads, mixer.head_dim)
    queries = bench.noise(sequences * new, mixer.num_attention_heads, mixer.head_dim)
    out = torch.empty_like(queries)

    def work(tiling, copy):
        cache = LayerCache(*bench.noise(*shape, copy=copy))
        attend(Problem(queries, cache, batch, spec.context_length, 0.0, out), tiling)
        return out

    group = mixer.num_attention_heads // mixer.num_key_value_heads
    for per_tile in {tiling.rows // group for tiling in tilings if batch.decodes}:
        batch.attention_tiles[per_tile] = find_tiles(batch, per_tile)  # once a step, so not timed
    label = {"kind": "attention", "heads": queries.shape[1], "shape": (sequences, context, new)}
    copies = max(bench.copies(math.prod(shape)), 2)
    return bench.run([Trial(label, functools.partial(work, t), copies, t) for t in tilings])


def tune_attention(bench, specs):
    def best(rounds, keys=None):
        """The tiling with the least geometric mean of its times."""
        columns = [own for own in zip(*rounds, strict=True) if keys in (None, own[0].tiling.keys)]
        return min(columns, key=lambda own: math.prod(t.microseconds for t in own))[0].tiling

    narrow = [
        AttentionTiling(rows, keys, warps, stages, resident, swaps)
        for rows, warps, swaps in [
            (16, 2, False),
            (16, 4, False),
            (32, 4, False),
            (16, 4, True),
            (32, 4, True),
            (64, 4, False),
        ]
        for keys in ((64,) if swaps else (32, 64))
        for stages in (2, 3, 5)
        for resident in (3, 6)
    ]
    wide = [
        AttentionTiling(rows, keys, rows // 16, stages)
        for rows, keys, stages in itertools.product((64, 128), (32, 64, 128), (2, 3, 5))
    ]
    for_decode = best(
        attention_trials(bench, spec, *case, 1, decode.attend, narrow)
        for spec in specs
        for case in DECODES
    )
    exact, fast = (
        [
            attention_trials(bench, specs[0], sequences, context, 0, 1024, attend, wide)
            for sequences, context in ((8, 1024), (2, 8192))
        ]
        for attend in (functools.partial(prefill.attend, is_exact=each) for each in (True, False))
    )
    return tiles.AttentionTilings(for_decode, best(exact, for_decode.keys), best(fast))


def tune(bench, tuned_on):
    specs = [read_spec(config, {}, {}) for config in MEASURED.values()]
    gemms = []
    for shape in dict.fromkeys(s for config in MEASURED.values() for s in gemm_shapes(config)):
        gemms.append(tune_gemm(bench, *shape))
        print(*shape, "in", gemms[-1].splits, "splits", flush=True)
    gemms += [tune_experts(bench, spec) for spec in specs if spec.experts]
    return tiles.Table(tuned_on, tune_attention(bench, specs), gemms)


def as_text(table):
    """JSON with a line for each tiling."""
    text = msgspec.json.encode(table).decode()
    for marker, indent in (('"attention"', 1), ('"gemms"', 1), ('{"kind"', 2)):
        text = text.replace(marker, "\n" + " " * indent + marker)
    return text.replace('"entries":[', '"entries":[\n   ').replace("e],[", "e],\n   [") + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", help="a JSONL file for every candidate's time")
    log = parser.parse_args().log
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU")
    bench = Bench(torch.device("cuda"))
    try:
        table = tune(bench, f"{torch.cuda.get_device_name()}, Triton {triton.__version__}")
    finally:
        if log:
            with open(log, "w") as file:
                for trial in bench.trials:
                    line = {"tiling": msgspec.to_builtins(trial.tiling), "us": trial.microseconds}
                    print(json.dumps(trial.label | line), file=file)
    path = tiles.table_path(current_chip().capability)
    path.parent.mkdir(exist_ok=True)
    path.write_text(as_text(table))
    print(f"{len(bench.trials)} candidates timed; the table is {path}")


if __name__ == "__main__":
    main()
