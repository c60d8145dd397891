"""A limit on the time that a sequence spends in steps that sample for it.

The queue, pauses and preemption depend on the load and not on the sample, so they do not count.
"""

import time

from rollout.engine.scheduling.plan import Chunk, ChunkResult
from rollout.engine.scheduling.sequence import Feature, Sequence
from rollout.protocol.messages import Finish, Output


class TimeLimit(Feature):
    def __init__(self, seconds: float) -> None:
        self._limit = seconds
        self._spent = 0.0
        self._steps_in_flight = 0  # two, with overlap
        self._counted_until = 0.0

    def add_to(self, chunk: Chunk) -> None:
        if chunk.sampling:
            if not self._steps_in_flight:
                self._counted_until = time.monotonic()
            self._steps_in_flight += 1

    def absorb(self, sequence: Sequence, result: ChunkResult) -> None:
        if not result.sampled:
            return
        self._steps_in_flight -= 1
        now = time.monotonic()
        self._spent += now - self._counted_until
        self._counted_until = now
        if self._spent >= self._limit and sequence.finish is None:
            sequence.finish = Finish("abort", message="Timed out")

    def report(self, output: Output, is_first: bool) -> None:
        output.decode_seconds = self._spent
