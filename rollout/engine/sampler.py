"""From logits to tokens and log-probabilities.

The order is penalties, logit bias, a processor, banned stops, a grammar's mask, temperature,
log-softmax, and then the filters. So a reported log-probability is the one before top-k, top-p
and min-p.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollout.engine.cuda import download, upload
from rollout.engine.plan import Draw
from rollout.engine.processors import Processors
from rollout.kernels.interface import Filters, Kernels
from rollout.messages import Logprobs, Token
from rollout.sampling import GREEDY_BELOW, SamplingParams


def _ids(ids: Collection[int], beside: Tensor) -> Tensor:
    return upload(list(ids), np.int64, beside.device)


def _floats(values: Collection[float], beside: Tensor) -> Tensor:
    return upload(list(values), np.float32, beside.device)


@dataclass(slots=True)
class _Extras:
    """What one row's request asked for besides the token's own value."""

    top: tuple[Tensor, ...] | None = None  # values and ids
    chosen: Tensor | None = None
    kept: tuple[Tensor, Tensor] | None = None  # a mask over the vocabulary, and the log of its mass
    unmasked: Tensor | None = None

    def add_to(self, token: Token) -> None:
        if self.top is not None:
            token.top = list(zip(self.top[0].tolist(), self.top[1].tolist(), strict=True))
        if self.chosen is not None:
            token.chosen = self.chosen.tolist()
        if self.unmasked is not None:
            token.unmasked = self.unmasked.item()
        if self.kept is not None:
            token.kept = np.flatnonzero(self.kept[0].numpy()).astype("<i4").tobytes()
            token.logprob -= self.kept[1].item()


class Picks:
    """One token per row, on its way to the host. Holds no floats as wide as the vocabulary."""

    def __init__(
        self, logprobs: Tensor, ids: Tensor, wanted: list[Logprobs], floors: Tensor | None = None
    ) -> None:
        self.ids = ids  # on the device
        self._ids, self._values = download(ids), download(logprobs.gather(1, ids[:, None])[:, 0])
        self._extras: dict[int, _Extras] = {}
        for index, options in enumerate(wanted):
            if not (options.top or options.ids or options.kept):
                continue
            # Row by row: with one `topk` for the batch, the order of ties would depend on it.
            row, extras = logprobs[index], self._extras.setdefault(index, _Extras())
            if options.top:
                extras.top = tuple(map(download, row.topk(options.top)))
            if options.ids:
                extras.chosen = download(row.index_select(0, _ids(options.ids, row)))
            if options.kept and floors is not None:
                kept = row.where(row >= floors[index], -torch.inf)
                extras.kept = download(kept > -torch.inf), download(kept.double().logsumexp(0))

    def add_unmasked(self, index: int, logprobs: Tensor) -> None:
        value = logprobs.gather(0, self.ids[index : index + 1])
        self._extras.setdefault(index, _Extras()).unmasked = download(value)

    def tokens(self) -> list[Token]:
        tokens = list(map(Token, self._ids.tolist(), self._values.tolist()))
        for index, extras in self._extras.items():
            extras.add_to(tokens[index])
        return tokens


def _adjust(logits: Tensor, draw: Draw, processors: Processors) -> None:
    """Change one row in place. Each operation rounds once, so the result is the same anywhere."""
    params = draw.params
    if draw.counts:
        seen, counts = _ids(draw.counts, logits), _floats(draw.counts.values(), logits)
        values = (
            logits.gather(0, seen) - counts * params.frequency_penalty - params.presence_penalty
        )
        factor = params.repetition_penalty
        logits.scatter_(0, seen, torch.where(values < 0, values * factor, values / factor))
    if bias := params.logit_bias:
        logits.scatter_add_(0, _ids(bias, logits), _floats(bias.values(), logits))
    if draw.processing:
        processors.apply(logits, draw.processing)
    if draw.banned:
        logits.scatter_(0, _ids(draw.banned, logits), -torch.inf)
    if draw.mask:
        allowed = np.unpackbits(
            np.frombuffer(draw.mask, np.uint8), count=len(logits), bitorder="little"
        )
        logits.masked_fill_(upload(allowed == 0, np.bool_, logits.device), -torch.inf)


def _is_greedy(params: SamplingParams) -> bool:
    return params.temperature < GREEDY_BELOW


def _top_k(params: SamplingParams, vocabulary: int) -> int:
    if _is_greedy(params):
        return 1
    return params.top_k if 0 < params.top_k < vocabulary else vocabulary


def sample(
    kernels: Kernels,
    logits: Tensor,
    draws: list[Draw],
    wanted: list[Logprobs],
    processors: Processors,
) -> Picks:
    params = [draw.params for draw in draws]
    temperatures = _floats([1.0 if _is_greedy(p) else p.temperature for p in params], logits)
    rows, unmasked = [index for index, each in enumerate(wanted) if each.unmasked], logits[:0]
    if rows:
        chosen = _ids(rows, logits)
        unmasked = kernels.log_softmax(
            logits.index_select(0, chosen), temperatures.index_select(0, chosen)
        )
    for index, draw in enumerate(draws):
        if draw.counts or draw.params.logit_bias or draw.banned or draw.mask or draw.processing:
            _adjust(logits[index], draw, processors)
    logprobs = kernels.log_softmax(logits, temperatures)
    filters = Filters(
        top_k=_ids([_top_k(p, logits.shape[1]) for p in params], logits),
        top_p=upload([p.top_p for p in params], np.float64, logits.device),
        min_p=upload([p.min_p for p in params], np.float64, logits.device),
        uniform=upload([draw.uniform for draw in draws], np.float64, logits.device),
    )
    ids, floors = kernels.sample(logprobs, filters)
    picks = Picks(logprobs, ids, wanted, floors)
    for place, index in enumerate(rows):
        picks.add_unmasked(index, unmasked[place])
    return picks


def score(kernels: Kernels, logits: Tensor, targets: list[int], wanted: Logprobs) -> Picks:
    """The model's own log-probabilities of known tokens: no temperature, no penalties."""
    logprobs = kernels.log_softmax(logits, logits.new_ones(len(targets)))
    return Picks(logprobs, _ids(targets, logits), [wanted] * len(targets))
