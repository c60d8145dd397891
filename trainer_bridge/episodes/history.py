"""Recognise an earlier reply in the history that an agent sends back.

Clients reorder keys, add nulls, serialise arguments again, split content into parts and leave
reasoning out. A message's key is the same under all of these, and the keys form a trie.
"""

import contextlib
import json
from dataclasses import dataclass, field
from typing import Any

from rollout.data.prompts import Messages
from rollout.protocol.generation import Chat
from trainer_bridge.episodes.trace import Turn

Message = dict[str, Any]


@dataclass(eq=False)
class _SentReply:
    turn: Turn
    message: Message
    is_continued: bool = False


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
    if isinstance(content, str):
        return content
    return separator.join(x["text"] if "text" in x else x["image_url"]["url"] for x in content)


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
    replies: list[_SentReply] = field(default_factory=list)  # that all read alike

    def child(self, key: str) -> "_HistoryNode":
        return self.children.get(key) or self.children.setdefault(key, _HistoryNode())

    def reply_for(self, message: Message) -> _SentReply | None:
        """Among equal texts, prefer one with the same call ids, and then one not yet continued."""
        reasoning, ids = _reasoning(message), _call_ids(message)
        fitting = [each for each in self.replies if reasoning in ("", _reasoning(each.message))]
        return min(
            reversed(fitting),
            key=lambda reply: (_call_ids(reply.message) != ids, reply.is_continued),
            default=None,
        )


@dataclass(frozen=True)
class Match:
    """The point at which a chat departs from the recorded history."""

    earlier: _SentReply | None  # the last reply that was recognised
    new: Messages  # the messages after it
    end: _HistoryNode

    @property
    def parent(self) -> Turn | None:
        return self.earlier.turn if self.earlier else None

    def called_tools(self) -> list[str]:
        """The earlier reply's tools, in the order in which the new messages answer them."""
        calls = self.earlier.message.get("tool_calls", []) if self.earlier else []
        answered = [message.get("tool_call_id") for message in self.new]
        places = {call_id: place for place, call_id in enumerate(answered)}
        calls = sorted(calls, key=lambda call: places.get(call["id"], len(answered)))
        return [call["function"]["name"] for call in calls]


class History:
    def __init__(self) -> None:
        self._root = _HistoryNode()

    def match(self, chat: Chat) -> Match:
        """Find the last recorded reply in a checked chat, and the messages that follow it."""
        node = self._root.child(_key(chat.tools, chat.variables))
        earlier, start = None, 0
        whole = chat.messages[: len(chat.messages) - (chat.ending == "continued")]
        for number, message in enumerate(whole, 1):
            node = node.child(_key_of(message))
            if reply := node.reply_for(message):
                earlier, start = (reply, number) if number < len(whole) else (earlier, start)
            elif reasoning := _reasoning(message):  # it was edited, so this is another history
                node = node.child(_key(reasoning))
        for begun in chat.messages[len(whole) :]:
            reply = node.child(_key_of(begun)).reply_for(begun)
            if reply and reply.turn.reply.finish_reason == "length":  # go on from its sampled ids
                return Match(reply, [], node)
        return Match(earlier, chat.messages[start:], node)

    def record(self, match: Match, turn: Turn, message: Message) -> None:
        match.end.child(_key_of(message)).replies.append(_SentReply(turn, message))
        if match.earlier:
            match.earlier.is_continued = True
