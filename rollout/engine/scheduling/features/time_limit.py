"""A limit on the time that a sequence would take to decode on an idle engine.

The queue, pauses, preemption and the size of the batch depend on the load and not on the sample.
So only steps that sample for it count, and none for longer than the quickest that has been timed.
"""

import math
import time
from collections import deque
from dataclasses import dataclass

from rollout.engine.scheduling.plan import Chunk, ChunkResult
from rollout.engine.scheduling.sequence import Feature, Sequence
from rollout.protocol.messages import Finish, Output


@dataclass
class Pace:
    """The engine's quickest step so far, which all of its sequences share."""

    quickest_step: float = math.inf


class TimeLimit(Feature):
    def __init__(self, seconds: float, pace: Pace) -> None:
        self._limit = seconds
        self._pace = pace
        self._spent = 0.0
        self._planned_at = deque[float]()  # of the steps in flight: two, with overlap
        self._counted_until = 0.0

    def add_to(self, chunk: Chunk) -> None:
        if chunk.sampling:
            self._planned_at.append(time.monotonic())

    def absorb(self, sequence: Sequence, result: ChunkResult) -> None:
        if not result.sampled:
            return
        now = time.monotonic()
        planned_at = self._planned_at.popleft()
        self._pace.quickest_step = min(self._pace.quickest_step, now - planned_at)
        self._spent += min(now - max(planned_at, self._counted_until), self._pace.quickest_step)
        self._counted_until = now
        if self._spent >= self._limit and sequence.finish is None:
            sequence.finish = Finish("abort", message="Timed out")

    def report(self, output: Output, is_first: bool) -> None:
        output.decode_seconds = self._spent
