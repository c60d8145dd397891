"""How many pages the running sequences are likely to hold, from now until some way ahead.

Admitting until the pool is full ends in preemption, since every sequence grows. Reserving
`max_new_tokens` leaves the pool idle, since few get that far. So we learn how likely a sample is to
stop at each length, from those that stopped and from those that got past it, and admit while the
expected use stays within the pool. Where nothing is known yet, nothing is expected to stop.
"""

import math
from collections import deque

import numpy as np

from rollout.engine.scheduling.sequence import Sequence
from rollout.protocol.constants import PAGE_SIZE

HORIZON = 2048  # steps; a guess beyond that is not worth an idle pool
HISTORY = 1024  # the latest sequences to have ended
DOUBT = 2  # each length counts as passed by so many more samples than were seen to


def _ladder(top: float) -> np.ndarray:
    """From 0 up, in steps of a page or of a tenth."""
    rungs = [0]
    while rungs[-1] < top:
        rungs.append(rungs[-1] + max(PAGE_SIZE, rungs[-1] // 10))
    return np.array(rungs, np.float64)


_LENGTHS, _STEPS = _ladder(2**20), _ladder(HORIZON)


def _can_stop(sequence: Sequence) -> bool:
    params = sequence.request.params
    return bool(sequence.request.stop_ids or params.stop or params.stop_regex)


def _seen(sequence: Sequence) -> tuple[int, int, bool]:
    """From and to which length of its output we have watched it, and whether it stopped there."""
    start = sequence.request.resumed_tokens
    has_stopped = sequence.finish is not None and sequence.finish.type == "stop"
    return start, start + sequence.new_tokens, has_stopped


class Forecast:
    def __init__(self) -> None:
        self._ended = deque[tuple[int, int, bool]](maxlen=HISTORY)
        # At each of `_LENGTHS`, minus the logarithm of the chance that a sample gets so far.
        self._hazard = np.zeros(len(_LENGTHS))

    def note_ended(self, sequence: Sequence) -> None:
        if sequence.new_tokens and _can_stop(sequence):
            self._ended.append(_seen(sequence))

    def learn(self, running: list[Sequence]) -> None:
        """Each range of lengths gets its stops per token that was sampled in it."""
        seen = [*self._ended, *(_seen(each) for each in running if _can_stop(each))]
        starts, ends, stops = np.array(seen, np.float64).reshape(-1, 3).T
        widths = np.diff(_LENGTHS)
        tokens = _tokens_by_range(ends) - _tokens_by_range(starts)
        counts = np.histogram(ends - 1, _LENGTHS, weights=stops)[0]
        self._hazard[1:] = np.cumsum(counts / (tokens / widths + DOUBT))

    def pages(
        self, sequences: list[Sequence], shares_prompts: bool, most: float = math.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """The expected pages in each interval of `_STEPS`: the samples' own, and the prompts'.

        A group's prompt counts once. A sequence holds only its last `most` pages.
        """
        rows = [
            (
                each.length,
                each.max_length - each.length,
                each.request.resumed_tokens + each.new_tokens,
                _can_stop(each),
                (len(each.request.prompt) - each.request.resumed_tokens) // PAGE_SIZE,
            )
            for each in sequences
        ]
        length, left, made, can_stop, prompt = (
            np.array(rows, np.float64).reshape(-1, 5).T[..., None]
        )
        hazard = np.interp(made + _STEPS[:-1], _LENGTHS, self._hazard)  # [sequences, intervals]
        alive = np.exp((hazard[:, :1] - hazard) * can_stop) * (left >= _STEPS[:-1])
        prompt = prompt * shares_prompts
        own = np.ceil((length + np.minimum(_STEPS[1:], left)) / PAGE_SIZE) - prompt
        own = np.minimum(own, most)
        prompt = np.minimum(prompt, most - own)
        _, firsts, groups = np.unique([x.group for x in sequences], True, True)
        all_ended = np.ones((len(firsts), alive.shape[1]))
        np.multiply.at(all_ended, groups, 1 - alive)
        return (alive * own).sum(0), ((1 - all_ended) * prompt[firsts]).sum(0)


def _tokens_by_range(lengths: np.ndarray) -> np.ndarray:
    """How many tokens of outputs of these lengths lie in each range of `_LENGTHS`."""
    counts = np.histogram(lengths, _LENGTHS)[0]
    partial = np.histogram(lengths, _LENGTHS, weights=lengths)[0] - counts * _LENGTHS[:-1]
    return partial + (len(lengths) - counts.cumsum()) * np.diff(_LENGTHS)
