"""Recognise an earlier reply in the history that an agent sends back, and make rows of the calls.

Clients reorder keys, add nulls, serialise arguments again, split content into parts and leave
reasoning out. A message's key is the same under all of these, and the keys form a trie.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from rollout.data.prompts import Messages
from rollout.data.sample import Sample
from rollout.protocol.generation import Chat

Message = dict[str, Any]


@dataclass(eq=False)
class Turn:
    """A call whose reply was sent."""

    reply_id: str
    message: Message  # the reply
    earlier: "Turn | None"  # the reply that its history continues
    reply: Sample  # whose `prompt_ids` are only those that follow `earlier`
    reward: float | None = None
    is_continued: bool = False

    def ids(self) -> list[int]:
        chain = [self]
        while earlier := chain[-1].earlier:
            chain.append(earlier)
        ids = []
        for turn in reversed(chain):
            ids += turn.reply.prompt_ids + turn.reply.output_ids
        return ids


def _plain(value: Any) -> Any:
    """Without nulls, and with 1.0 as 1, as JavaScript writes it."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _key(*parts: Any) -> str:
    return json.dumps(_plain(list(parts)), sort_keys=True)


def _call(call: Message) -> list[Any]:
    function = call.get("function")
    function = function if isinstance(function, dict) else call
    arguments: Any = function.get("arguments") or {}
    with contextlib.suppress(TypeError, ValueError):
        arguments = json.loads(arguments)
    return [function.get("name"), arguments]


def text_of(message: Message, separator: str = "") -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else separator.join(x["text"] for x in content)


def _key_of(message: Message) -> str:
    if message["role"] == "assistant":
        return _key(text_of(message).strip(), list(map(_call, message.get("tool_calls", ()))))
    return _key(message | {"content": text_of(message, " ")})


def _reasoning(message: Message) -> str:
    return str(message.get("reasoning_content") or message.get("reasoning") or "").strip()


def _call_ids(message: Message) -> list[Any]:
    return [call.get("id") for call in message.get("tool_calls", ())]


@dataclass
class _HistoryNode:
    children: dict[str, "_HistoryNode"] = field(default_factory=dict)
    turns: list[Turn] = field(default_factory=list)  # whose replies read alike

    def child(self, key: str) -> "_HistoryNode":
        return self.children.get(key) or self.children.setdefault(key, _HistoryNode())

    def turn_for(self, message: Message) -> Turn | None:
        """Of equal texts, the one with the same ids of calls, or else one that has not gone on."""
        reasoning, ids = _reasoning(message), _call_ids(message)
        fitting = [each for each in self.turns if reasoning in ("", _reasoning(each.message))]
        return min(
            reversed(fitting),
            key=lambda turn: (_call_ids(turn.message) != ids, turn.is_continued),
            default=None,
        )


@dataclass(frozen=True)
class Match:
    earlier: Turn | None  # the last reply that was recognised
    new: Messages  # those after it
    end: _HistoryNode


class History:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self._root = _HistoryNode()

    def match(self, chat: Chat) -> Match:
        """`chat` has checked messages. If the last is to be continued, it is no whole one yet."""
        node = self._root.child(_key(chat.tools, chat.variables))
        earlier, start = None, 0
        whole = chat.messages[: len(chat.messages) - (chat.ending == "continued")]
        for number, message in enumerate(whole, 1):
            node = node.child(_key_of(message))
            if turn := node.turn_for(message):
                earlier, start = (turn, number) if number < len(whole) else (earlier, start)
            elif reasoning := _reasoning(message):  # it was edited, so this is another history
                node = node.child(_key(reasoning))
        for begun in chat.messages[len(whole) :]:
            turn = node.child(_key_of(begun)).turn_for(begun)
            if turn and turn.reply.finish_reason == "length":  # its own ids can go on
                return Match(turn, [], node)
        return Match(earlier, chat.messages[start:], node)

    def record(self, match: Match, turn: Turn) -> None:
        match.end.child(_key_of(turn.message)).turns.append(turn)
        self.turns.append(turn)
        if turn.earlier:
            turn.earlier.is_continued = True

    def rows(self) -> Iterator[tuple[Sample, float | None]]:
        """Each with its own reward, if it has one. The last reply's row is the last.

        A turn joins the row that its earlier turn ends, unless that one was rewarded. Any other
        begins a row, whose prompt holds all before it. So each sampled token is in one loss mask.
        """
        by_last: dict[Turn | None, list[Turn]] = {}
        for turn in self.turns:
            may_join = turn.earlier and turn.earlier.reward is None
            by_last[turn] = [*(by_last.pop(turn.earlier, []) if may_join else ()), turn]
        for turns in by_last.values():
            yield _as_row(turns), turns[-1].reward


def _as_row(turns: list[Turn]) -> Sample:
    first = turns[0]
    ids, logprobs, versions = list[int](), list[float](), list[str | None]()
    for turn in turns:
        between = [] if turn is first else turn.reply.prompt_ids
        ids += between + turn.reply.output_ids
        logprobs += [0.0] * len(between) + turn.reply.logprobs
        versions += [None] * len(between) + turn.reply.versions
    return replace(
        turns[-1].reply,
        prompt_ids=(first.earlier.ids() if first.earlier else []) + first.reply.prompt_ids,
        output_ids=ids,
        logprobs=logprobs,
        versions=versions,
        sampling_seed=first.reply.sampling_seed,
        cached_tokens=sum(turn.reply.cached_tokens for turn in turns),
        loss_mask=[int(each is not None) for each in versions] if turns[1:] else None,
    )
