"""Check a draft against what the step sampled. `speculation.py` makes the drafts."""

import math

from rollout.engine.scheduling.plan import Chunk, ChunkResult
from rollout.engine.scheduling.sequence import Feature, Sequence
from rollout.protocol.messages import Output


class Drafts(Feature):
    def __init__(self) -> None:
        self._draft: list[int] = []  # in the step that is under way
        self._verifications = 0

    def propose(self, sequence: Sequence, chunk: Chunk, draft: list[int]) -> None:
        """Extend the sequence's planned chunk. It may have been given more pages for that."""
        chunk.tokens += draft
        chunk.drafts = len(draft)
        chunk.pages = sequence.pages[chunk.first_page :]
        sequence.sent_pages = len(sequence.pages)
        self._draft = draft
        self.can_plan_ahead = False

    def absorb(self, sequence: Sequence, result: ChunkResult) -> None:
        """A wrong draft's KV stays beyond `computed`, where the right token overwrites it."""
        if len(result.sampled) < 2:
            return
        self._verifications += 1
        self.can_plan_ahead = True
        output = sequence.tokens.output
        for drafted, token in zip(self._draft, result.sampled[1:], strict=True):
            if sequence.finish or drafted != output[-1] or math.isnan(token.logprob):
                return
            sequence.computed += 1
            sequence.append(token)

    def report(self, output: Output, is_first: bool) -> None:
        output.verifications = self._verifications
