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

from rollout.engine.execution.processors import Processors
from rollout.engine.scheduling.plan import Draw
from rollout.kernels.interface import Filters, Kernels
from rollout.protocol.messages import Logprobs, Token
from rollout.protocol.sampling import GREEDY_BELOW, SamplingParams
from rollout.runtime.cuda import download, upload, upload_all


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


def _has_details(wanted: Logprobs) -> bool:
    """Whether more is asked of a row than one token's log-probability."""
    return bool(wanted.top or wanted.ids or wanted.kept)


class Picks:
    """One token per row, on its way to the host. Holds no floats as wide as the vocabulary."""

    def __init__(self, ids: Tensor, logprobs: Tensor) -> None:
        self.ids = ids  # on the device
        self._ids, self._values = download(ids), download(logprobs)
        self._extras: dict[int, _Extras] = {}

    def add_details(
        self, index: int, row: Tensor, wanted: Logprobs, threshold: Tensor | None = None
    ) -> None:
        """Row by row: with one `topk` for the batch, the order of ties would depend on it."""
        extras = self._extras.setdefault(index, _Extras())
        if wanted.top:
            extras.top = tuple(map(download, row.topk(wanted.top)))
        if wanted.ids:
            extras.chosen = download(row.index_select(0, _ids(wanted.ids, row)))
        if wanted.kept and threshold is not None:
            kept = row.where(row >= threshold, -torch.inf)
            extras.kept = download(kept > -torch.inf), download(kept.double().logsumexp(0))

    def add_unmasked(self, index: int, row: Tensor) -> None:
        value = row.gather(0, self.ids[index : index + 1])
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


def _upload_parameters(draws: list[Draw], logits: Tensor) -> tuple[Tensor, Filters]:
    params, vocabulary = [draw.params for draw in draws], logits.shape[1]
    columns: list[np.ndarray] = [
        np.array([1.0 if _is_greedy(p) else p.temperature for p in params], np.float32),
        np.array([_top_k(p, vocabulary) for p in params], np.int64),
        np.array([p.top_p for p in params], np.float64),
        np.array([p.min_p for p in params], np.float64),
        np.array([draw.uniform for draw in draws], np.float64),
    ]
    temperatures, *filters = upload_all(columns, logits.device)
    return temperatures, Filters(*filters)


def sample(
    kernels: Kernels,
    logits: Tensor,
    draws: list[Draw],
    wanted: list[Logprobs],
    processors: Processors,
) -> Picks:
    temperatures, filters = _upload_parameters(draws, logits)

    def logprobs_of(rows: list[int]) -> dict[int, Tensor]:
        if not rows:
            return {}
        chosen = _ids(rows, logits)
        copies = logits.index_select(0, chosen), temperatures.index_select(0, chosen)
        return dict(zip(rows, kernels.log_softmax(*copies), strict=True))

    unmasked = logprobs_of([index for index, each in enumerate(wanted) if each.unmasked])
    for index, draw in enumerate(draws):
        if draw.counts or draw.params.logit_bias or draw.banned or draw.mask or draw.processing:
            _adjust(logits[index], draw, processors)
    detailed = logprobs_of([index for index, each in enumerate(wanted) if _has_details(each)])
    drawn = kernels.sample(logits, temperatures, filters)
    picks = Picks(drawn.tokens, drawn.logprobs)
    for index, row in detailed.items():
        picks.add_details(index, row, wanted[index], drawn.thresholds[index])
    for index, row in unmasked.items():
        picks.add_unmasked(index, row)
    return picks


def score(kernels: Kernels, logits: Tensor, targets: list[int], wanted: Logprobs) -> Picks:
    """The model's own log-probabilities of known tokens: no temperature, no penalties."""
    logprobs = kernels.log_softmax(logits, logits.new_ones(len(targets)))
    ids = _ids(targets, logits)
    picks = Picks(ids, logprobs.gather(1, ids[:, None])[:, 0])
    if _has_details(wanted):
        for index, row in enumerate(logprobs):
            picks.add_details(index, row, wanted)
    return picks
