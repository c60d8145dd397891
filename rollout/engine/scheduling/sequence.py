"""A request inside the engine: its tokens, how many of them are computed, and when it ends.

All that only some requests ask for is a `Feature`, in a file of its own in `features/`. A sequence
knows its features by the few methods below, so a plain request pays for none of them.
"""

import math

from msgspec.structs import replace

from rollout.engine.scheduling.plan import Chunk, ChunkResult, SamplingTask
from rollout.engine.scheduling.tokens import Tokens
from rollout.protocol.messages import Finish, Output, Request, Span, Token

NOT_FINITE = Finish(
    "error", message="the logits are not finite: see the weights, or the request's processor"
)
# These can be large, and every step's plan would carry them to the other ranks for every row.
_NOT_FOR_THE_SAMPLER = dict.fromkeys(
    ("logit_bias", "stop", "stop_regex", "stop_token_ids", "json_schema", "regex", "ebnf")
)


class Feature:
    salt: tuple[object, ...] = ()  # what it makes the KV depend on, besides the tokens
    can_cache = True  # whether the sequence's pages may go into the prefix cache, or come from it
    can_draft = True
    can_plan_ahead = True  # whether it can plan a chunk before the previous result is in
    first_needed: int | None = None  # the first position that no cache hit may skip

    def add_to(self, chunk: Chunk) -> None:
        """Set this feature's fields in a chunk that is being planned."""

    def on_token(self, token: int) -> Finish | None:
        """See a new output token, and perhaps end the sequence there."""

    def absorb(self, sequence: "Sequence", result: ChunkResult) -> None:
        """Take a chunk's result. The sequence has appended the first sampled token already."""

    def report(self, output: Output, is_first: bool) -> None:
        """Set this feature's fields in an output."""

    def restart(self) -> None:
        """The weights have changed before the first token, so the prompt is computed again."""


class Sequence:
    def __init__(self, request: Request, features: list[Feature], group: int = 0) -> None:
        self.group = group  # the same for all samples of a prompt
        self.request = request
        self.features = features
        self.tokens = Tokens(request.prompt)
        self.max_length = len(request.prompt) + request.max_new_tokens
        self.finish: Finish | None = None
        self.salt = tuple(part for feature in features for part in feature.salt)
        self.can_cache = all(feature.can_cache for feature in features)

        # The scheduler owns these fields.
        self.computed = 0  # leading tokens that have been through the model
        self.slot = -1  # its row in the runner's page table, while it runs
        self.is_planned = False  # it has had a chunk in that slot
        self.pages: list[int] = []
        self.sent_pages = 0  # leading pages already sent to the runner's page table
        self.published = 0  # leading pages that are in the prefix cache
        self.shared = 0  # leading tokens whose pages another sequence wrote
        self.to_copy: int | None = None  # a sibling's partial page, held until it is copied
        self.is_gathered = False  # its group has been brought together in the queue
        self.is_publishing = False  # false once its KV is from older weights
        self.has_old_kv = False  # the weights have changed since its admission
        self.waits_a_step = False  # it needs KV that the admitting step has yet to write
        self.cached_tokens: int | None = None  # the first admission's head start
        self.preemptions = 0
        self.pending_row: int | None = None  # its token's row in a step that is not yet collected

        params = replace(request.params, **_NOT_FOR_THE_SAMPLER)
        # A resumed sample's output began before the end of this request's prompt.
        own_start = len(request.prompt) - request.resumed_tokens
        self._min_length = own_start + params.min_new_tokens
        self._sampling = SamplingTask(params, request.seed)
        if params.min_new_tokens:
            self._sampling = SamplingTask(params, request.seed, request.stop_ids, self._min_length)
        self._adapter_version = request.adapter.version if request.adapter else None
        self._version = ""  # of the weights that sampled the tokens being absorbed
        self._unreported: list[Token] = []
        self._spans: list[Span] = []
        self._old_kv_tokens: list[int] = []

    @property
    def new_tokens(self) -> int:
        return len(self.tokens.output)

    @property
    def length(self) -> int:
        """The number of tokens, with one that is still being sampled."""
        return self.tokens.count + (self.pending_row is not None)

    @property
    def can_plan_ahead(self) -> bool:
        if self.features and not all(feature.can_plan_ahead for feature in self.features):
            return False
        return self.request.max_new_tokens > 0

    @property
    def first_needed(self) -> int:
        """The first position that no cache hit may skip, since its result is needed."""
        needed = [each.first_needed for each in self.features if each.first_needed is not None]
        return min([*needed, self.tokens.count - 1])

    def restart(self) -> None:
        """Drop what was reported of the prompt, so that new weights compute all of it again."""
        if not self.new_tokens:
            for feature in self.features:
                feature.restart()

    def plan_chunk(self, end: int) -> Chunk:
        """The work of computing up to position `end`, which counts as computed from now on."""
        request = self.request
        start = self.computed
        pending_row = self.pending_row
        tokens = self.tokens.between(start, end) if pending_row is None else [0]
        samples = end >= self.tokens.count and request.max_new_tokens
        first_page = self.sent_pages
        chunk = Chunk(
            tokens,
            start,
            self.slot,
            self.pages[first_page:],
            first_page,
            self.shared,
            request.logprobs,
            self._sampling if samples else None,
            pending_row,
            not self.is_planned,
        )
        self.is_planned = True
        self.computed = end
        self.sent_pages = len(self.pages)
        for feature in self.features:
            feature.add_to(chunk)
        return chunk

    def absorb(self, result: ChunkResult, version: str) -> bool:
        """Take a chunk's result, and say whether there is something to report."""
        self._version = self._adapter_version or version
        if result.sampled:
            self.append(result.sampled[0])
        elif not self.request.max_new_tokens and self.computed == self.tokens.count:
            self.finish = Finish("length")
        for feature in self.features:
            feature.absorb(self, result)
        return self.finish is not None or 0 < self.request.stream_interval <= len(self._unreported)

    def append(self, token: Token) -> None:
        if math.isnan(token.logprob):
            self.finish = NOT_FINITE
            return
        if not self._spans or self._spans[-1].version != self._version:
            self._spans.append(Span(self._version, self.new_tokens, self.new_tokens))
        self._spans[-1].end += 1
        if self.has_old_kv and self.request.logprobs.replay:
            self._old_kv_tokens.append(self.new_tokens)
        self.tokens.append(token.id)
        self._unreported.append(token)

        stop = None
        for feature in self.features:
            stop = feature.on_token(token.id) or stop
        if stop and self.tokens.count >= self._min_length:
            self.finish = stop
        elif token.id in self.request.stop_ids:
            self.finish = Finish("stop", matched=token.id)
        elif self.tokens.count == self.max_length:
            self.finish = Finish("length")

    def report(self, current_version: str) -> Output:
        tokens = self._unreported
        self._unreported = []
        version = self._adapter_version or current_version
        output = Output(
            key=self.request.key,
            tokens=tokens,
            spans=[Span(span.version, span.start, span.end) for span in self._spans],
            version=self._spans[-1].version if self._spans else version,
            cached_tokens=self.cached_tokens or 0,
            preemptions=self.preemptions,
            finish=self.finish,
            old_kv_tokens=self._old_kv_tokens[:],
        )
        for feature in self.features:
            feature.report(output, is_first=len(tokens) == self.new_tokens)
        return output
