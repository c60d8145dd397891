"""Seeded rollout workloads: token ids in, an exact number of tokens out."""

import random
from dataclasses import dataclass

NAMES = ("grpo", "distinct", "tail", "long")
THINGS = ("apples", "tickets", "marbles", "books", "coins", "stamps", "bricks", "seeds")
PLACES = ("shop", "school", "farm", "library", "warehouse", "museum", "harbour")
VERBS = ("receives", "sells", "loses", "orders", "gives away", "finds")


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int


def story(rng: random.Random, tokenizer, length: int) -> list[int]:
    text = " ".join(
        f"The {rng.choice(PLACES)} {rng.choice(VERBS)} {rng.randint(2, 99)} {rng.choice(THINGS)}."
        for _ in range(length // 4)
    )
    return tokenizer.encode(f"{rng.randint(0, 10**6)}. {text}", add_special_tokens=False)[:length]


def build(name: str, tokenizer, seed: int = 0) -> list[Request]:
    """docs/design/performance.md describes each workload."""
    rng = random.Random(f"{name}/{seed}")
    if name == "grpo":
        system = story(rng, tokenizer, 64)
        prompts = [system + story(rng, tokenizer, rng.randint(48, 80)) for _ in range(8)]
        return [
            Request(prompt, min(256, max(8, round(rng.lognormvariate(4.0, 0.7)))))
            for prompt in prompts
            for _ in range(8)
        ]
    if name == "distinct":
        return [
            Request(story(rng, tokenizer, rng.randint(32, 96)), rng.randint(32, 128))
            for _ in range(32)
        ]
    if name == "tail":
        return [Request(story(rng, tokenizer, 128), 256) for _ in range(2)]
    if name == "long":
        prompts = [story(rng, tokenizer, 1536) for _ in range(2)]
        lengths = (round(rng.lognormvariate(5.5, 0.6)) for _ in range(16))
        return [Request(prompts[i // 8], min(max(n, 32), 768)) for i, n in enumerate(lengths)]
    return [Request(story(rng, tokenizer, 24), 6) for _ in range(8)]  # a warm-up
