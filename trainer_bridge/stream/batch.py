"""Groups of samples as tensors for one rank, and the figures that describe all ranks' groups."""

import functools
import statistics
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from rollout.data.images import opened
from rollout.data.sample import Sample
from rollout.data.scoring import RunningMeans
from rollout.errors import InvalidInput
from trainer_bridge import ranks
from trainer_bridge.origin import Origin
from trainer_bridge.stream.gap import Rescored
from trainer_bridge.stream.group import Group, group_advantages
from trainer_bridge.stream.micro_batches import split_further, within_budget

RowKey = tuple[int, int]  # a group's id, and a sample's number in it

_GAP_IS_UNADJUSTED = (
    "batch.logprobs are taken after a filter, grammar, bias or penalty, but the logprob_gap of a "
    "stale batch is taken without those. Use Policy, or give the stream unmasked_logprobs=True."
)


@dataclass(frozen=True)
class Batch:
    """Rows are padded on the right, and a group's rows are adjacent.

    Column t of `loss_mask`, `logprobs` and `versions` is about the token `input_ids[:, t]`, which
    the model predicts from column t - 1.
    """

    input_ids: Tensor  # [rows, width]
    attention_mask: Tensor  # [rows, width]
    loss_mask: Tensor  # [rows, width], true for sampled tokens
    logprobs: Tensor  # [rows, width], from the sampler; 0 outside the loss mask
    versions: Tensor  # [rows, width]; -1 outside the loss mask
    rewards: Tensor  # [rows]
    group_ids: Tensor  # [rows]
    rows: Tensor  # [rows], their places in the batch that `next_batch` returned
    finish_reasons: list[str]
    version: int  # of the weights, when the batch was taken
    groups: list[Group]  # of all ranks
    stats: dict[str, float]  # over all ranks
    _gaps: list[float] = field(default_factory=list, repr=False)  # shared with its micro-batches
    _rescored: Rescored | None = field(default=None, repr=False)
    _origin: Origin | None = field(default=None, repr=False)
    # The groups of all ranks. Each rank derives every rank's micro-batch count from them, with no
    # collective. Empty in a micro-batch.
    _shares: list[list[Group]] = field(default_factory=list, repr=False)
    episode_ids: Tensor = field(default_factory=torch.Tensor)  # [rows], alike for an episode's rows
    advantages: Tensor = field(default_factory=torch.Tensor)  # [rows]; see `group_advantages`
    teacher_logprobs: Tensor = field(default_factory=torch.Tensor)  # as `logprobs`, or else empty
    # As `loss_mask`: the tokens whose `logprobs` a `Policy` on this rank must reproduce.
    exact: Tensor = field(default_factory=torch.Tensor)
    _numbers: Tensor = field(default_factory=torch.Tensor, repr=False)  # [rows], each in its group
    # What `compare` was last given for each row, and the row's gap. Micro-batches write to it too.
    _compared: dict[RowKey, tuple[Tensor, float | None]] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def images(self) -> list[list[Any]]:
        """Each row's images as PIL's, in the order of their tokens in `input_ids`."""
        groups, open_once = {group.id: group for group in self.groups}, functools.cache(opened)
        files = (groups[k].images_of(groups[k].samples[number]) for k, number in self._keys())
        return [list(map(open_once, own)) for own in files]

    def _keys(self) -> list[RowKey]:
        return list(zip(self.group_ids.tolist(), self._numbers.tolist(), strict=True))

    def _samples(self) -> list[tuple[Sample, Group]]:
        by_id = {group.id: group for group in self.groups}
        return [(by_id[group].samples[number], by_id[group]) for group, number in self._keys()]

    def _rescored_row(self) -> tuple[int, Tensor] | None:
        """The row that a server has scored again, with those values: [width], NaN elsewhere."""
        if (
            not (rescored := self._rescored)
            or (rescored.group, rescored.sample) not in self._keys()
        ):
            return None
        row = self._keys().index((rescored.group, rescored.sample))
        values = torch.full_like(self.logprobs[row], torch.nan)
        own = values[rescored.start :][: len(rescored.logprobs)]
        own.copy_(own.new_tensor(rescored.logprobs[: len(own)]))
        return row, values.masked_fill_(~self.loss_mask[row], torch.nan)

    def _unadjusted(self, row: int, values: Tensor) -> Tensor:
        """A trainer's values for the rescored row, under the distribution that the server used."""
        assert self._rescored is not None
        for returned, plain in self._rescored.of_policy:
            if torch.equal(returned, values.cpu()):
                return plain.to(values.device)
        if any(draw.params.reshapes for draw in self._samples()[row][0].draws):
            warnings.warn(_GAP_IS_UNADJUSTED, stacklevel=3)
        return values

    def _tensors(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {
            name: value
            for name, value in values.items()
            if isinstance(value, Tensor) and len(value)
        }

    def to(self, device: torch.device | str) -> Self:
        moved = {name: tensor.to(device) for name, tensor in self._tensors().items()}
        return replace(self, **moved)

    def _within_budget(self, tokens: int) -> tuple[list[list[int]], int]:
        """The rows of this rank's micro-batches, and the largest count that any rank has."""
        if not self._shares:
            raise InvalidInput("tokens applies to a whole batch, and not to a micro-batch")
        by_first_group = {
            share[0].id: within_budget(
                [[x.prompt_ids + x.output_ids for x in group.samples] for group in share], tokens
            )
            for share in self._shares
        }
        return by_first_group[int(self.group_ids[0])], max(map(len, by_first_group.values()))

    def _of_size(self, size: int, keep_groups: bool) -> tuple[list[list[int]], int]:
        if size < 1:
            raise InvalidInput(f"size must be at least 1, not {size}")
        lengths = self.attention_mask.sum(1)
        order = (torch.zeros_like(lengths) if keep_groups else lengths).argsort(stable=True)
        most = max((sum(len(x.samples) for x in share) for share in self._shares), default=0)
        return [rows.tolist() for rows in order.split(size)], -(-most // size)

    def _micro_batch(self, rows: list[int]) -> Self:
        """Select rows. With none, make a filler: the first row's first two tokens, untrained."""
        chosen = rows or [0]
        width = int(self.attention_mask[chosen].sum(1).max()) if rows else 2
        tensors = {
            name: tensor[chosen, :width] if tensor.ndim == 2 else tensor[chosen]
            for name, tensor in self._tensors().items()
        }
        for name in () if rows else tensors.keys() & {"loss_mask", "exact", "logprobs", "versions"}:
            tensors[name].fill_(-1 if name == "versions" else 0)
        reasons = [self.finish_reasons[row] for row in chosen]
        return replace(self, finish_reasons=reasons, _shares=[], **tensors)

    def micro_batches(
        self, size: int | None = None, *, keep_groups: bool = False, tokens: int | None = None
    ) -> list[Self]:
        """Split the batch into micro-batches without spare padding. All ranks get as many.

        They have `size` rows: of like length, or with `keep_groups` in their order. Or else they
        have whole groups, and up to so many `tokens` when a group's prompt counts once.
        """
        if size is not None and tokens is None:
            split = self._of_size(size, keep_groups)
        elif tokens is not None and size is None:
            split = self._within_budget(tokens)
        else:
            raise InvalidInput("give micro_batches either a size or tokens")
        return list(map(self._micro_batch, split_further(*split)))

    def of_groups(self, groups: list[Group]) -> "Batch":
        """This rank's share of some of the groups, whose `compare` counts for the whole batch."""
        own = groups_for_rank(groups, ranks.rank(), ranks.count())
        selected = build_batch(own, groups, self.version, {}, self._rescored, self._origin)
        return replace(selected, _gaps=self._gaps, _compared=self._compared)

    def compare(self, logprobs: Tensor) -> float | None:
        """The largest gap between the sampler's log-probabilities and these, shaped as ours.

        It covers the tokens that the current weights sampled. If all are stale, it uses one row
        that a server has scored again. Returns None if this micro-batch has nothing to compare.
        """
        keys, theirs = self._keys(), logprobs.detach().float()
        current, distances = self.versions == self.version, (theirs - self.logprobs).abs()
        if rescored := self._rescored_row():
            row, values = rescored
            current[row] = ~values.isnan()
            distances[row] = (self._unadjusted(row, theirs[row]) - values).abs()
        gaps = torch.where(current, distances, -1).amax(1)
        kept = theirs.masked_fill(~self.loss_mask, torch.nan).cpu()
        is_trained = self.loss_mask.any(1).tolist()  # which a filler is not
        for key, values, gap, counts in zip(keys, kept, gaps.tolist(), is_trained, strict=True):
            if counts:
                self._compared[key] = values, None if gap < 0 else gap
        if not current.any():
            return None
        self._gaps.append(float(gaps.max()))
        return self._gaps[-1]


def groups_for_rank(groups: list[Group], rank: int, ranks: int) -> list[Group]:
    """Deal the groups back and forth by length, so that all ranks get as many and even work."""

    def tokens(group: Group) -> int:
        return sum(len(sample.prompt_ids) + len(sample.output_ids) for sample in group.samples)

    turns = (rank, 2 * ranks - 1 - rank)
    own = [g for place, g in enumerate(sorted(groups, key=tokens)) if place % (2 * ranks) in turns]
    return sorted(own, key=lambda group: group.id)


def with_numerics_of(origin: Origin, samples: list[Sample]) -> Origin:
    """Name the servers that sampled, which may have joined after the origin was made."""
    found = dict.fromkeys(each for sample in samples for each in dict.fromkeys(sample.numerics))
    return replace(origin, numerics=list(filter(None, found)) or origin.numerics)


def _reproducible(samples: list[Sample], origin: Origin | None, like: Tensor) -> Tensor:
    """[rows, width]: the tokens whose server's bits this rank can compute."""
    found = torch.zeros_like(like, dtype=torch.bool)
    usable = {each for each in origin.numerics if not origin.obstacle_to(each)} if origin else ()
    for row, sample in enumerate(samples):
        own = found[row, len(sample.prompt_ids) :][: len(sample.numerics)]
        own.copy_(torch.tensor([each in usable for each in sample.numerics]))
    return found


def build_batch(
    own: list[Group],
    groups: list[Group],
    version: int,
    more: Mapping[str, float],
    rescored: Rescored | None = None,
    origin: Origin | None = None,
) -> Batch:
    samples = [sample for group in own for sample in group.samples]
    lengths = torch.tensor([len(sample.prompt_ids) + len(sample.output_ids) for sample in samples])
    input_ids = torch.zeros(len(samples), int(lengths.max()), dtype=torch.int64)
    logprobs = torch.zeros(input_ids.shape, dtype=torch.float32)
    versions, teacher = input_ids - 1, torch.zeros_like(logprobs)
    of_teacher = [values for group in own for values in group.teacher_logprobs]
    count = ranks.count()
    is_whole = len(own) == len(groups)  # as an evaluation is on every rank
    shares = [own] if is_whole else [groups_for_rank(groups, r, count) for r in range(count)]
    for row, (sample, end) in enumerate(zip(samples, lengths.tolist(), strict=True)):
        start = len(sample.prompt_ids)
        input_ids[row, :end] = torch.tensor(sample.prompt_ids + sample.output_ids)
        logprobs[row, start:end] = torch.tensor(sample.logprobs, dtype=torch.float32)
        if of_teacher:
            teacher[row, start:end] = torch.tensor(of_teacher[row], dtype=torch.float32)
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
        stats=describe_groups(groups, version) | dict(more),
        _rescored=rescored,
        _numbers=torch.tensor([k for group in own for k in range(len(group.samples))]),
        teacher_logprobs=teacher if of_teacher else torch.Tensor(),
        exact=(versions == version) & _reproducible(samples, origin, versions),
        _origin=origin,
        _shares=shares,
        advantages=torch.tensor([each for group in own for each in group_advantages(group)]),
        episode_ids=torch.tensor(
            [group.id * len(group.episode_rewards) + k for group in own for k in group.episodes]
        ),
    )


def describe_groups(groups: list[Group], version: int) -> dict[str, float]:
    """The batch's figures. An episode counts once, however many rows it has."""
    mean = statistics.fmean
    episodes = defaultdict(list)
    named = RunningMeans()
    for place, group in enumerate(groups):
        for k, sample in zip(group.episodes, group.samples, strict=True):
            episodes[place, k].append(sample)
        scores = zip(group.reward_parts, group.reward_figures, strict=True)
        for parts, figures in dict(zip(group.episodes, scores, strict=False)).values():
            named.add(parts | figures)
    rewards = [reward for group in groups for reward in group.episode_rewards]
    labels = [[v for x in rows for v in x.versions if v is not None] for rows in episodes.values()]
    lengths = list(map(len, labels))
    ages = [version - min(map(int, set(own)), default=version) for own in labels]
    total = sum(sum(sample.logprobs) for group in groups for sample in group.samples)
    optional = {}
    if turns := [each for group in groups for each in group.turns]:
        optional["turns_mean"] = mean(turns)
        optional["tool_calls_mean"] = mean(each for group in groups for each in group.tool_calls)
    if of_teacher := [sum(values) for group in groups for values in group.teacher_logprobs]:
        optional["teacher_kl"] = (total - sum(of_teacher)) / max(sum(lengths), 1)
    return (
        {
            "reward": mean(rewards),
            "reward_std": statistics.pstdev(rewards),
            "equal_reward_groups": mean(not group.has_signal for group in groups),
            "tokens": sum(lengths),
            "length_mean": mean(lengths),
            "length_max": max(lengths),
            "truncated": mean(rows[-1].finish_reason != "stop" for rows in episodes.values()),
            "logprob_mean": total / max(sum(lengths), 1),
            "staleness_mean": mean(ages),
            "staleness_max": max(ages),
        }
        | optional
        | named.values()
    )
