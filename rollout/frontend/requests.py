"""Requests that the engine is working on, and the callers who wait for them."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator

from msgspec.structs import replace

from rollout.errors import InvalidInput, Overloaded, RolloutError, error_for
from rollout.frontend import budget
from rollout.frontend.reply_size import ReplyMeter, SampleSize
from rollout.protocol.commands import Abort, Submit
from rollout.protocol.messages import Finish, Output, Request, Token
from rollout.protocol.sampling import as_list


class LiveRequest:
    """A request, and the output that the engine has reported for it so far."""

    latest: Output  # there is one by the time that a caller sees this request

    def __init__(
        self, request: Request, name: str | None = None, caller_id: str | None = None
    ) -> None:
        """`caller_id` is the id as the caller gave it. Several samples number theirs from it."""
        self.request = request
        self.name = name or uuid.uuid4().hex
        self.caller_id = caller_id
        self.tokens: list[Token] = []
        self.prompt_scores: list[Token] = []
        self.finish: Finish | None = None
        self.began = time.monotonic()
        self.size = 0  # the estimated bytes of its reply, if there is a limit on them
        self._metering: tuple[ReplyMeter, SampleSize] | None = None
        self._stream_interval = request.stream_interval  # as the caller gave it
        self._noted_tokens = 0

    def limit_reply(self, meter: ReplyMeter, size: SampleSize) -> None:
        self._metering = meter, size
        self.size = size.fixed
        if meter.interval and not 0 < self._stream_interval <= meter.interval:
            self.request = replace(self.request, stream_interval=meter.interval)

    def take_news(self) -> bool:
        """Whether the caller wants the latest output, which may have come only for the meter."""
        if self.finish or 0 < self._stream_interval <= len(self.tokens) - self._noted_tokens:
            self._noted_tokens = len(self.tokens)
            return True
        return False

    def absorb(self, output: Output) -> InvalidInput | None:
        """Returns an error if the call's reply is now too large."""
        self.tokens += output.tokens
        self.prompt_scores += output.prompt_scores
        self.latest = output
        self.finish = output.finish
        if self._metering is None:
            return None
        meter, size = self._metering
        self.size += (added := size.of(output))
        return meter.add(added, size.growth_cause)


def _shared_bytes(request: Request) -> int:
    """The memory of what a prompt's samples share. The engine has a copy for each prompt."""
    params = request.params
    values = len(request.prompt) + len(params.logit_bias or ()) + len(request.stop_ids)
    texts = [*as_list(params.stop), *as_list(params.stop_regex)]
    texts += [request.grammar.text] * 2 if request.grammar else []
    return budget.PROMPT_TOKEN_BYTES * values + sum(map(len, texts))


def queued_bytes(requests: list[LiveRequest]) -> int:
    """The memory that a call's prompts take, with the part of its reply that is certain."""
    one_of_each_prompt = {id(live.request.prompt): live.request for live in requests}
    own = (budget.SAMPLE_PROMPT_TOKEN_BYTES * len(x.request.prompt) + x.size for x in requests)
    return sum(map(_shared_bytes, one_of_each_prompt.values())) + sum(own)


class Submission:
    """The requests of one call."""

    def __init__(self, requests: list[LiveRequest], claim: budget.Claim | None) -> None:
        self._claim = claim
        self.requests = requests
        self._unfinished = len(requests)
        self._changed: dict[LiveRequest, None] = {}
        self._error: RolloutError | None = None
        self._wake = asyncio.Event()

    def absorb(self, live: LiveRequest, output: Output) -> RolloutError | None:
        """Returns an error if the reply has outgrown its own limit, or the memory of all calls."""
        before = live.size
        if (error := live.absorb(output)) or self._claim is None:
            return error
        tokens = len(output.tokens) + len(output.prompt_scores)
        try:
            self._claim.grow(live.size - before + budget.OUTPUT_TOKEN_BYTES * tokens)
        except Overloaded as refusal:
            return refusal
        return None

    def note(self, request: LiveRequest) -> None:
        self._changed[request] = None
        self._unfinished -= request.finish is not None
        if request.finish and request.finish.type == "error":
            self._error = error_for(request.finish.status, request.finish.message)
        self._wake.set()

    def fail(self, error: RolloutError) -> None:
        self._error = error
        self._wake.set()

    async def changes(self) -> AsyncIterator[LiveRequest]:
        """Each request that has news, until all have ended. A slow reader gets news merged."""
        while self._changed or self._unfinished:
            if self._error:
                raise self._error
            if self._changed:
                del self._changed[request := next(iter(self._changed))]
                yield request
            else:
                self._wake.clear()
                await self._wake.wait()


class LiveRequests:
    """All unfinished requests. It passes each output on to the submission that waits for it."""

    def __init__(
        self, send: Callable[[Submit | Abort], None], on_finish: Callable[[LiveRequest], None]
    ) -> None:
        self._send = send
        self._on_finish = on_finish
        self._by_key: dict[int, tuple[LiveRequest, Submission]] = {}
        self._names: set[str] = set()

    def __len__(self) -> int:
        return len(self._by_key)

    def __iter__(self) -> Iterator[Request]:
        return (live.request for live, _ in self._by_key.values())

    def __contains__(self, live: LiveRequest) -> bool:
        return live.request.key in self._by_key

    def submit(self, requests: list[LiveRequest], claim: budget.Claim | None) -> Submission:
        """Start all of the requests or none. The caller must `abandon` what it does not await."""
        names: set[str] = set()
        for live in requests:
            if live.name in self._names or live.name in names:
                raise InvalidInput(f"rid: Duplicate request ID {live.name!r}")
            names.add(live.name)
        self._send(Submit.of([live.request for live in requests]))
        submission = Submission(requests, claim)
        self._names |= names
        self._by_key.update((live.request.key, (live, submission)) for live in requests)
        return submission

    def keys(self, name: str | None = None, is_prefix: bool = False) -> list[int]:
        """The requests under an id, or all."""
        return [
            key
            for key, (live, _) in self._by_key.items()
            if name is None
            or name in (live.name, live.caller_id)
            or (is_prefix and name and live.name.startswith(name))
        ]

    def adapters(self) -> set[int]:
        return {ref.key for live, _ in self._by_key.values() if (ref := live.request.adapter)}

    def abandon(self, submission: Submission) -> None:
        """Nobody waits any more: stop what is still running, and free its ids now."""
        keys = [live.request.key for live in submission.requests]
        if keys := [key for key in keys if key in self._by_key]:
            for key in keys:
                self._forget(key)
            self._send(Abort(keys))

    def absorb(self, output: Output) -> None:
        if found := self._by_key.get(output.key):
            live, submission = found
            error = submission.absorb(live, output)
            if output.finish:
                self._forget(output.key)
                self._on_finish(live)
            if error or live.take_news():
                submission.note(live)
            if error:
                submission.fail(error)
                self.abandon(submission)  # at once, since a slow reader would let it grow on

    def fail_all(self, error: RolloutError) -> None:
        for key in list(self._by_key):
            self._by_key[key][1].fail(error)
            self._forget(key)

    def _forget(self, key: int) -> None:
        self._names.remove(self._by_key.pop(key)[0].name)
