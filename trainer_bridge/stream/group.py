"""A prompt's scored samples."""

import math
from collections import Counter
from dataclasses import dataclass, field

from rollout.data.prompts import Row
from rollout.data.sample import Sample
from rollout.data.scoring import Figures
from rollout.errors import InvalidInput

SPREAD_EPSILON = 1e-4


@dataclass(frozen=True)
class Group:
    """The samples of one prompt. An episode that uses its address may give several."""

    id: int  # counts the groups of a run
    index: int  # the row
    data: Row  # the row's other columns
    samples: list[Sample]
    rewards: list[float]
    reward_parts: list[dict[str, float | None]] = field(default_factory=list)  # for each sample
    reward_figures: list[Figures] = field(default_factory=list)
    images: list[str] = field(default_factory=list, repr=False)  # the prompt's files, as base64
    episodes: list[int] = field(default_factory=list)  # for each sample, from 0 up
    episode_rewards: list[float] = field(default_factory=list)  # for each episode
    teacher_logprobs: list[list[float]] = field(default_factory=list, repr=False)  # for each sample
    turns: list[int] = field(default_factory=list)  # for each episode, if the stream has episodes
    tool_calls: list[int] = field(default_factory=list)  # likewise
    input: str | None = None  # its stream's name, in a batch of several
    answer_key: str | None = None  # as its stream was given it

    def __post_init__(self) -> None:
        if not self.episodes:
            object.__setattr__(self, "episodes", list(range(len(self.samples))))
            object.__setattr__(self, "episode_rewards", self.rewards)

    def images_of(self, sample: Sample) -> list[str]:
        return self.images if sample.images is None else sample.images

    @property
    def has_signal(self) -> bool:
        """Equal rewards give every row an advantage of 0."""
        return len(set(self.rewards)) > 1

    @property
    def versions(self) -> set[int]:
        labels = {label for sample in self.samples for label in sample.versions}
        return {as_version(label) for label in labels if label is not None}


def centred_rewards(group: Group) -> tuple[list[float], float]:
    """Each row's reward less the group's mean, and the group's standard deviation.

    Both are taken over the rows' own rewards, so that their ratio is bounded even where all
    episodes have the same mean. An episode's rows share one vote.
    """
    if not group.has_signal:
        return [0.0] * len(group.rewards), 0.0
    rows = Counter(group.episodes)
    weighted = [
        (1 / rows[k], reward) for k, reward in zip(group.episodes, group.rewards, strict=True)
    ]
    mean = sum(weight * reward for weight, reward in weighted) / len(rows)
    squares = sum(weight * (reward - mean) ** 2 for weight, reward in weighted)
    return [reward - mean for reward in group.rewards], math.sqrt(squares / max(len(rows) - 1, 1))


def group_advantages(group: Group) -> list[float]:
    """GRPO's advantage of each row."""
    centred, spread = centred_rewards(group)
    return [each / (spread + SPREAD_EPSILON) for each in centred]


def as_version(label: str) -> int:
    if not label.isdecimal():
        raise InvalidInput(f"staleness needs integer weight versions from 0 up, not {label!r}")
    return int(label)
