"""A request inside the engine: its tokens, how many are computed, and when it ends.

`chunk` and `absorb` run for every sequence at every step, so they compare counts made beforehand.
"""

import hashlib
import math
from collections import Counter

from rollout.engine.scheduling.grammars import Constraint
from rollout.engine.scheduling.plan import Chunk, Draw, Processing, Result, Scoring
from rollout.engine.scheduling.taps import Taps
from rollout.protocol.messages import Finish, Logprobs, Output, Request, Span, Token
from rollout.protocol.sampling import as_list, uniform
from rollout.text.detokenizer import Vocabulary
from rollout.text.stops import StopMatcher

_NOT_FINITE = Finish(
    "error", message="the logits are not finite: see the weights, or the request's processor"
)
_NO_IDS: frozenset[int] = frozenset()


class Sequence:
    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.longest = len(request.prompt) + request.max_new_tokens
        self.finish: Finish | None = None

        # The scheduler's part.
        self.computed = 0  # leading tokens that have been through the model
        self.slot = -1  # its row in the runner's page table, while it runs
        self.pages: list[int] = []
        self.sent_pages = 0  # leading pages that the runner's table has right
        self.published = 0  # leading pages that are in the prefix cache
        self.shared = 0  # leading tokens whose pages another sequence wrote
        self.epoch = -1  # the prefix cache's, at admission
        self.cached_tokens: int | None = None  # the first admission's head start
        self.preemptions = 0
        self.drawing: int | None = None  # its row in a step that is launched but not collected

        # Its output begins before the prompt's end if it was resumed.
        params, own_start = request.params, len(request.prompt) - request.resumed_tokens
        self._shortest = own_start + params.min_new_tokens
        self._counts = Counter(request.earlier) if params.penalises else None
        self._stops = None
        if vocabulary is not None and (as_list(params.stop) or as_list(params.stop_regex)):
            self._stops = StopMatcher(vocabulary, params, request.earlier)
        self._constraint = constraint
        self._taps: Taps | None = None
        self._is_plain = not (
            params.penalises
            or constraint
            or request.processor
            or request.hidden
            or request.wants_routes
        )
        self._label = request.adapter.version if request.adapter else None
        # Only sequences of one salt share pages, and those with embeddings share none.
        self.salt: tuple[object, ...] = tuple(
            hashlib.sha256(p.data).digest() for p in request.pictures
        )
        self.salt += (("adapter", request.adapter.key),) if request.adapter else ()
        self._draft: list[int] = []  # in the step under way
        self._verifications = 0
        self._unreported: list[Token] = []
        self._spans: list[Span] = []
        self.forget_scores()

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def length(self) -> int:
        """Counting the token that is being drawn."""
        return len(self.tokens) + (self.drawing is not None)

    @property
    def can_be_planned_ahead(self) -> bool:
        """Whether its next chunk is known before the results of its last."""
        is_open = self._unscored or self._draft
        return self._is_plain and not is_open and self.request.max_new_tokens > 0

    @property
    def can_be_drafted(self) -> bool:
        """Whether a draw depends on nothing but the tokens before it and its position."""
        return self._is_plain and not (self.request.pictures or self.request.embeds)

    @property
    def first_needed(self) -> int:
        """The first position whose logits are needed: no cache hit may skip it."""
        first = self._unscored.start if self._unscored else len(self.tokens) - 1
        hidden = self._taps.hidden_from if self._taps else None
        return first if hidden is None else min(first, hidden)

    def forget_scores(self) -> None:
        """Score the prompt again, so that one set of weights scores it all and samples next."""
        if not self.new_tokens:
            start, self._scores = self.request.logprobs.prompt_start, list[Token]()
            if self.salt or self.request.embeds or self.request.hidden or self.request.wants_routes:
                self._taps = Taps(self.request)
            # The positions whose logits are still needed for that.
            self._unscored = range(0) if start is None else range(start, len(self.tokens) - 1)

    def chunk(self, end: int) -> Chunk:
        """The work of computing up to position `end`."""
        request, start, scoring, draw = self.request, self.computed, None, None
        if (unscored := self._unscored) and unscored.start < end:
            scoring = Scoring(unscored.start - start, request.prompt[unscored.start + 1 : end + 1])
        tokens = self.tokens[start:end]
        if end == self.length and request.max_new_tokens:
            draw = self._draw(end)
            if not self._is_plain:
                self._restrict(draw)
            elif self.drawing is not None:
                tokens.append(~self.drawing)
        special = self._taps.special(start, end) if self._taps else None
        first_page, self.sent_pages = self.sent_pages, len(self.pages)
        return Chunk(
            tokens,
            start,
            self.slot,
            self.pages[first_page:],
            first_page,
            self.shared,
            request.logprobs,
            scoring,
            draw,
            special,
        )

    def _draw(self, position: int) -> Draw:
        request = self.request
        banned = request.stop_ids if position < self._shortest else _NO_IDS
        return Draw(request.params, uniform(request.seed, position), self._counts, banned)

    def add_draft(self, chunk: Chunk, draft: list[int]) -> None:
        chunk.tokens += draft
        chunk.pages, self.sent_pages = self.pages[chunk.first_page :], len(self.pages)
        chunk.checks = tuple(self._draw(self.length + 1 + index) for index in range(len(draft)))
        self._draft = draft

    def _verify(self, checked: tuple[Token, ...], version: str) -> None:
        """A wrong draft's KV stays beyond `computed`, where the right token overwrites it."""
        self._verifications += 1
        draft, self._draft = self._draft, []
        for drafted, token in zip(draft, checked, strict=True):
            if self.finish or drafted != self.tokens[-1] or math.isnan(token.logprob):
                return
            self.computed += 1
            self._append(token, version)

    def _restrict(self, draw: Draw) -> None:
        if self._constraint:
            draw.mask = self._constraint.mask
        if processor := self.request.processor:
            draw.processing = Processing(processor.name, processor.params, self.tokens)

    def _follow_grammar(self, constraint: Constraint, version: str) -> None:
        """A token that the mask leaves no choice in has log-probability 0, and needs no logits.

        A run of them is appended at once, and the next step computes it as one chunk.
        """
        needs_logits = self.request.logprobs != Logprobs(self.request.logprobs.prompt_start)
        needs_logits |= bool(self._taps and self._taps.are_open)
        while self.finish is None:
            if problem := constraint.push(self.tokens[-1:]):
                self.finish = Finish("error", message=f"the grammar failed: {problem}", status=400)
            elif needs_logits or self.request.processor or (forced := constraint.forced()) is None:
                return
            else:
                self._append(Token(forced, 0.0), version)

    def absorb(self, result: Result, version: str) -> bool:
        """Take a step's result, and say whether there is something to report."""
        version = self._label or version
        if self._taps:
            self._taps.absorb(result)
        if scores := result.scores:
            self._scores += scores
            self._unscored = self._unscored[len(scores) :]
        token = result.token
        if (token and math.isnan(token.logprob)) or (
            scores and math.isnan(sum(s.logprob for s in scores))
        ):
            self.finish = _NOT_FINITE
        elif token is not None:
            self._append(token, version)
            if self._constraint:
                self._follow_grammar(self._constraint, version)
            elif result.checked:
                self._verify(result.checked, version)
        elif not self.request.max_new_tokens and self.computed == len(self.tokens):
            self.finish = Finish("length")
        return self.finish is not None or 0 < self.request.stream_interval <= len(self._unreported)

    def _append(self, token: Token, version: str) -> None:
        if not self._spans or self._spans[-1].version != version:
            self._spans.append(Span(version, self.new_tokens, self.new_tokens))
        self._spans[-1].end += 1
        self.tokens.append(token.id)
        self._unreported.append(token)
        if self._counts is not None:
            self._counts[token.id] += 1

        matched = self._stops.push(token.id) if self._stops else None
        if matched and len(self.tokens) >= self._shortest:
            self.finish = matched
        elif token.id in self.request.stop_ids:
            self.finish = Finish("stop", matched=token.id)
        elif len(self.tokens) == self.longest:
            self.finish = Finish("length")

    def report(self, current_version: str) -> Output:
        tokens, self._unreported = self._unreported, []
        is_first = len(tokens) == self.new_tokens
        return Output(
            key=self.request.key,
            tokens=tokens,
            prompt_scores=self._scores if is_first and not self._unscored else [],
            spans=[Span(span.version, span.start, span.end) for span in self._spans],
            version=self._spans[-1].version if self._spans else self._label or current_version,
            cached_tokens=self.cached_tokens or 0,
            preemptions=self.preemptions,
            finish=self.finish,
            hidden=bytes(self._taps.hidden) if self._taps and self.finish else b"",
            routes=bytes(self._taps.routes) if self._taps and self.finish else b"",
            verifications=self._verifications,
        )
