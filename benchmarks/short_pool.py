"""The scheduler with too little KV, at real lengths, on a runner that computes nothing.

python benchmarks/short_pool.py [--prompts 32] [--shares 0.5 0.25] [--seed 0]

Each prompt has 1,024 tokens and 8 samples. A sample stops after a number of tokens that the
scheduler cannot see: log-normal, alike within a group, and at most 2,048. The demand is the most KV
that the batch holds when it has all it wants. Waste is tokens computed over tokens needed.
"""

import argparse
import random

from rollout.engine.scheduling.core import EngineCore
from rollout.engine.scheduling.plan import ChunkResult
from rollout.engine.scheduling.scheduler import Scheduler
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


def run(lengths, pages, forecasts):
    """The waste, the steps, and the most pages that were in use."""
    scheduler = Scheduler(pages, 8192, len(lengths))
    scheduler.forecast = scheduler.forecast if forecasts else None
    core = EngineCore(StoppingRunner(lengths), scheduler)
    prompts = [[10**6 + index] * PROMPT for index in range(len(lengths) // GROUP)]
    params, stops = SamplingParams(max_new_tokens=LONGEST), frozenset([STOP])
    keys = range(len(lengths))
    core.submit([Request(key, prompts[key // GROUP], params, key, LONGEST, stops) for key in keys])
    steps = peak = 0
    while core.can_step:
        core.step()
        steps += 1
        peak = max(peak, pages - scheduler.cache.available)
    needed = len(prompts) * (PROMPT - 1) + sum(lengths)
    return scheduler.totals.computed_tokens / needed, steps, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--medians", nargs="+", type=int, default=[400, 1200])
    parser.add_argument("--shares", nargs="+", type=float, default=[0.5, 0.25])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for median in args.medians:
        lengths = output_lengths(args.prompts, median, args.seed)
        _, steps, demand = run(lengths, len(lengths) * (PROMPT + LONGEST) // PAGE_SIZE, False)
        print(f"a median of {median} tokens: {demand * PAGE_SIZE} tokens of KV, {steps} steps")
        for share in args.shares:
            for name, forecasts in (("admitting until full", False), ("by the forecast", True)):
                waste, steps, _ = run(lengths, int(demand * share), forecasts)
                print(f"  {share:4} of it, {name:21}: waste {waste:.3f}, {steps} steps", flush=True)


if __name__ == "__main__":
    main()
