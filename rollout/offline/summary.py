"""What a finished run amounts to: lengths, rewards and pass@k."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable

from rollout.offline.output import Line

PASSING_REWARD = 1.0


def pass_at(k: int, passed: int, n: int) -> float:
    """The chance that k of the n samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(n - passed, k) / math.comb(n, k)


def _quantile(counts: Counter[int], fraction: float) -> int:
    totals = zip(
        sorted(counts), itertools.accumulate(counts[v] for v in sorted(counts)), strict=True
    )
    return next(value for value, total in totals if total >= fraction * counts.total())


def summarise(lines: Iterable[Line], n: int) -> dict[str, float]:
    """`lines` come in the input's order."""
    lengths, passes = Counter[int](), Counter[int]()
    truncated = 0
    means = 0.0
    squares = 0.0
    for _, grouped in itertools.groupby(lines, lambda line: line.index):
        group = list(grouped)
        lengths.update(len(line.output_ids) for line in group)
        truncated += sum(line.finish_reason == "length" for line in group)
        if rewards := [line.reward for line in group if line.reward is not None]:
            passes[sum(reward >= PASSING_REWARD for reward in rewards)] += 1
            means, squares = means + sum(rewards) / n, squares + (sum(rewards) / n) ** 2

    samples = lengths.total()
    summary = {
        "prompts": samples // n,
        "samples": samples,
        "length_mean": sum(length * count for length, count in lengths.items()) / samples,
        "length_median": _quantile(lengths, 0.5),
        "length_p95": _quantile(lengths, 0.95),
        "length_max": max(lengths),
        "truncated": truncated / samples,
    }
    if prompts := passes.total():
        summary["reward_mean"] = mean = means / prompts
        if prompts > 1:  # over prompts, since a prompt's samples are not independent
            summary["reward_standard_error"] = (
                max(squares / prompts - mean**2, 0) / (prompts - 1)
            ) ** 0.5
        for k in sorted({2**power for power in range(n.bit_length())} | {n}):
            summary[f"pass@{k}"] = sum(pass_at(k, p, n) * c for p, c in passes.items()) / prompts
    return summary
