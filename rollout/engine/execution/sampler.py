"""From logits to tokens and log-probabilities.

The order is penalties, logit bias, a processor, banned stops, a grammar's mask, temperature,
log-softmax, and then the filters. So a reported log-probability is the one before top-k, top-p
and min-p, unless the request asks for the tokens that they kept.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollout.engine.execution.logit_biases import LogitBiases
from rollout.engine.execution.penalties import Histories
from rollout.engine.execution.pending_tokens import Cuts, PendingTokens, has_details
from rollout.engine.execution.processors import Processors
from rollout.engine.scheduling.plan import SamplingTask
from rollout.kernels.interface import Filters, Kernels, Sampled
from rollout.kernels.logits import banned_by
from rollout.protocol.messages import Logprobs
from rollout.protocol.replay import MOST_KEPT_IDS, packed_mask
from rollout.protocol.sampling import GREEDY_BELOW, SamplingParams, uniform
from rollout.runtime.cuda import download, upload, upload_all

_LOWEST = torch.finfo(torch.float32).min
_MASKS_AT_ONCE = 64  # rows, whose logits are copied


def _ids(ids: Collection[int], beside: Tensor) -> Tensor:
    return upload(list(ids), np.int64, beside.device)


@functools.lru_cache(maxsize=64)
def _mask_without(ids: frozenset[int], vocabulary: int) -> bytes:
    allowed = np.ones(vocabulary, np.bool_)
    allowed[list(ids)] = False
    return np.packbits(allowed, bitorder="little").tobytes()


def _mask_of(task: SamplingTask, position: int, vocabulary: int) -> bytes | None:
    """The tokens that `_ban` allows. No request has both a grammar and `min_new_tokens`."""
    if position < task.first_stop_position and task.stop_ids:
        return _mask_without(task.stop_ids, vocabulary)
    return task.mask


def _is_greedy(params: SamplingParams) -> bool:
    return params.temperature < GREEDY_BELOW


def _top_k(params: SamplingParams, vocabulary: int) -> int:
    if _is_greedy(params):
        return 1
    return params.top_k if 0 < params.top_k < vocabulary else vocabulary


def _upload_parameters(
    tasks: list[SamplingTask], positions: list[int], logits: Tensor
) -> tuple[Tensor, Filters]:
    params = [task.params for task in tasks]
    vocabulary = logits.shape[1]
    columns: list[np.ndarray] = [
        np.array([1.0 if _is_greedy(p) else p.temperature for p in params], np.float32),
        np.array([_top_k(p, vocabulary) for p in params], np.int64),
        np.array([p.top_p for p in params], np.float64),
        np.array([p.min_p for p in params], np.float64),
        uniform(*np.array([[task.seed for task in tasks], positions]).view(np.uint64)),
    ]
    temperatures, *filters = upload_all(columns, logits.device)
    return temperatures, Filters(*filters)


@dataclass(slots=True)
class _RowLogprobs:
    """The log-probabilities of some of a step's rows."""

    rows: list[int]
    indices: Tensor  # the same, on the device
    logprobs: Tensor  # [rows, vocabulary]

    def tokens_in(self, drawn: Sampled) -> Tensor:
        return drawn.tokens.index_select(0, self.indices)[:, None]


def _cuts(kernels: Kernels, table: _RowLogprobs, drawn: Sampled, filters: Filters) -> Cuts:
    """Normalise each row again over the tokens that its filters kept. This overwrites `table`."""
    logprobs, tokens = table.logprobs, table.tokens_in(drawn)
    is_single = filters.top_k.index_select(0, table.indices) == 1
    # A top-k of 1 keeps no ties. No threshold keeps a token that a mask has banned.
    lowest = drawn.thresholds.index_select(0, table.indices).clamp(min=_LOWEST)
    lowest = lowest.masked_fill(is_single, torch.inf)
    kept = kernels.cut(logprobs, lowest, tokens[:, 0], min(MOST_KEPT_IDS, logprobs.shape[1]))
    values = kernels.log_softmax(logprobs, torch.ones_like(lowest)).gather(1, tokens)[:, 0]
    return Cuts(table.rows, *map(download, (values, kept.counts, kept.ids)))


def _ban(logits: Tensor, tasks: list[SamplingTask], positions: list[int]) -> None:
    """Rule out stop tokens before `min_new_tokens`, and what a grammar does not allow."""
    vocabulary = logits.shape[1]
    stops = [
        row * vocabulary + token
        for row, task in enumerate(tasks)
        if positions[row] < task.first_stop_position
        for token in task.stop_ids
    ]
    if stops:
        logits.view(-1).index_fill_(0, _ids(stops, logits), -torch.inf)
    masks = {row: task.mask for row, task in enumerate(tasks) if task.mask}
    for first in range(0, len(masks), _MASKS_AT_ONCE):
        rows = list(masks)[first : first + _MASKS_AT_ONCE]
        banned = upload(
            [banned_by(masks[row], vocabulary) for row in rows], np.bool_, logits.device
        )
        chosen = _ids(rows, logits)
        logits.index_copy_(
            0, chosen, logits.index_select(0, chosen).masked_fill_(banned, -torch.inf)
        )


class TokenSampler:
    """Each step of the work takes all rows at once. Only a processor is called row by row."""

    def __init__(self, kernels: Kernels, processors: Processors) -> None:
        self._kernels = kernels
        self._processors = processors
        self._histories = Histories(kernels.device)
        self._biases = LogitBiases()

    def sample(
        self,
        logits: Tensor,
        tasks: list[SamplingTask],
        positions: list[int],
        wanted: list[Logprobs],
    ) -> PendingTokens:
        """Each row has a task, the position of the token to sample, and what to report of it."""
        kernels, vocabulary = self._kernels, logits.shape[1]
        temperatures, filters = _upload_parameters(tasks, positions, logits)
        unmasked = None
        if rows := [row for row, each in enumerate(wanted) if each.unmasked]:
            chosen = _ids(rows, logits)
            copies = logits.index_select(0, chosen), temperatures.index_select(0, chosen)
            unmasked = _RowLogprobs(rows, chosen, kernels.log_softmax(*copies))

        # Each operation rounds once, so a row's result is the same in any batch.
        penalised = self._histories.penalise(logits, tasks, positions)
        self._biases.apply(logits, {row: x.bias for row, x in enumerate(tasks) if x.bias})
        for row, task in enumerate(tasks):
            if task.processor:
                self._processors.apply(logits[row], task.processor)
        _ban(logits, tasks, positions)

        detailed = [row for row, each in enumerate(wanted) if has_details(each)]
        replayed = [row for row, each in enumerate(wanted) if each.supports]
        cut = [row for row in replayed if tasks[row].params.cuts]
        drawn = kernels.sample(logits, temperatures, filters, leaves_table=bool(detailed or cut))
        if penalised:
            self._histories.append(penalised, drawn.tokens)
        pending = PendingTokens(drawn.tokens, drawn.logprobs)
        masks = ((row, _mask_of(tasks[row], positions[row], vocabulary)) for row in replayed)
        pending.masks = {row: packed_mask(mask) for row, mask in masks if mask}
        if detailed:
            pending.add_details(logits, {row: wanted[row] for row in detailed}, drawn.thresholds)
        if unmasked:
            values = unmasked.logprobs.gather(1, unmasked.tokens_in(drawn))[:, 0]
            pending.add_unmasked(unmasked.rows, values)
        if cut:
            chosen = _ids(cut, logits)
            table = logits if len(cut) == len(logits) else logits.index_select(0, chosen)
            pending.cuts = _cuts(kernels, _RowLogprobs(cut, chosen, table), drawn, filters)
        return pending


def score(kernels: Kernels, logits: Tensor, ids: Tensor, wanted: Logprobs) -> PendingTokens:
    """The model's own log-probabilities of known tokens, without penalties or filters."""
    logprobs = kernels.log_softmax(logits, logits.new_full([len(ids)], wanted.prompt_temperature))
    pending = PendingTokens(ids, logprobs.gather(1, ids[:, None])[:, 0])
    if has_details(wanted):
        pending.add_details(logprobs, dict.fromkeys(range(len(ids)), wanted))
    return pending
