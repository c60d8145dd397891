"""The model's final hidden states: at every position, or pooled from the prompt's last."""

from rollout.engine.scheduling.plan import Chunk, ChunkResult, HiddenStateRange
from rollout.engine.scheduling.sequence import Feature, Sequence
from rollout.protocol.messages import Output


class HiddenStates(Feature):
    can_draft = False
    can_plan_ahead = False

    def __init__(self, prompt_length: int, is_pooled: bool) -> None:
        self._start = prompt_length - 1 if is_pooled else 0
        self._is_pooled = is_pooled
        self.restart()

    def restart(self) -> None:
        self.first_needed: int = self._start
        self._rows = bytearray()

    def add_to(self, chunk: Chunk) -> None:
        if self.first_needed < (end := chunk.start + len(chunk.tokens)):
            chunk.hidden_states = HiddenStateRange(self.first_needed, self._is_pooled)
            self.first_needed = end

    def absorb(self, sequence: Sequence, result: ChunkResult) -> None:
        self._rows += result.hidden_states

    def report(self, output: Output, is_first: bool) -> None:
        if output.finish:
            output.hidden_states = bytes(self._rows)
