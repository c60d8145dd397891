"""What top-p, top log-probabilities and penalties add to a decode step of a large batch.

python benchmarks/sampling.py [--batch 256] [--earlier 128]

Each way to sample runs on the same prompts in its own engine, and their steps take turns.
"""

import argparse
import random
import statistics
import time

from serving import MODEL

from rollout import SamplingParams, Settings
from rollout.engine.process.startup import build_core, build_runner
from rollout.frontend.model import resolve_model
from rollout.protocol.messages import Logprobs, Placement, Request

PENALTIES = {"frequency_penalty": 0.1, "presence_penalty": 0.1, "repetition_penalty": 1.05}
WAYS = {
    "plain": (SamplingParams(), Logprobs()),
    "top-p": (SamplingParams(top_p=0.95), Logprobs()),
    "top 5": (SamplingParams(), Logprobs(top=5)),
    "penalties": (SamplingParams(**PENALTIES), Logprobs()),
    "all three": (SamplingParams(top_p=0.95, **PENALTIES), Logprobs(top=5)),
    "top-p for Policy": (SamplingParams(top_p=0.95), Logprobs(replay=True)),
}
GROUP = 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default=MODEL)
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--earlier", type=int, default=128, help="tokens that each reply has")
    parser.add_argument("--steps", type=int, default=1, help="in each turn; a GPU needs about 20")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    length = args.earlier + args.steps * (args.rounds + 2) + 64
    settings = Settings(
        model_path=args.model_path,
        load_format=args.load_format,
        skip_tokenizer_init=True,
        speculative_algorithm="NONE",
        max_total_tokens=args.batch * length,
        weight_staging="none",
    )
    start, cores = resolve_model(settings).start_command(), {}
    for way, (params, wanted) in WAYS.items():
        runner, started = build_runner(start, Placement())
        cores[way] = core = build_core(start, runner, started)
        for key in range(args.batch):
            prompt = random.Random(key // GROUP).choices(range(1000), k=1 + args.earlier)
            options = {"resumed_tokens": args.earlier, "logprobs": wanted}
            core.submit([Request(key, prompt, params, key, length, **options)])
        while not all(sequence.new_tokens for sequence in core.scheduler.sequences):
            core.step()
    times = {way: [] for way in WAYS}
    for _ in range(args.rounds):
        for way, core in cores.items():
            began = time.perf_counter()
            for _ in range(args.steps):
                core.step()
            core.finish_launched_step()
            times[way].append((time.perf_counter() - began) / args.steps)
    for way, own in times.items():
        ratio = statistics.median(a / b for a, b in zip(own, times["plain"], strict=True))
        print(f"{way:17} {statistics.median(own) * 1e3:7.2f} ms, {ratio:.3f} of a plain step")


if __name__ == "__main__":
    main()
