"""Constrained decoding: only the tokens that a grammar allows may be sampled."""

import struct

from msgspec.structs import replace

from rollout.engine.scheduling.grammars import forced_token
from rollout.engine.scheduling.plan import Chunk, ChunkResult
from rollout.engine.scheduling.reasoning import Constraint
from rollout.engine.scheduling.sequence import Feature, Sequence
from rollout.protocol.messages import Finish, Logprobs, Request, Token
from rollout.protocol.replay import Support, packed_mask


class GrammarMask(Feature):
    can_draft = False
    can_plan_ahead = False

    def __init__(self, constraint: Constraint, request: Request) -> None:
        self._constraint = constraint
        self._request = request
        self._needs_every_step = bool(
            replace(request.logprobs, prompt_start=None, replay=False) != Logprobs()
            or request.hidden_states
            or request.routes_from is not None
            or request.processor
        )

    def add_to(self, chunk: Chunk) -> None:
        if chunk.sampling:
            chunk.sampling = replace(chunk.sampling, mask=self._constraint.mask)

    def absorb(self, sequence: Sequence, result: ChunkResult) -> None:
        """A token that the mask leaves no choice in has log-probability 0, and needs no logits.

        A run of such tokens is appended at once, and the next step computes it as one chunk.
        """
        while result.sampled and sequence.finish is None:
            if problem := self._constraint.push(sequence.tokens.output[-1:]):
                message = f"the grammar failed: {problem}"
                sequence.finish = Finish("error", message=message, status=400)
            elif self._needs_every_step or (forced := forced_token(self._constraint.mask)) is None:
                return
            else:
                sequence.append(Token(forced, 0.0, support=self._support_of(forced)))

    def _support_of(self, forced: int) -> Support | None:
        """What the sampler would have reported."""
        if not self._request.logprobs.supports:
            return None
        mask = packed_mask(self._constraint.mask)
        if self._request.params.cuts:
            return Support(mask, 1, struct.pack("<i", forced))
        return Support(mask)
