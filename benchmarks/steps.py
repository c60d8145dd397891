"""Where a decode step's time goes on a CPU, by batch size.

python benchmarks/steps.py [--batches 2 8 32 64] [--context 128] [--group 1]

A served step fuses each layer into one call, which hides its parts. So the kernels are timed in
steps of separate calls, which alternate with the fused ones.
"""

import argparse
import collections
import random
import statistics
import time

from serving import MODEL

from rollout import SamplingParams, Settings
from rollout.engine.process.startup import build_core, build_runner
from rollout.frontend.model import resolve_model
from rollout.protocol.messages import Placement, Request

PARTS = {
    "GEMMs": ["linear"],
    "attention": ["attend"],
    "rotary": ["rotate_and_cache"],
    "norm, SiLU": ["add_norm", "activate"],
    "sampling": ["sample"],
}
ROUNDS = 15


def timed(function, spent, part):
    def call(*args, **options):
        began = time.perf_counter()
        result = function(*args, **options)
        spent[part] += time.perf_counter() - began
        return result

    return call


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default=MODEL)
    parser.add_argument("--batches", nargs="+", type=int, default=[2, 8, 32, 64])
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--group", type=int, default=1, help="samples of each prompt")
    parser.add_argument("--kv-cache-dtype", default="auto")
    args = parser.parse_args()
    settings = Settings(
        model_path=args.model_path,
        device="cpu",
        speculative_algorithm="NONE",
        kv_cache_dtype=args.kv_cache_dtype,
    )
    start = resolve_model(settings).start_command()
    runner, started = build_runner(start, Placement())
    core, model, spent = build_core(start, runner, started), runner.model, collections.Counter()
    for part, names in PARTS.items():
        for name in names:
            setattr(model.kernels, name, timed(getattr(model.kernels, name), spent, part))

    fused = model._fused
    for batch in args.batches:
        for key in range(batch):
            rng = random.Random(f"{batch}/{key // args.group}")
            prompt = rng.choices(range(start.spec.vocab_size), k=args.context)
            core.submit([Request(key, prompt, SamplingParams(), key, 1000)])
        while not all(sequence.new_tokens for sequence in core.scheduler.sequences):
            core.step()
        samples = collections.defaultdict(list)
        for _ in range(ROUNDS):
            for name, model._fused in (("step", fused), ("unfused step", None)):
                spent.clear()
                timed(core.step, spent, name)()
                for part in (name,) if model._fused else (name, *PARTS):
                    samples[part].append(spent[part])
        times = (f"{part} {statistics.median(each) * 1e3:.1f}" for part, each in samples.items())
        print(f"{batch:3} sequences, ms: {'; '.join(times)}", flush=True)
        core.interrupt()


if __name__ == "__main__":
    main()
