"""From logits to tokens and log-probabilities.

The order is penalties, logit bias, a processor, banned stops, a grammar's mask, temperature,
log-softmax, and then the filters. So a reported log-probability is the one before top-k, top-p
and min-p.
"""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from rollout.engine.execution.logit_biases import LogitBiases
from rollout.engine.execution.pending_tokens import PendingTokens, has_details
from rollout.engine.execution.processors import Processors
from rollout.engine.scheduling.plan import SamplingTask
from rollout.kernels.interface import Filters, Kernels
from rollout.protocol.messages import Logprobs
from rollout.protocol.sampling import GREEDY_BELOW, SamplingParams, uniform
from rollout.runtime.cuda import upload, upload_all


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
    params = task.params
    if task.counts:
        seen = _ids(task.counts, logits)
        counts = _floats(task.counts.values(), logits)
        values = (
            logits.gather(0, seen) - counts * params.frequency_penalty - params.presence_penalty
        )
        factor = params.repetition_penalty
        logits.scatter_(0, seen, torch.where(values < 0, values * factor, values / factor))
    if task.bias:
        biases.apply(logits, task.bias)
    if task.processor:
        processors.apply(logits, task.processor)
    if position < task.first_stop_position and task.stop_ids:
        logits.scatter_(0, _ids(task.stop_ids, logits), -torch.inf)
    if task.mask:
        allowed = np.unpackbits(
            np.frombuffer(task.mask, np.uint8), count=len(logits), bitorder="little"
        )
        logits.masked_fill_(upload(allowed == 0, np.bool_, logits.device), -torch.inf)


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

    def logprobs_of(rows: list[int]) -> dict[int, Tensor]:
        if not rows:
            return {}
        chosen = _ids(rows, logits)
        copies = logits.index_select(0, chosen), temperatures.index_select(0, chosen)
        return dict(zip(rows, kernels.log_softmax(*copies), strict=True))

    unmasked = logprobs_of([index for index, each in enumerate(wanted) if each.unmasked])
    for index, task in enumerate(tasks):
        if _is_adjusted(task):
            _adjust(logits[index], task, positions[index], processors, biases)
    detailed = logprobs_of([index for index, each in enumerate(wanted) if has_details(each)])
    drawn = kernels.sample(logits, temperatures, filters)
    pending = PendingTokens(drawn.tokens, drawn.logprobs)
    for index, row in detailed.items():
        pending.add_details(index, row, wanted[index], drawn.thresholds[index])
    for index, row in unmasked.items():
        pending.add_unmasked(index, row)
    return pending


def score(kernels: Kernels, logits: Tensor, targets: list[int], wanted: Logprobs) -> PendingTokens:
    """The model's own log-probabilities of known tokens, without penalties or filters."""
    logprobs = kernels.log_softmax(
        logits, logits.new_full([len(targets)], wanted.prompt_temperature)
    )
    ids = _ids(targets, logits)
    pending = PendingTokens(ids, logprobs.gather(1, ids[:, None])[:, 0])
    if has_details(wanted):
        for index, row in enumerate(logprobs):
            pending.add_details(index, row, wanted)
    return pending
