"""A request inside the engine: its tokens, how many are computed, and when it ends."""

import math
from collections import Counter

from rollout.detokenizer import Vocabulary
from rollout.engine.plan import Chunk, Draw, Result, Scoring
from rollout.messages import Finish, Output, Request, Span, Token
from rollout.sampling import as_list, uniform
from rollout.stops import StopMatcher

_NOT_FINITE = Finish("error", message="the logits are not finite: check the weights and penalties")


class Sequence:
    def __init__(self, request: Request, vocabulary: Vocabulary | None = None) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.finish: Finish | None = None

        # The scheduler's part.
        self.computed = 0  # leading tokens that have been through the model
        self.pages: list[int] = []
        self.published = 0  # leading pages that are in the prefix cache
        self.shared = 0  # leading tokens whose pages another sequence wrote
        self.epoch = -1  # the prefix cache's, at admission
        self.cached_tokens: int | None = None  # the first admission's head start
        self.preemptions = 0
        self.drawing: int | None = None  # its row in a step that is launched but not collected

        params, earlier = request.params, request.prompt[self._own_start :]
        self._counts = Counter(earlier) if params.penalises else None
        self._stops = None
        if vocabulary is not None and (as_list(params.stop) or as_list(params.stop_regex)):
            self._stops = StopMatcher(vocabulary, params, earlier)
        self._scores: list[Token] = []
        self._unreported: list[Token] = []
        self._spans: list[Span] = []

    @property
    def _own_start(self) -> int:
        """Where this sample's output begins, counting what it made before it was resumed."""
        return len(self.request.prompt) - self.request.resumed_tokens

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def length(self) -> int:
        """Counting the token that is being drawn."""
        return len(self.tokens) + (self.drawing is not None)

    @property
    def is_drawing_its_last(self) -> bool:
        return self.drawing is not None and self.new_tokens + 1 == self.request.max_new_tokens

    @property
    def can_be_planned_ahead(self) -> bool:
        """Whether its next chunk is known before the results of its last."""
        return self._counts is None and bool(self.request.max_new_tokens) and not self._unscored

    def _is_too_short(self, length: int) -> bool:
        return length - self._own_start < self.request.params.min_new_tokens

    @property
    def _unscored(self) -> range:
        """The positions whose logits are still needed to score the prompt."""
        start = self.request.logprobs.prompt_start
        if start is None:
            return range(0)
        return range(start + len(self._scores), len(self.request.prompt) - 1)

    @property
    def first_needed(self) -> int:
        """The first position whose logits are needed: no cache hit may skip it."""
        return self._unscored.start if self._unscored else len(self.tokens) - 1

    def forget_scores(self) -> None:
        """Score the prompt again, so that one set of weights scores it all and samples next."""
        if not self.new_tokens:
            self._scores.clear()

    def chunk(self, end: int) -> Chunk:
        """The work of computing up to position `end`."""
        request, scoring, draw = self.request, None, None
        if (unscored := self._unscored) and unscored.start < end:
            targets = request.prompt[unscored.start + 1 : end + 1]
            scoring = Scoring(unscored.start - self.computed, targets)
        if end == self.length and request.max_new_tokens:
            banned = request.stop_ids if self._is_too_short(end) else frozenset()
            draw = Draw(request.params, uniform(request.seed, end), self._counts, banned)
        tokens = self.tokens[self.computed : end]
        if self.drawing is not None and end == self.length:
            tokens.append(~self.drawing)
        return Chunk(
            tokens, self.computed, self.pages, self.shared, request.logprobs, scoring, draw
        )

    def absorb(self, result: Result, version: str) -> None:
        self._scores += result.scores
        token = result.token
        if any(math.isnan(each.logprob) for each in (*result.scores, token) if each):
            self.finish = _NOT_FINITE
        elif token is not None:
            self._append(token, version)
            self.finish = self._stop_after(token.id)
        elif not self.request.max_new_tokens and self.computed == len(self.tokens):
            self.finish = Finish("length")

    def _append(self, token: Token, version: str) -> None:
        if not self._spans or self._spans[-1].version != version:
            self._spans.append(Span(version, self.new_tokens, self.new_tokens))
        self._spans[-1].end += 1
        self.tokens.append(token.id)
        self._unreported.append(token)
        if self._counts is not None:
            self._counts[token.id] += 1

    def _stop_after(self, token: int) -> Finish | None:
        matched = self._stops.push(token) if self._stops else None
        if matched and not self._is_too_short(len(self.tokens)):
            return matched
        if token in self.request.stop_ids:
            return Finish("stop", matched=token)
        return Finish("length") if self.new_tokens == self.request.max_new_tokens else None

    @property
    def has_news(self) -> bool:
        return self.finish is not None or 0 < self.request.stream_interval <= len(self._unreported)

    def report(self, current_version: str) -> Output:
        tokens, self._unreported = self._unreported, []
        is_first = len(tokens) == self.new_tokens
        return Output(
            key=self.request.key,
            tokens=tokens,
            prompt_scores=self._scores if is_first and not self._unscored else [],
            spans=[Span(span.version, span.start, span.end) for span in self._spans],
            version=self._spans[-1].version if self._spans else current_version,
            cached_tokens=self.cached_tokens or 0,
            preemptions=self.preemptions,
            finish=self.finish,
        )
