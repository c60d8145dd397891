"""The experts that each token was routed to. They are cached with the KV, so a hit has them."""

from rollout.engine.scheduling.plan import Chunk, ChunkResult
from rollout.engine.scheduling.sequence import Feature, Sequence
from rollout.protocol.messages import Output


class RoutedExperts(Feature):
    can_draft = False
    can_plan_ahead = False

    def __init__(self, start: int) -> None:
        self._start = start
        self.restart()

    def restart(self) -> None:
        self._unread = self._start  # the first position that has yet to be asked for
        self._routes = bytearray()

    def add_to(self, chunk: Chunk) -> None:
        if self._unread < (end := chunk.start + len(chunk.tokens)):
            chunk.routes_from = self._unread
            self._unread = end

    def absorb(self, sequence: Sequence, result: ChunkResult) -> None:
        self._routes += result.routes

    def report(self, output: Output, is_first: bool) -> None:
        if output.finish:
            output.routes = bytes(self._routes)
