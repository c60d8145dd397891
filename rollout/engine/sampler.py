"""From logits to tokens and log-probabilities.

The order is penalties, logit bias, banned stops, temperature, log-softmax, and then the filters.
So a reported log-probability is the one before top-k, top-p and min-p.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollout.engine.plan import Draw
from rollout.kernels.interface import Filters, Kernels
from rollout.messages import Logprobs, Token
from rollout.sampling import GREEDY_BELOW, SamplingParams


@dataclass(slots=True)
class _Extras:
    """What one row's request asked for besides the token's own value."""

    top: tuple[Tensor, Tensor] | None = None  # values and ids
    chosen: Tensor | None = None
    kept: tuple[Tensor, Tensor] | None = None

    def add_to(self, token: Token) -> None:
        if self.top is not None:
            token.top = list(zip(self.top[0].tolist(), self.top[1].tolist(), strict=True))
        if self.chosen is not None:
            token.chosen = self.chosen.tolist()
        if self.kept is not None:
            values, ids = (tensor.cpu().numpy() for tensor in self.kept)
            token.kept = ids.astype("<i4").tobytes()
            token.logprob -= float(np.logaddexp.reduce(values.astype(np.float64)))


class Picks:
    """One token per row, still on the device. Holds nothing as wide as the vocabulary."""

    def __init__(
        self, logprobs: Tensor, ids: Tensor, wanted: list[Logprobs], floors: Tensor | None = None
    ) -> None:
        self._ids = ids
        self._values = logprobs.gather(1, ids[:, None])[:, 0]
        self._extras: dict[int, _Extras] = {}
        for index, options in enumerate(wanted):
            if not (options.top or options.ids or options.kept):
                continue
            # Row by row: with one `topk` for the batch, the order of ties would depend on it.
            row, extras = logprobs[index], self._extras.setdefault(index, _Extras())
            if options.top:
                extras.top = row.topk(options.top)
            if options.ids:
                extras.chosen = row[list(options.ids)]
            if options.kept and floors is not None:
                kept = ((row >= floors[index]) & (row > -torch.inf)).nonzero()[:, 0]
                extras.kept = row[kept], kept

    def tokens(self) -> list[Token]:
        tokens = list(map(Token, self._ids.tolist(), self._values.tolist()))
        for index, extras in self._extras.items():
            extras.add_to(tokens[index])
        return tokens


def _adjust(logits: Tensor, draw: Draw) -> None:
    """Change one row in place. Each operation rounds once, so the result is the same anywhere."""
    params = draw.params
    if draw.counts:
        seen, counts = list(draw.counts), logits.new_tensor(list(draw.counts.values()))
        values = logits[seen] - counts * params.frequency_penalty - params.presence_penalty
        factor = params.repetition_penalty
        logits[seen] = torch.where(values < 0, values * factor, values / factor)
    if params.logit_bias:
        logits[list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
    if draw.banned:
        logits[list(draw.banned)] = -torch.inf


def _is_greedy(params: SamplingParams) -> bool:
    return params.temperature < GREEDY_BELOW


def _top_k(params: SamplingParams, vocabulary: int) -> int:
    if _is_greedy(params):
        return 1
    return params.top_k if 0 < params.top_k < vocabulary else vocabulary


def sample(kernels: Kernels, logits: Tensor, draws: list[Draw], wanted: list[Logprobs]) -> Picks:
    for index, draw in enumerate(draws):
        if draw.counts or draw.params.logit_bias or draw.banned:
            _adjust(logits[index], draw)
    params = [draw.params for draw in draws]
    temperatures = logits.new_tensor([1.0 if _is_greedy(p) else p.temperature for p in params])
    logprobs = kernels.log_softmax(logits, temperatures)
    filters = Filters(
        top_k=logits.new_tensor([_top_k(p, logits.shape[1]) for p in params], dtype=torch.int64),
        top_p=logits.new_tensor([p.top_p for p in params], dtype=torch.float64),
        min_p=logits.new_tensor([p.min_p for p in params], dtype=torch.float64),
        uniform=logits.new_tensor([draw.uniform for draw in draws], dtype=torch.float64),
    )
    ids, floors = kernels.sample(logprobs, filters)
    return Picks(logprobs, ids, wanted, floors)


def score(kernels: Kernels, logits: Tensor, targets: list[int], wanted: Logprobs) -> Picks:
    """The model's own log-probabilities of known tokens: no temperature, no penalties."""
    logprobs = kernels.log_softmax(logits, logits.new_ones(len(targets)))
    ids = logits.new_tensor(targets, dtype=torch.int64)
    return Picks(logprobs, ids, [wanted] * len(targets))
