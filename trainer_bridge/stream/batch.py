"""Groups of samples as tensors for one rank, and the figures that describe all ranks' groups."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from rollout.data.scoring import RunningMeans
from trainer_bridge.stream.episodes import Group
from trainer_bridge.stream.gap import Rescored


@dataclass(frozen=True)
class Batch:
    """Rows are padded on the right, and a group's rows are adjacent.

    Column t of `loss_mask`, `logprobs` and `versions` is about the token `input_ids[:, t]`, which
    the model predicts from column t - 1.
    """

    input_ids: Tensor  # [rows, width]
    attention_mask: Tensor  # [rows, width]
    loss_mask: Tensor  # [rows, width], true for sampled tokens
    logprobs: Tensor  # [rows, width], the sampler's; 0 outside the loss mask
    versions: Tensor  # [rows, width]; -1 outside the loss mask
    rewards: Tensor  # [rows]
    group_ids: Tensor  # [rows]
    rows: Tensor  # [rows], their places in the batch that `next_batch` returned
    finish_reasons: list[str]
    version: int  # the weights' when the batch was taken
    groups: list[Group]  # of all ranks
    stats: dict[str, float]  # over all ranks
    _gaps: list[float] = field(default_factory=list, repr=False)  # shared with its parts
    # [rows, width]: a server's values under the current weights for older tokens, or else NaN
    _rescored: Tensor | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    def _tensors(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def to(self, device: torch.device | str) -> Self:
        moved = {name: tensor.to(device) for name, tensor in self._tensors().items()}
        return replace(self, **moved)

    def micro_batches(self, size: int) -> list[Self]:
        """Parts of `size` rows of like length, without spare padding. All ranks get as many."""
        lengths = self.attention_mask.sum(1)
        parts = []
        for chosen in lengths.argsort(stable=True).split(size):
            width = int(lengths[chosen].max())
            tensors = {
                name: tensor[chosen, :width] if tensor.ndim == 2 else tensor[chosen]
                for name, tensor in self._tensors().items()
            }
            reasons = [self.finish_reasons[row] for row in chosen.tolist()]
            parts.append(replace(self, finish_reasons=reasons, **tensors))
        return parts

    def compare(self, logprobs: Tensor) -> float | None:
        """The largest gap to the trainer's own `logprobs`, shaped as ours, on current tokens.

        If the batch has none, a server has scored one of its rows under the current weights. None
        if this part has neither. `RunLog` reports the largest of all calls on all ranks.
        """
        current = self.versions == self.version
        ours = self.logprobs
        if self._rescored is not None:
            current = self.loss_mask & ~self._rescored.isnan()
            ours = self._rescored
        if not current.any():
            return None
        self._gaps.append(float((logprobs.detach().float() - ours)[current].abs().max()))
        return self._gaps[-1]


def groups_for_rank(groups: list[Group], rank: int, ranks: int) -> list[Group]:
    """As many groups for each rank, dealt back and forth by length so that the work is even."""

    def tokens(group: Group) -> int:
        return sum(len(sample.prompt_ids) + len(sample.output_ids) for sample in group.samples)

    turns = (rank, 2 * ranks - 1 - rank)
    own = [g for place, g in enumerate(sorted(groups, key=tokens)) if place % (2 * ranks) in turns]
    return sorted(own, key=lambda group: group.id)


def build_batch(
    own: list[Group],
    groups: list[Group],
    version: int,
    more: Mapping[str, float],
    rescored: Rescored | None = None,
) -> Batch:
    samples = [sample for group in own for sample in group.samples]
    lengths = torch.tensor([len(sample.prompt_ids) + len(sample.output_ids) for sample in samples])
    input_ids = torch.zeros(len(samples), int(lengths.max()), dtype=torch.int64)
    logprobs = torch.zeros(input_ids.shape, dtype=torch.float32)
    versions = input_ids - 1
    for row, (sample, end) in enumerate(zip(samples, lengths.tolist(), strict=True)):
        start = len(sample.prompt_ids)
        input_ids[row, :end] = torch.tensor(sample.prompt_ids + sample.output_ids)
        logprobs[row, start:end] = torch.tensor(sample.logprobs, dtype=torch.float32)
        versions[row, start:end] = torch.tensor([int(label or -1) for label in sample.versions])
    return Batch(
        input_ids=input_ids,
        attention_mask=(torch.arange(input_ids.shape[1]) < lengths[:, None]).long(),
        loss_mask=versions >= 0,
        logprobs=logprobs,
        versions=versions,
        rewards=torch.tensor([reward for group in own for reward in group.rewards]),
        group_ids=torch.tensor([group.id for group in own for _ in group.samples]),
        rows=torch.arange(len(samples)),
        finish_reasons=[sample.finish_reason for sample in samples],
        version=version,
        groups=groups,
        stats=_describe(groups, version) | dict(more),
        _rescored=_as_row(rescored, own, input_ids.shape) if rescored else None,
    )


def _as_row(rescored: Rescored, own: list[Group], shape: torch.Size) -> Tensor:
    values = torch.full(shape, torch.nan, dtype=torch.float32)
    places = [(group.id, k, sample) for group in own for k, sample in enumerate(group.samples)]
    for row, (group, k, sample) in enumerate(places):
        if (group, k) == (rescored.group, rescored.sample):
            start = len(sample.prompt_ids)
            values[row, start : start + len(rescored.logprobs)] = torch.tensor(rescored.logprobs)
    return values


def _describe(groups: list[Group], version: int) -> dict[str, float]:
    mean = statistics.fmean
    samples = [sample for group in groups for sample in group.samples]
    rewards = [reward for group in groups for reward in group.rewards]
    lengths = [len(sample.versions) - sample.versions.count(None) for sample in samples]
    ages = [
        version - min(map(int, filter(None, set(s.versions))), default=version) for s in samples
    ]
    named = RunningMeans()
    for group in groups:
        for parts, figures in zip(group.reward_parts, group.reward_figures, strict=True):
            named.add(parts | figures)
    return {
        "reward": mean(rewards),
        "reward_std": statistics.pstdev(rewards),
        "equal_reward_groups": mean(len(set(group.rewards)) == 1 for group in groups),
        "tokens": sum(lengths),
        "length_mean": mean(lengths),
        "length_max": max(lengths),
        "truncated": mean(sample.finish_reason != "stop" for sample in samples),
        "logprob_mean": sum(sum(sample.logprobs) for sample in samples) / max(sum(lengths), 1),
        "staleness_mean": mean(ages),
        "staleness_max": max(ages),
    } | named.values()
