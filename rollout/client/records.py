"""What a client knows of one server, and the states that a server moves through.

Only the `Monitor` writes a record.
"""

import enum
import time
from dataclasses import dataclass, field

from rollout.client.connection import Connection


@dataclass(frozen=True)
class HeldWeights:
    version: str
    checksum: str
    adapter: str | None = None  # the name of the default LoRA adapter

    def is_later_than(self, other: "HeldWeights") -> bool:
        new, old = self.version, other.version
        return new.isdecimal() and old.isdecimal() and int(new) > int(old)


class ServerState(enum.Enum):
    UNREACHABLE = "unreachable"  # it has not answered yet, has failed a call, or is draining
    UNCHECKED = "unchecked"  # it answers, and its weights have yet to be compared
    BEHIND = "behind"  # it holds other weights than those last pushed
    CURRENT = "current"  # the only state in which it gets requests
    REMOVED = "removed"


class ServerEvent(enum.Enum):
    FAILED = enum.auto()
    ANSWERED = enum.auto()
    RESTARTED = enum.auto()
    MATCHED = enum.auto()  # its weights are the expected ones
    DIFFERED = enum.auto()


_WHILE_IT_ANSWERS = {
    ServerEvent.FAILED: ServerState.UNREACHABLE,
    ServerEvent.RESTARTED: ServerState.UNCHECKED,
    ServerEvent.MATCHED: ServerState.CURRENT,
    ServerEvent.DIFFERED: ServerState.BEHIND,
}
# An event that a state does not list leaves it as it is.
TRANSITIONS: dict[ServerState, dict[ServerEvent, ServerState]] = {
    ServerState.UNREACHABLE: {ServerEvent.ANSWERED: ServerState.UNCHECKED},
    ServerState.UNCHECKED: _WHILE_IT_ANSWERS,
    ServerState.BEHIND: _WHILE_IT_ANSWERS,
    ServerState.CURRENT: _WHILE_IT_ANSWERS,
    ServerState.REMOVED: {},
}


@dataclass(eq=False)
class ServerRecord:
    connection: Connection
    was_added: bool = False  # in mid-run, so its version cannot be compared with ours
    state: ServerState = ServerState.UNREACHABLE
    problem: str = "it has not answered yet"  # why it is not current
    id: str | None = None  # of the process that last answered
    held: HeldWeights | None = None  # what that process held when it was last asked
    answered_at: float = field(default_factory=time.monotonic)

    @property
    def url(self) -> str:
        return self.connection.url

    @property
    def is_current(self) -> bool:
        return self.state is ServerState.CURRENT
