"""How long a switch of weights keeps running samples from their next token."""

import time
from collections.abc import Collection
from concurrent.futures import Future

from rollout.engine.scheduling.sequence import Sequence


class Stall:
    """It begins with the switch, and ends when the last sample that lost its KV has gone on.

    A sample that no longer finds room in the pool is merely queued, and does not count.
    """

    def __init__(self) -> None:
        self.seconds: Future[float] = Future()
        self._began = time.perf_counter()
        self._lengths: dict[Sequence, int] = {}  # of the samples that have yet to go on

    def add(self, sequences: Collection[Sequence]) -> None:
        self._lengths |= {sequence: sequence.tokens.count for sequence in sequences}

    def after_step(self, planned: Collection[Sequence]) -> None:
        stopped = self._lengths.items()
        self._lengths = {s: n for s, n in stopped if s.tokens.count == n and not s.finish}
        if not self._lengths or self._lengths.keys().isdisjoint(planned):
            self.end()

    def end_unless(self, is_generating: bool) -> None:
        if not (is_generating and self._lengths):
            self.end()

    def end(self) -> None:
        if not self.seconds.done():
            self._lengths = {}
            self.seconds.set_result(time.perf_counter() - self._began)
