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
from rollout.engine.execution.pending_tokens import Cuts, PendingTokens, has_details
from rollout.engine.execution.processors import Processors
from rollout.engine.scheduling.plan import SamplingTask
from rollout.kernels.interface import Filters, Kernels, Sampled
from rollout.kernels.logits import banned_by, penalised
from rollout.protocol.messages import Logprobs
from rollout.protocol.replay import MOST_KEPT_IDS, packed_mask
from rollout.protocol.sampling import GREEDY_BELOW, SamplingParams, uniform
from rollout.runtime.cuda import download, upload, upload_all

_LOWEST = torch.finfo(torch.float32).min


def _ids(ids: Collection[int], beside: Tensor) -> Tensor:
    return upload(list(ids), np.int64, beside.device)


def _floats(values: Collection[float], beside: Tensor) -> Tensor:
    return upload(list(values), np.float32, beside.device)


def _is_adjusted(task: SamplingTask) -> bool:
    """Whether `_adjust` has anything to do. Most rows skip it, so a new step is listed here too."""
    return bool(task.counts or task.bias or task.stop_ids or task.mask or task.processor)


def _adjust(
    logits: Tensor, task: SamplingTask, position: int, processors: Processors, biases: LogitBiases
) -> None:
    """Change one row in place. Each operation rounds once, so the result is the same anywhere."""
    if task.counts:
        seen, counts = _ids(task.counts, logits), _floats(task.counts.values(), logits)
        logits.scatter_(0, seen, penalised(logits.gather(0, seen), counts, task.params))
    if task.bias:
        biases.apply(logits, task.bias)
    if task.processor:
        processors.apply(logits, task.processor)
    if position < task.first_stop_position and task.stop_ids:
        logits.scatter_(0, _ids(task.stop_ids, logits), -torch.inf)
    if task.mask:
        banned = upload(banned_by(task.mask, len(logits)), np.bool_, logits.device)
        logits.masked_fill_(banned, -torch.inf)


@functools.lru_cache(maxsize=64)
def _mask_without(ids: frozenset[int], vocabulary: int) -> bytes:
    allowed = np.ones(vocabulary, np.bool_)
    allowed[list(ids)] = False
    return np.packbits(allowed, bitorder="little").tobytes()


def _mask_of(task: SamplingTask, position: int, vocabulary: int) -> bytes | None:
    """The tokens that `_adjust` allows. No request has both a grammar and `min_new_tokens`."""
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
    is_cut = logprobs < lowest.masked_fill(is_single, torch.inf)[:, None]
    logprobs.masked_fill_(is_cut.scatter_(1, tokens, False), -torch.inf)
    counts = logprobs.shape[1] - is_cut.count_nonzero(1)
    best = logprobs.topk(min(MOST_KEPT_IDS, logprobs.shape[1])).indices
    values = kernels.log_softmax(logprobs, torch.ones_like(lowest)).gather(1, tokens)[:, 0]
    return Cuts(table.rows, *map(download, (values, counts, best)))


def sample(
    kernels: Kernels,
    logits: Tensor,
    tasks: list[SamplingTask],
    positions: list[int],
    wanted: list[Logprobs],
    processors: Processors,
    biases: LogitBiases,
) -> PendingTokens:
    """Each row has a task, the position of the token to sample, and what to report of it."""
    temperatures, filters = _upload_parameters(tasks, positions, logits)
    vocabulary = logits.shape[1]

    def table_of(rows: list[int]) -> _RowLogprobs | None:
        if not rows:
            return None
        chosen = _ids(rows, logits)
        copies = logits.index_select(0, chosen), temperatures.index_select(0, chosen)
        return _RowLogprobs(rows, chosen, kernels.log_softmax(*copies))

    unmasked = table_of([index for index, each in enumerate(wanted) if each.unmasked])
    masks = {}
    for index, task in enumerate(tasks):
        if _is_adjusted(task):
            _adjust(logits[index], task, positions[index], processors, biases)
            if wanted[index].supports and (mask := _mask_of(task, positions[index], vocabulary)):
                masks[index] = packed_mask(mask)
    detailed = table_of([index for index, each in enumerate(wanted) if has_details(each)])
    uncut = table_of([k for k, each in enumerate(wanted) if each.supports and tasks[k].params.cuts])
    drawn = kernels.sample(logits, temperatures, filters)
    pending = PendingTokens(drawn.tokens, drawn.logprobs)
    pending.masks = masks
    if detailed:
        for index, row in zip(detailed.rows, detailed.logprobs, strict=True):
            pending.add_details(index, row, wanted[index], drawn.thresholds[index])
    if unmasked:
        values = unmasked.logprobs.gather(1, unmasked.tokens_in(drawn))[:, 0]
        pending.add_unmasked(unmasked.rows, values)
    if uncut:
        pending.cuts = _cuts(kernels, uncut, drawn, filters)
    return pending


def score(kernels: Kernels, logits: Tensor, ids: Tensor, wanted: Logprobs) -> PendingTokens:
    """The model's own log-probabilities of known tokens, without penalties or filters."""
    logprobs = kernels.log_softmax(logits, logits.new_full([len(ids)], wanted.prompt_temperature))
    pending = PendingTokens(ids, logprobs.gather(1, ids[:, None])[:, 0])
    if has_details(wanted):
        for index, row in enumerate(logprobs):
            pending.add_details(index, row, wanted)
    return pending
