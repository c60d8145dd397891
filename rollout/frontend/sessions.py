"""Sessions: a request's prompt begins with the tokens of an earlier one.

Only tokens are kept. The prefix cache has their KV if it can, so an update needs no care here.
"""

import contextlib
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from rollout.errors import InvalidInput
from rollout.frontend.budget import OUTPUT_TOKEN_BYTES, PROMPT_TOKEN_BYTES, out_of_memory
from rollout.frontend.requests import LiveRequest, LiveRequests
from rollout.protocol.generation import GenerateCall, SessionParams

TURNS_KEPT = 64  # of each session


@dataclass
class _Session:
    timeout: float
    is_streaming: bool  # a request without `rid` then goes on from the last finished turn
    used_at: float = field(default_factory=time.monotonic)
    turns: dict[str, tuple[str | None, LiveRequest]] = field(default_factory=dict)  # with parents
    is_starting_a_turn: bool = False

    @property
    def size(self) -> int:
        return sum(
            PROMPT_TOKEN_BYTES * len(live.request.prompt)
            + OUTPUT_TOKEN_BYTES * len(live.tokens)
            + live.size
            for _, live in self.turns.values()
        )


def _is_whole(turn: LiveRequest) -> bool:
    """It has ended by itself, and not by an error, an interrupt or a client that left."""
    return turn.finish is not None and turn.finish.type != "error" and not turn.finish.message


class Sessions:
    def __init__(self, most: int, most_bytes: int, requests: LiveRequests) -> None:
        self._most = most
        self._most_bytes = most_bytes
        self._requests = requests
        self._open: dict[str, _Session] = {}

    def open(self, name: str | None, timeout: float, is_streaming: bool) -> str:
        name = name or uuid.uuid4().hex
        self._drop_expired()
        if name in self._open:
            raise InvalidInput(f"session_id: {name!r} is open already")
        if len(self._open) >= self._most:
            raise InvalidInput(f"{self._most} sessions are open (--max-sessions): close one")
        self._open[name] = _Session(timeout, is_streaming)
        return name

    def close(self, name: str) -> None:
        self._open.pop(name, None)

    def _drop_expired(self) -> None:
        now = time.monotonic()
        self._open = {key: s for key, s in self._open.items() if now - s.used_at < s.timeout}

    def _require_room(self, session: _Session) -> None:
        """One session alone always has room, since it keeps only its last turns."""
        self._drop_expired()
        total = sum(each.size for each in self._open.values())
        if total > max(self._most_bytes, session.size):
            raise out_of_memory("the open sessions")

    def _find(self, name: str) -> _Session:
        session = self._open.get(name)
        now = time.monotonic()
        if session is None or now - session.used_at >= session.timeout:
            raise InvalidInput(f"session_params.id: no session {name!r} is open")
        session.used_at = now
        return session

    @contextlib.contextmanager
    def turn(self, call: GenerateCall) -> Iterator[tuple[list[int], list[LiveRequest]]]:
        """Gives the tokens that the call goes on from, and a list to put its requests in."""
        started: list[LiveRequest] = []
        if (params := call.session) is None:
            yield [], started
            return
        self._require_room(session := self._find(params.id))
        if session.is_streaming:
            params = replace(params, rid=params.rid or self._last_turn(session, call))
        history = _history(session, params)
        session.is_starting_a_turn = True
        try:
            yield history, started
        finally:
            session.is_starting_a_turn = False
        # In a streaming session, a negative offset samples on the side.
        if not (session.is_streaming and (params.offset or 0) < 0):
            _record(session, params, started)

    def _last_turn(self, session: _Session, call: GenerateCall) -> str | None:
        if sum(each.params.n for each in call.prompts) > 1:
            raise InvalidInput("session_params: a streaming session takes one sample at a time")
        if session.is_starting_a_turn or any(
            x in self._requests for _, x in session.turns.values()
        ):
            raise InvalidInput("session_params: this streaming session has a request under way")
        session.turns = {name: x for name, x in session.turns.items() if _is_whole(x[1])}
        return next(reversed(session.turns), None)


def _history(session: _Session, params: SessionParams) -> list[int]:
    if params.rid is None:
        return []
    if params.rid not in session.turns or (earlier := session.turns[params.rid][1]).finish is None:
        raise InvalidInput(
            f"session_params.rid: the session has no finished request {params.rid!r}"
        )
    output = [] if params.drop_previous_output else [token.id for token in earlier.tokens]
    return (earlier.request.prompt + output)[: params.offset or None]


def _record(session: _Session, params: SessionParams, requests: list[LiveRequest]) -> None:
    gone = {params.rid} if params.replace else set()
    for name, (parent, _) in list(session.turns.items()):  # parents come first
        if parent in gone:
            gone.add(name)
            del session.turns[name]
    for live in requests:
        if session.is_streaming:  # an earlier turn with this id keeps its place, in case this fails
            turns = session.turns.items()
            session.turns = {uuid.uuid4().hex if k == live.name else k: x for k, x in turns}
        session.turns[live.name] = params.rid, live
    for name in list(session.turns)[:-TURNS_KEPT]:
        del session.turns[name]
