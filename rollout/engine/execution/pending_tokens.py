"""Sampled or scored tokens on their way to the host, with what their requests ask about them."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.logits import likeliest
from rollout.protocol.messages import Logprobs, Token
from rollout.protocol.replay import MOST_KEPT_IDS, Support
from rollout.runtime.cuda import download, upload


def has_details(wanted: Logprobs) -> bool:
    """Whether more is asked of a row than one token's log-probability."""
    return bool(wanted.top or wanted.ids or wanted.kept)


def _rows_of(tensor: Tensor, rows: Collection[int]) -> Tensor:
    if len(rows) == len(tensor):
        return tensor
    return tensor.index_select(0, upload(list(rows), np.int64, tensor.device))


@dataclass(slots=True)
class _Top:
    counts: dict[int, int]  # by row
    values: Tensor  # [rows, the largest count]
    ids: Tensor
    cuts: Tensor | None  # [rows]: the filters' thresholds, if a row reports what they kept

    def add_to(self, tokens: list[Token], shifts: dict[int, float]) -> None:
        """`shifts` normalise some rows over their kept tokens, as the sampled token's value is."""
        values, ids = self.values.numpy(), self.ids.numpy().astype(np.int32)
        cuts = [] if self.cuts is None else self.cuts.tolist()
        for index, (row, count) in enumerate(self.counts.items()):
            own = values[index, :count]
            if row in shifts:
                own = np.where(own >= cuts[index], own.astype(np.float64) + shifts[row], -np.inf)
            tokens[row].top = own.astype(np.float32).tobytes() + ids[index, :count].tobytes()


@dataclass(slots=True)
class _Chosen:
    counts: dict[int, int]  # by row
    values: Tensor  # those of all rows, end to end

    def add_to(self, tokens: list[Token]) -> None:
        each = np.split(self.values.numpy(), np.cumsum(list(self.counts.values())))
        for row, values in zip(self.counts, each, strict=False):
            tokens[row].chosen = values.tobytes()


@dataclass(slots=True)
class _Kept:
    row: int
    mask: Tensor  # [vocabulary]
    log_mass: Tensor

    def add_to(self, tokens: list[Token]) -> None:
        tokens[self.row].kept = np.flatnonzero(self.mask.numpy()).astype("<i4").tobytes()
        tokens[self.row].logprob -= self.log_mass.item()


@dataclass(slots=True)
class Cuts:
    """What the filters left of some rows."""

    rows: list[int]
    logprobs: Tensor  # [rows], normalised over the kept tokens
    counts: Tensor  # [rows]
    ids: Tensor  # as in `KeptTokens`

    def add_to(self, tokens: list[Token], masks: dict[int, bytes]) -> None:
        counts, candidates = self.counts.numpy(), self.ids.numpy()
        is_kept = np.arange(candidates.shape[1]) < counts[:, None]
        ascending = np.sort(np.where(is_kept, candidates, 2**31 - 1).astype("<i4"))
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
        self._top: _Top | None = None
        self._details: list[_Chosen | _Kept] = []
        self._unmasked: tuple[list[int], Tensor] | None = None

    def add_details(
        self, table: Tensor, wanted: dict[int, Logprobs], thresholds: Tensor | None = None
    ) -> None:
        """`table` has all rows' log-probabilities, and `wanted` is by row."""
        if counts := {row: each.top for row, each in wanted.items() if each.top}:
            values, ids = likeliest(_rows_of(table, counts), max(counts.values()))
            cuts = None if thresholds is None else download(_rows_of(thresholds, counts))
            self._top = _Top(counts, download(values), download(ids), cuts)
        if counts := {row: len(each.ids) for row, each in wanted.items() if each.ids}:
            places = np.concatenate([np.add(wanted[k].ids, k * table.shape[1]) for k in counts])
            values = table.take(upload(places, np.int64, table.device))
            self._details.append(_Chosen(counts, download(values)))
        for row, each in wanted.items():  # one by one, since torch's sums depend on the batch
            if each.kept and thresholds is not None:
                kept = table[row].where(table[row] >= thresholds[row], -torch.inf)
                found = kept > -torch.inf, kept.double().logsumexp(0)
                self._details.append(_Kept(row, *map(download, found)))

    def add_unmasked(self, rows: list[int], logprobs: Tensor) -> None:
        self._unmasked = rows, download(logprobs)

    def tokens(self) -> list[Token]:
        """Call this once the step has finished."""
        logprobs = self._logprobs.tolist()
        tokens = list(map(Token, self._ids.tolist(), logprobs))
        for details in self._details:
            details.add_to(tokens)
        if self._unmasked:
            for row, value in zip(self._unmasked[0], self._unmasked[1].tolist(), strict=True):
                tokens[row].unmasked = value
        for row, mask in self.masks.items():
            tokens[row].support = Support(mask)
        if self.cuts:
            self.cuts.add_to(tokens, self.masks)
        if self._top:
            cut = self.cuts.rows if self.cuts else ()
            self._top.add_to(tokens, {row: tokens[row].logprob - logprobs[row] for row in cut})
        return tokens
