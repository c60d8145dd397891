"""The log-probabilities of the prompt's own tokens."""

import math

from rollout.engine.scheduling.plan import Chunk, ChunkResult, ScoringTask
from rollout.engine.scheduling.sequence import NOT_FINITE, Feature, Sequence
from rollout.protocol.messages import Output, Token


class PromptScores(Feature):
    def __init__(self, prompt: list[int], start: int) -> None:
        self._prompt = prompt
        self._start = start
        self.restart()

    def restart(self) -> None:
        self._scores: list[Token] = []
        self._note_progress()

    def _note_progress(self) -> None:
        """The logits at a position score the token after it, so the last position scores none."""
        position = self._start + len(self._scores)
        self.first_needed = position if position < len(self._prompt) - 1 else None
        self.can_plan_ahead = self.first_needed is None

    def add_to(self, chunk: Chunk) -> None:
        first = self.first_needed
        end = chunk.start + len(chunk.tokens)
        if first is not None and first < end:
            chunk.scoring = ScoringTask(first - chunk.start, self._prompt[first + 1 : end + 1])

    def absorb(self, sequence: Sequence, result: ChunkResult) -> None:
        if result.scores:
            self._scores += result.scores
            self._note_progress()
            if any(math.isnan(score.logprob) for score in result.scores):
                sequence.finish = NOT_FINITE

    def report(self, output: Output, is_first: bool) -> None:
        if is_first and self.first_needed is None:
            output.prompt_scores = self._scores
