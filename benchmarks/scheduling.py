"""Count the scheduler's work with too little KV, or on replicas. No model runs.

python benchmarks/scheduling.py pool|replicas [--prompts N] [--seeds 3]

Each prompt has 1,024 tokens and 8 samples. A sample stops after a number of tokens that the
scheduler cannot see: log-normal, alike within a group, and at most 2,048. The demand is the most KV
that the batch holds when it has all it wants. Waste is tokens computed over tokens needed.
"""

import argparse
import random
import statistics
from typing import NamedTuple

from rollout.engine.scheduling.core import EngineCore
from rollout.engine.scheduling.plan import ChunkResult
from rollout.engine.scheduling.scheduler import Scheduler
from rollout.frontend.replicas.router import Router
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.messages import Request, Token
from rollout.protocol.sampling import SamplingParams

PROMPT, GROUP, LONGEST, STOP = 1024, 8, 2048, 0


class StoppingRunner:
    def __init__(self, lengths):
        self._lengths = lengths  # by seed

    def launch(self, plan):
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


def requests_for(lengths):
    prompts = [[10**4 + index] * PROMPT for index in range(len(lengths) // GROUP)]
    params, stops = SamplingParams(max_new_tokens=LONGEST), frozenset([STOP])
    return [
        Request(key, prompts[key // GROUP], params, key, LONGEST, stops)
        for key in range(len(lengths))
    ]


def run(lengths, pages=None, slots=None, side=None):
    pages = pages or len(lengths) * (PROMPT + LONGEST) // PAGE_SIZE
    scheduler = Scheduler(pages, 8192, slots or len(lengths), side=side)
    core = EngineCore(StoppingRunner(lengths), scheduler)
    core.submit(requests_for(lengths))
    steps = peak = 0
    while core.can_step:
        core.step()
        steps += 1
        peak = max(peak, pages - scheduler.cache.available)
    needed = len(lengths) // GROUP * (PROMPT - 1) + sum(lengths)
    return Work(scheduler.totals.computed_tokens / needed, steps, peak)


def pool(lengths):
    demand = run(lengths).pages
    for share in (0.5, 0.25):
        work = run(lengths, int(demand * share))
        yield f"{share} of the demand: waste", work.waste
        yield f"{share} of the demand: steps", work.steps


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
    modes = {each.__name__: each for each in (pool, replicas)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--prompts", type=int, default=96)
    parser.add_argument("--medians", nargs="+", type=int, default=[400, 1200])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    for median in args.medians:
        batches = (output_lengths(args.prompts, median, seed) for seed in range(args.seeds))
        runs = [dict(modes[args.mode](lengths)) for lengths in batches]
        for name in runs[0]:
            mean = statistics.mean(each[name] for each in runs)
            print(f"a median of {median} tokens, {name} {mean:.2f}", flush=True)


if __name__ == "__main__":
    main()
