"""What a dialect of chat has to provide."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from rollout.dialects.chat.call import ChatCall
from rollout.dialects.chat.reading import Delta
from rollout.errors import InvalidInput, RolloutError
from rollout.protocol.generation import ShownToken
from rollout.protocol.validation import ContextFull
from rollout.text.parsers.calls import ToolCall

Fields = dict[str, Any]


@dataclass(frozen=True)
class Usage:
    prompt: int
    output: int
    cached: int
    stop: str | None = None  # the stop string that ended the output
    # At an episode's address, for the dialects that can show them:
    prompt_ids: Sequence[int] = ()
    tokens: Sequence[ShownToken] = ()


def words_of(error: RolloutError) -> str:
    return error.as_agents_know_it if isinstance(error, ContextFull) else str(error)


class Dialect(ABC):
    """An instance answers one call. Its whole reply is what its stream's events add up to."""

    ID_PREFIX: ClassVar[str]

    def __init__(self, fields: Fields) -> None:
        self.id = self.ID_PREFIX + secrets.token_hex(12)
        self._fields = fields

    @abstractmethod
    def read_call(self) -> ChatCall: ...

    @abstractmethod
    def events(self, delta: Delta, usage: Usage) -> Iterator[Fields]: ...

    @abstractmethod
    def whole(self) -> Fields:
        """Return the whole reply, once `events` has had the last delta."""

    @staticmethod
    def error(error: RolloutError) -> Fields:
        """Return an error's body, in OpenAI's form unless overridden."""
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        code = "context_length_exceeded" if isinstance(error, ContextFull) else None
        return {"error": {"message": words_of(error), "type": kind, "param": None, "code": code}}


@dataclass
class ReplyBlock:
    kind: Literal["reasoning", "text", "call"]
    call: ToolCall
    text: str = ""  # for a call, its arguments


class BlockDialect(Dialect):
    """A reply is a list of blocks, of which a stream opens, fills and closes one at a time."""

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        self._blocks: list[ReplyBlock] = []
        self._finish: str | None = None
        self._usage: Usage | None = None

    @abstractmethod
    def _began(self) -> Iterator[Fields]: ...

    @abstractmethod
    def _opened(self, index: int) -> Iterator[Fields]: ...

    @abstractmethod
    def _grew(self, index: int, text: str) -> Iterator[Fields]: ...

    @abstractmethod
    def _closed(self, index: int) -> Iterator[Fields]: ...

    @abstractmethod
    def _ended(self) -> Iterator[Fields]: ...

    def _add(self, block: ReplyBlock, text: str) -> Iterator[Fields]:
        blocks = self._blocks
        if not blocks or blocks[-1].kind != block.kind or block.kind == "call":
            yield from self._closed(len(blocks) - 1) if blocks else ()
            blocks.append(block)
            yield from self._opened(len(blocks) - 1)
        blocks[-1].text += text
        yield from self._grew(len(blocks) - 1, text)

    def events(self, delta: Delta, usage: Usage) -> Iterator[Fields]:
        is_first, self._usage = self._usage is None, usage
        yield from self._began() if is_first else ()
        no_call = ToolCall("", "")
        yield from (
            self._add(ReplyBlock("reasoning", no_call), delta.reasoning) if delta.reasoning else ()
        )
        # Even an empty reply has a block, so that it stands in the history that comes back.
        is_empty = not delta.calls and all(each.kind == "reasoning" for each in self._blocks)
        if delta.content or (delta.finish and is_empty):
            yield from self._add(ReplyBlock("text", no_call), delta.content)
        for call in delta.calls:
            yield from self._add(ReplyBlock("call", call), call.arguments)
        if delta.finish:
            self._finish = delta.finish
            yield from self._closed(len(self._blocks) - 1)
            yield from self._ended()


def given(**fields: Any) -> Fields:
    """Return the fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def image_part(url: str) -> Fields:
    return {"type": "image_url", "image_url": {"url": url}}


def function_tool(name: str, description: str | None, parameters: Fields | None) -> Fields:
    if not name:
        raise InvalidInput("tools: each needs a name")
    function = given(name=name, description=description, parameters=parameters)
    return {"type": "function", "function": function}


def unsupported_kind(field: str, kind: Any, instead: str) -> InvalidInput:
    return InvalidInput(f"{field}: the type {kind!r:.80} is not supported, only {instead}")
