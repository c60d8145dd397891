"""What a finished run amounts to: lengths, rewards and pass@k."""

import itertools
from collections import Counter
from collections.abc import Iterable

from rollout.data.sample import StoredSample
from rollout.data.scoring import PASSING_REWARD, RunningMeans, pass_rates
from rollout.errors import RolloutError


def _quantile(counts: Counter[int], fraction: float) -> int:
    totals = zip(
        sorted(counts), itertools.accumulate(counts[v] for v in sorted(counts)), strict=True
    )
    return next(value for value, total in totals if total >= fraction * counts.total())


def summarise(groups: Iterable[list[StoredSample]]) -> dict[str, float]:
    lengths = Counter[int]()
    passes = Counter[tuple[float, ...]]()  # groups, by their sorted marks of 0 and 1
    named = RunningMeans()
    prompts = truncated = 0
    means = 0.0
    squares = 0.0
    for group in groups:
        prompts += 1
        lengths.update(len(each.output_ids) for each in group)
        truncated += sum(each.finish_reason == "length" for each in group)
        episodes = {k if x.episode is None else x.episode: x for k, x in enumerate(group)}.values()
        for each in episodes:
            named.add(each.reward_parts | each.reward_figures)
        if rewards := [each.reward for each in episodes if each.reward is not None]:
            passes[tuple(sorted(float(each >= PASSING_REWARD) for each in rewards))] += 1
            mean = sum(rewards) / len(rewards)
            means, squares = means + mean, squares + mean**2
    if not (samples := lengths.total()):
        raise RolloutError("every group has failed: see the warnings above")

    summary = {
        "prompts": prompts,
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
        summary |= named.values() | pass_rates(passes.elements())
    return summary
