"""Sessions: a request's prompt begins with the tokens of an earlier one.

Only tokens are kept. The prefix cache has their KV if it can, so an update needs no care here.
"""

import time
import uuid
from dataclasses import dataclass, field

from rollout.errors import InvalidInput
from rollout.frontend.requests import LiveRequest
from rollout.protocol.generation import SessionParams

TURNS_KEPT = 64  # of each session


@dataclass
class _Session:
    timeout: float
    used_at: float = field(default_factory=time.monotonic)
    turns: dict[str, tuple[str | None, LiveRequest]] = field(default_factory=dict)  # with parents


class Sessions:
    def __init__(self, most: int) -> None:
        self._most = most
        self._open: dict[str, _Session] = {}

    def open(self, name: str | None, timeout: float) -> str:
        now = time.monotonic()
        name = name or uuid.uuid4().hex
        self._open = {key: s for key, s in self._open.items() if now - s.used_at < s.timeout}
        if name in self._open:
            raise InvalidInput(f"session_id: {name!r} is open already")
        if len(self._open) >= self._most:
            raise InvalidInput(f"{self._most} sessions are open (--max-sessions): close one")
        self._open[name] = _Session(timeout)
        return name

    def close(self, name: str) -> None:
        self._open.pop(name, None)

    def _find(self, name: str) -> _Session:
        session = self._open.get(name)
        now = time.monotonic()
        if session is None or now - session.used_at >= session.timeout:
            raise InvalidInput(f"session_params.id: no session {name!r} is open")
        session.used_at = now
        return session

    def history(self, params: SessionParams) -> list[int]:
        turns = self._find(params.id).turns
        if params.rid is None:
            return []
        if params.rid not in turns or (earlier := turns[params.rid][1]).finish is None:
            raise InvalidInput(
                f"session_params.rid: the session has no finished request {params.rid!r}"
            )
        output = [] if params.drop_previous_output else [token.id for token in earlier.tokens]
        return (earlier.request.prompt + output)[: params.offset or None]

    def record(self, params: SessionParams, requests: list[LiveRequest]) -> None:
        if (session := self._open.get(params.id)) is None:
            return
        gone = {params.rid} if params.replace else set()
        for name, (parent, _) in list(session.turns.items()):  # parents come first
            if parent in gone:
                gone.add(name)
                del session.turns[name]
        session.turns |= {live.name: (params.rid, live) for live in requests}
        for name in list(session.turns)[:-TURNS_KEPT]:
            del session.turns[name]
