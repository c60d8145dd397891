"""The tokens to score, and the distribution that each was sampled from.

The steps are the sampler's, in its order: penalties, the logit bias, the mask, the temperature, and
the filters' cut. The exact pass runs them on the kernels, and the backward pass on autograd.

A token is normalised over the set that the sampler kept, also once the weights have changed, so an
importance ratio compares like with like. Of a set that is too large to list, only the size is
known. The set is then that many of the likeliest tokens, and the sampled one.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rollout.data.sample import Sample
from rollout.kernels.logits import ban_placeholders, banned_by, penalised, penalty_factors
from rollout.protocol.replay import Support
from rollout.protocol.sampling import SamplingParams, scoring_temperature
from rollout.runtime.cuda import upload

LOGITS_AT_ONCE, GPU_LOGITS_AT_ONCE = 2**23, 2**26  # elements
_WHOLE_VOCABULARY = Support()

Entropy = bool | Literal["unmasked"]  # of the sampled distribution, or of the model's own
# From [rows, vocabulary] logits, which it may overwrite, and [rows] temperatures.
LogSoftmax = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Reply:
    params: SamplingParams
    tokens: list[int]
    supports: list[Support]  # for each token, or empty

    @classmethod
    def plain(cls, temperature: float) -> "Reply":
        return cls(SamplingParams(temperature=temperature), [], [])


Place = tuple[Reply, int]  # a target's reply, and its index there


def places_in_replies(sample: Sample) -> dict[int, Place]:
    """For each column of the sample's row that holds a sampled token."""
    places: dict[int, Place] = {}
    for draw in sample.draws:
        tokens = sample.output_ids[draw.start : draw.end]
        reply, first = (
            Reply(draw.params, tokens, draw.supports),
            len(sample.prompt_ids) + draw.start,
        )
        places |= {first + index: (reply, index) for index in range(len(tokens))}
    return places


def _adjusted(logits: Tensor, reply: Reply, indices: list[int]) -> Tensor:
    """Apply the penalties and the bias to the rows of one reply's tokens at ascending `indices`."""
    params, device = reply.params, logits.device
    if params.penalises and indices[-1]:
        seen, numbers = np.unique(reply.tokens[: indices[-1]], return_inverse=True)
        counts = np.zeros((len(indices), len(seen)), np.float32)
        # A token counts from the first row that comes after it.
        np.add.at(counts, (np.searchsorted(indices, range(len(numbers)), "right"), numbers), 1)
        times, ids = upload(counts.cumsum(0), np.float32, device), upload(seen, np.int64, device)
        before = logits.index_select(1, ids)
        factors = penalty_factors([params], device)
        logits = logits.index_copy(1, ids, penalised(before, times, factors))
    if bias := params.logit_bias:
        ids = upload(list(bias), np.int64, device)
        added = logits.index_select(1, ids) + upload(list(bias.values()), np.float32, device)
        logits = logits.index_copy(1, ids, added)
    return logits


def _banned(supports: list[Support], like: Tensor) -> Tensor:
    """[rows, vocabulary]: what the masks rule out."""
    places = {mask: k for k, mask in enumerate(dict.fromkeys(each.mask for each in supports))}
    distinct = np.zeros((len(places), like.shape[1]), np.bool_)
    for mask, place in places.items():
        if mask:
            distinct[place] = banned_by(zlib.decompress(mask), like.shape[1])
    rows = upload([places[each.mask] for each in supports], np.int64, like.device)
    return upload(distinct, np.bool_, like.device)[rows]


def _kept(logprobs: Tensor, supports: list[Support], ids: Tensor) -> Tensor:
    """[rows, vocabulary]: what the filters left."""
    device, is_kept = logprobs.device, torch.zeros_like(logprobs, dtype=torch.bool)
    if large := [row for row, each in enumerate(supports) if not each.kept_ids]:
        sizes = [supports[row].kept for row in large]
        rows, lasts = upload(large, np.int64, device), upload(sizes, np.int64, device)[:, None] - 1
        own = logprobs[rows]
        is_kept[rows] = own >= own.topk(max(sizes)).values.gather(1, lasts)
    listed = np.frombuffer(bytearray().join(each.kept_ids for each in supports), "<i4")
    owners = np.repeat(range(len(supports)), [len(each.kept_ids) // 4 for each in supports])
    is_kept[upload(owners, np.int64, device), upload(listed, np.int64, device)] = True
    return is_kept.scatter_(1, ids[:, None], True)


@dataclass(frozen=True)
class Targets:
    ids: Tensor  # [targets]
    predictors: Tensor  # [targets]: the packed token whose logits predict each
    places: list[Place]
    entropy: Entropy
    placeholder_ids: Sequence[int] = ()

    def chunks(self, vocabulary: int) -> Iterator[slice]:
        """Slices of the targets whose logits may exist at once. There is at least one."""
        size = max((LOGITS_AT_ONCE if self.ids.is_cpu else GPU_LOGITS_AT_ONCE) // vocabulary, 1)
        return (slice(start, start + size) for start in range(0, len(self.ids) or 1, size))

    def values(self, logits: Tensor, chunk: slice, log_softmax: LogSoftmax) -> Tensor:
        """[1 or 2, rows]: a chunk's log-probabilities, and its entropies if they are wanted."""
        places, ids, device = self.places[chunk], self.ids[chunk], logits.device
        temperatures = upload(
            [scoring_temperature(reply.params.temperature) for reply, _ in places],
            np.float32,
            device,
        )
        if self.placeholder_ids:
            logits = logits.clone() if logits.requires_grad else logits
            ban_placeholders(logits, self.placeholder_ids, ids)
        unmasked = None
        if self.entropy == "unmasked" and any(reply.params.reshapes for reply, _ in places):
            unmasked = log_softmax(logits.clone(), temperatures)
        by_reply = [
            (reply, [index for _, index in own])
            for reply, own in itertools.groupby(places, lambda place: place[0])
        ]
        if any(reply.params.penalises or reply.params.logit_bias for reply, _ in by_reply):
            pieces = logits.split([len(indices) for _, indices in by_reply])
            logits = torch.cat(
                [_adjusted(x, *own) for x, own in zip(pieces, by_reply, strict=True)]
            )
        supports = [
            reply.supports[k] if reply.supports else _WHOLE_VOCABULARY for reply, k in places
        ]
        if any(each.mask for each in supports):
            logits = logits.masked_fill(_banned(supports, logits), -torch.inf)
        table = log_softmax(logits, temperatures)
        if cut := [row for row, each in enumerate(supports) if each.kept]:
            rows = upload(cut, np.int64, device)
            own = table[rows]
            own = own.where(_kept(own.detach(), [supports[k] for k in cut], ids[rows]), -torch.inf)
            table = table.index_copy(0, rows, log_softmax(own, own.new_ones(len(cut))))
        values = [table.gather(1, ids[:, None])[:, 0]]
        if self.entropy:  # the clamp keeps a banned token's term at 0
            table = table if unmasked is None else unmasked
            values.append(-(table.exp() * table.clamp(min=-1e30)).sum(1))
        return torch.stack(values)
