"""The scheduler with too little KV or too few slots, on a runner that computes nothing.

python benchmarks/scheduling.py pool|tail|replicas [--prompts N] [--seeds 3]
python benchmarks/scheduling.py throughput --prompts 8 --medians 200 --seeds 1  # with a model

Each prompt has 1,024 tokens and 8 samples. A sample stops after a number of tokens that the
scheduler cannot see: log-normal, alike within a group, and at most 2,048. The demand is the most KV
that the batch holds when it has all it wants. Waste is tokens computed over tokens needed.
"""

import argparse
import random
import statistics
import time
from typing import NamedTuple

from rollout import Settings
from rollout.engine.process.startup import build_runner
from rollout.engine.scheduling.core import EngineCore
from rollout.engine.scheduling.plan import ChunkResult
from rollout.engine.scheduling.scheduler import Scheduler
from rollout.frontend.model import resolve_model
from rollout.frontend.replicas.router import Router
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.messages import Placement, Request, Token
from rollout.protocol.sampling import SamplingParams

PROMPT, GROUP, LONGEST, STOP = 1024, 8, 2048, 0


class StoppingRunner:
    def __init__(self, lengths, real=None):
        self._lengths = lengths  # by seed
        self._real = real  # a runner that does each step's work, though its tokens are not used

    def launch(self, plan):
        if self._real:
            self._real.collect(self._real.launch(plan))
        return [ChunkResult([self._token(chunk)] if chunk.sampling else []) for chunk in plan]

    def _token(self, chunk):
        seed = chunk.sampling.seed
        is_last = chunk.start + len(chunk.tokens) + 1 >= PROMPT + self._lengths[seed]
        return Token(STOP if is_last else seed + 1, 0.0)

    def collect(self, launched):
        return launched


def output_lengths(prompts, median, seed):
    rng = random.Random(seed)
    typical = [median * rng.lognormvariate(0, 0.6) for _ in range(prompts)]
    lengths = (each * rng.lognormvariate(0, 0.35) for each in typical for _ in range(GROUP))
    return [min(max(round(length), 2), LONGEST) for length in lengths]


class Work(NamedTuple):
    waste: float
    steps: int
    pages: int  # the most that were in use


def requests_for(lengths, common=0):
    prompts = [
        [1] * common + [10**4 + index] * (PROMPT - common) for index in range(len(lengths) // GROUP)
    ]
    params, stops = SamplingParams(max_new_tokens=LONGEST), frozenset([STOP])
    return [
        Request(key, prompts[key // GROUP], params, key, LONGEST, stops)
        for key in range(len(lengths))
    ]


def run(
    lengths, pages=None, slots=None, forecasts=True, reorders=True, common=0, side=None, real=None
):
    """All prompts begin with `common` tokens of one system prompt."""
    pages = pages or len(lengths) * (PROMPT + LONGEST) // PAGE_SIZE
    scheduler = Scheduler(pages, 8192, slots or len(lengths), side=side)
    scheduler.forecast = scheduler.forecast if forecasts else None
    scheduler.longest_first = scheduler.longest_first if reorders else None
    core = EngineCore(StoppingRunner(lengths, real), scheduler)
    core.submit(requests_for(lengths, common))
    steps = peak = 0
    while core.can_step:
        core.step()
        steps += 1
        peak = max(peak, pages - scheduler.cache.available)
    needed = common + len(lengths) // GROUP * (PROMPT - common - 1) + sum(lengths)
    return Work(scheduler.totals.computed_tokens / needed, steps, peak)


def pool(lengths):
    demand = run(lengths).pages
    for share in (0.5, 0.25):
        for name, forecasts in (("admitting until full", False), ("by the forecast", True)):
            work = run(lengths, int(demand * share), forecasts=forecasts)
            yield f"{share} of the demand, {name}: waste", work.waste
            yield f"{share} of the demand, {name}: steps", work.steps


def throughput(lengths):
    """`pool`, with SmolLM2 computing each step."""
    from serving import MODEL

    demand = run(lengths).pages
    settings = Settings(model_path=MODEL, device="cpu", max_total_tokens=demand * PAGE_SIZE)
    real, _ = build_runner(resolve_model(settings).start_command(), Placement())
    run([2] * GROUP, demand, real=real)  # to warm up
    for share in (0.5, 0.25):
        for name, forecasts in (("admitting until full", False), ("by the forecast", True)):
            began = time.perf_counter()
            work = run(lengths, int(demand * share), forecasts=forecasts, real=real)
            rate = sum(lengths) / (time.perf_counter() - began)
            yield f"{share} of the demand, {name}: tokens/s", rate
            yield f"{share} of the demand, {name}: waste", work.waste


def tail(lengths):
    for slots in (64, 128, 256):
        in_order, longest_first = (run(lengths, slots=slots, reorders=x) for x in (False, True))
        yield f"{slots} slots: steps over those in order", longest_first.steps / in_order.steps
        for share in (2, 1):
            pages = share * in_order.pages
            ours, theirs = (run(lengths, pages, slots, reorders=x) for x in (True, False))
            yield f"{slots} slots, {share} times the demand: steps", ours.steps / theirs.steps
            yield f"{slots} slots, {share} times the demand: waste", ours.waste


def replicas(lengths, slots=64):
    """One queue for all replicas' slots is the best that moving samples between them could do."""
    for count in (2, 4):
        router, shares = Router(count, 10**6, slots), [[] for _ in range(count)]
        for request in requests_for(lengths):
            shares[router.route(request)].append(lengths[request.key])
        routed = max(run(own, slots=slots).steps for own in shares)
        shared = run(lengths, slots=count * slots).steps
        yield f"{count} replicas: steps with one queue over those as routed", shared / routed


def main():
    parts = {each.__name__: each for each in (pool, throughput, tail, replicas)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--prompts", type=int, default=96)
    parser.add_argument("--medians", nargs="+", type=int, default=[400, 1200])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    for median in args.medians:
        batches = (output_lengths(args.prompts, median, seed) for seed in range(args.seeds))
        runs = [dict(parts[args.part](lengths)) for lengths in batches]
        for name in runs[0]:
            mean = statistics.mean(each[name] for each in runs)
            print(f"a median of {median} tokens, {name} {mean:.2f}", flush=True)


if __name__ == "__main__":
    main()
