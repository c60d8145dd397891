"""Output tokens/s of one GRPO batch of a size for a GPU, from the bridge's client to a real server.

    python benchmarks/large_batch.py MODEL [flags of rollout serve]

The weights are random, so only the model's config.json is read.
"""

import argparse
import asyncio
import random
import statistics
import time

from serving import serving

from trainer_bridge import AsyncRolloutClient

SAMPLES, PROMPT_TOKENS, LONGEST = 8, 256, 2048


async def speed(url, prompts, seed):
    """The lengths are the same for every seed: log-normal, with a median of 400."""
    texts, lengths = random.Random(seed), random.Random(0)
    jobs = [
        (prompt, min(round(lengths.lognormvariate(6, 0.7)), LONGEST))
        for prompt in (texts.choices(range(1000), k=PROMPT_TOKENS) for _ in range(prompts))
        for _ in range(SAMPLES)
    ]
    async with AsyncRolloutClient(url) as client:
        began = time.perf_counter()
        samples = await asyncio.gather(
            *(client.generate(ids, max_new_tokens=count, ignore_eos=True) for ids, count in jobs)
        )
        return sum(len(sample.logprobs) for sample in samples) / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3)
    args, flags = parser.parse_known_args()
    with serving(args.model, "--load-format", "dummy", "--skip-tokenizer-init", *flags) as (url, _):
        speeds = [asyncio.run(speed(url, args.prompts, seed)) for seed in range(args.runs)]
    runs = ", ".join(f"{each:.0f}" for each in speeds)
    print(f"{statistics.median(speeds):.0f} tokens/s ({runs})")


if __name__ == "__main__":
    main()
