"""The model's final hidden states: at every position, or pooled from one token of the prompt."""

from rollout.engine.scheduling.plan import Chunk, ChunkResult, HiddenStateRange
from rollout.engine.scheduling.sequence import Feature, Sequence
from rollout.protocol.messages import Output, Request


def _pooled_position(request: Request) -> int:
    """The last token that is not padding, or the first if all are, as in transformers."""
    positions = reversed(range(len(request.prompt)))
    return next((i for i in positions if request.prompt[i] != request.pad_token_id), 0)


class HiddenStates(Feature):
    can_draft = False
    can_plan_ahead = False

    def __init__(self, request: Request) -> None:
        self._is_pooled = request.hidden_states == "pooled"
        self._start = _pooled_position(request) if self._is_pooled else 0
        self.restart()

    def restart(self) -> None:
        self.first_needed: int = self._start
        self._rows = bytearray()

    def add_to(self, chunk: Chunk) -> None:
        if self.first_needed < (end := chunk.start + len(chunk.tokens)):
            if not self._is_pooled or self.first_needed == self._start:
                chunk.hidden_states = HiddenStateRange(self.first_needed, self._is_pooled)
            self.first_needed = end

    def absorb(self, sequence: Sequence, result: ChunkResult) -> None:
        self._rows += result.hidden_states

    def report(self, output: Output, is_first: bool) -> None:
        if output.finish:
            output.hidden_states = bytes(self._rows)
