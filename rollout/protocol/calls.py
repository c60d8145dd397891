"""How commands travel between processes: a call goes out, and a later report has its answer."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from msgspec import Struct, msgpack

from rollout.errors import error_for
from rollout.protocol import rank_commands, weight_commands  # noqa: F401 (they define commands)
from rollout.protocol.commands import Command
from rollout.protocol.messages import Output, Status

if TYPE_CHECKING:
    AnyCommand = Command
else:  # msgspec tells the members of a union apart by their tags, but not a class's subclasses
    _KINDS = Command.__subclasses__() + weight_commands.WeightCommand.__subclasses__()
    AnyCommand = functools.reduce(operator.or_, _KINDS)


class Call(Struct):
    id: int | None  # None: no answer is wanted
    command: AnyCommand


class Answer(Struct):
    id: int
    value: Any = None
    error: tuple[int, str] | None = None  # HTTP status and message


class Report(Struct):
    """All that the engine says. One with a status also shows that the step loop is alive."""

    outputs: list[Output]
    answers: list[Answer]
    status: Status | None


class UnansweredCalls:
    """The caller's side of a channel. Its futures may be those of asyncio or those of threads."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._futures: dict[int, Any] = {}

    def encode(self, command: Command, answer: Any = None) -> bytes:
        """The call to send. If `answer` is a future, it will get the result."""
        if answer is None:
            return msgpack.encode(Call(None, command))
        self._futures[number := next(self._ids)] = answer
        return msgpack.encode(Call(number, command))

    def resolve(self, answers: Iterable[Answer]) -> None:
        for answer in answers:
            if (future := self._futures.pop(answer.id)).cancelled():
                continue
            if answer.error:
                future.set_exception(error_for(*answer.error))
            else:
                future.set_result(answer.value)

    def fail(self, status: int, message: str) -> None:
        self.resolve([Answer(number, error=(status, message)) for number in self._futures])
