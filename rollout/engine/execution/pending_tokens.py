"""Sampled or scored tokens on their way to the host, with what their requests ask about them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollout.protocol.messages import Logprobs, Token
from rollout.protocol.replay import MOST_KEPT_IDS, Support
from rollout.runtime.cuda import download, upload


def has_details(wanted: Logprobs) -> bool:
    """Whether more is asked of a row than one token's log-probability."""
    return bool(wanted.top or wanted.ids or wanted.kept)


def _packed(values: Tensor, dtype: type) -> bytes:
    return values.numpy().astype(dtype).tobytes()


@dataclass(slots=True)
class _Details:
    top: tuple[Tensor, ...] | None = None  # values and ids
    chosen: Tensor | None = None
    kept: tuple[Tensor, Tensor] | None = None  # a mask over the vocabulary, and the log of its mass

    def add_to(self, token: Token) -> None:
        if self.top is not None:
            token.top = _packed(self.top[0], np.float32) + _packed(self.top[1], np.int32)
        if self.chosen is not None:
            token.chosen = _packed(self.chosen, np.float32)
        if self.kept is not None:
            token.kept = np.flatnonzero(self.kept[0].numpy()).astype("<i4").tobytes()
            token.logprob -= self.kept[1].item()


@dataclass(slots=True)
class Cuts:
    """What the filters left of some rows."""

    rows: list[int]
    logprobs: Tensor  # [rows], normalised over the kept tokens
    counts: Tensor  # [rows]
    best: Tensor  # [rows, MOST_KEPT_IDS or fewer] ids, of which the kept ones come first

    def add_to(self, tokens: list[Token], masks: dict[int, bytes]) -> None:
        counts, best = self.counts.numpy(), self.best.numpy()
        is_kept = np.arange(best.shape[1]) < counts[:, None]
        ascending = np.sort(np.where(is_kept, best, 2**31 - 1).astype("<i4"))
        found = zip(self.rows, self.logprobs.tolist(), counts.tolist(), ascending, strict=True)
        for row, logprob, count, ids in found:
            listed = ids[:count].tobytes() if count <= MOST_KEPT_IDS else b""
            tokens[row].logprob = logprob
            tokens[row].support = Support(masks.get(row), count, listed)


class PendingTokens:
    """One token for each row of logits. The logits are not kept, so their memory is free again."""

    def __init__(self, ids: Tensor, logprobs: Tensor) -> None:
        self.ids = ids  # on the device
        self.masks: dict[int, bytes] = {}  # by row, for its `Support`
        self.cuts: Cuts | None = None
        self._ids, self._logprobs = download(ids), download(logprobs)
        self._details: dict[int, _Details] = {}
        self._unmasked: tuple[list[int], Tensor] | None = None

    def add_details(
        self, index: int, row: Tensor, wanted: Logprobs, threshold: Tensor | None = None
    ) -> None:
        """Record one row's details. One `topk` for all rows would let ties depend on the batch."""
        details = self._details[index] = _Details()
        if wanted.top:
            shown = row
            if wanted.supports and threshold is not None:  # as the sampled token's own value
                shown = row.where(row >= threshold, -torch.inf).log_softmax(0)
            details.top = tuple(map(download, shown.topk(wanted.top)))
        if wanted.ids:
            details.chosen = download(row.index_select(0, upload(wanted.ids, np.int64, row.device)))
        if wanted.kept and threshold is not None:
            kept = row.where(row >= threshold, -torch.inf)
            details.kept = download(kept > -torch.inf), download(kept.double().logsumexp(0))

    def add_unmasked(self, rows: list[int], logprobs: Tensor) -> None:
        self._unmasked = rows, download(logprobs)

    def tokens(self) -> list[Token]:
        """Call this once the step has finished."""
        tokens = list(map(Token, self._ids.tolist(), self._logprobs.tolist()))
        for index, details in self._details.items():
            details.add_to(tokens[index])
        if self._unmasked:
            for row, value in zip(self._unmasked[0], self._unmasked[1].tolist(), strict=True):
                tokens[row].unmasked = value
        for row, mask in self.masks.items():
            tokens[row].support = Support(mask)
        if self.cuts:
            self.cuts.add_to(tokens, self.masks)
        return tokens
