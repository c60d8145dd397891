"""The one way from messages, tools and template variables to a prompt's text.

Templates pass over what they do not know: a role, the tools, an earlier call. So each chat is also
rendered with a mark in place of each of those, and is refused if a mark does not come out.
"""

import contextlib
import copy
import functools
import inspect
import json
import os
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from rollout.data.prompts import Messages, as_messages
from rollout.errors import InvalidInput, name_some
from rollout.protocol.generation import Chat
from rollout.protocol.validation import convert

_REPLY, _UNKNOWN_TOOL = "0reply0marker0", "0unknown0tool0"
_QUESTION = {"role": "user", "content": "a"}
_PLAIN_EXCHANGE = [_QUESTION, {"role": "assistant", "content": _REPLY}]
_MARK = re.compile(r"0mark\d+mark0")
_USUAL_ROLES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "ai", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "ipython", "observation"), "tool"),
}


def _usual_role(role: str) -> str:
    return _USUAL_ROLES.get(role.strip().lower(), role.strip().lower())


def _with_one_system_message(messages: Messages, is_opening: bool) -> Messages:
    """Those at the start are joined, and a later one is shown as the user's."""
    first = list(takewhile(lambda x: x["role"] == "system", messages if is_opening else []))
    rest = [x | {"role": "user"} if x["role"] == "system" else x for x in messages[len(first) :]]
    if len(first) > 1 and all(isinstance(each["content"], str) for each in first):
        first = [first[0] | {"content": "\n\n".join(each["content"] for each in first)}]
    return first + rest


def _described(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function")
    if not isinstance(function, dict) or function.get("description") is not None:
        return tool
    return tool | {"function": function | {"description": ""}}


def _with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """Templates take a call's arguments as an object, and OpenAI's clients send them as text."""
    if "tool_calls" not in message:
        return message
    calls = convert(message["tool_calls"], list[dict[str, Any]], "messages.tool_calls")
    calls = copy.deepcopy(calls)
    for call in calls:
        function = call.get("function", call)
        with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
            function["arguments"] = json.loads(function["arguments"])
    return message | {"tool_calls": calls}


def _calling(calls: list[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _call(name: str, arguments: Any, call_id: Any = None) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    return {"id": call_id or "123456789", "type": "function", "function": function}


def _with_mark(arguments: Any, mark: str) -> Any:
    """The arguments keep their keys, since a template may show only those that it knows."""
    if not isinstance(arguments, dict):
        return json.dumps({mark: 0}) if isinstance(arguments, str) else {mark: 0}
    return {k: mark if isinstance(x, str) else x for k, x in arguments.items()} | {mark: 0}


class _Marks:
    """A copy of a chat in which a mark stands for each thing that the prompt must show."""

    def __init__(self, messages: Messages, tools: list[dict[str, Any]]) -> None:
        self._required: dict[str, str] = {}  # what each mark stands for
        self.messages = list(map(self._message, messages))
        self.tools = list(map(self._tool, tools))

    def _new(self, meaning: str) -> str:
        self._required[mark := f"0mark{len(self._required)}mark0"] = meaning
        return mark

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool.get("function")
        if not isinstance(function, dict):
            return tool | {"name": self._new(f"the tool {tool.get('name')!r}")}
        mark = self._new(f"the tool {function.get('name')!r}")
        return tool | {"function": function | {"name": mark}}

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        marked = copy.deepcopy(message | {"content": ""})
        if "tool_calls" in marked:  # one object may stand for two calls, and each needs its mark
            marked["tool_calls"] = list(map(copy.deepcopy, marked["tool_calls"]))
        calls = [*marked.get("tool_calls", ()), *filter(None, [marked.get("function_call")])]
        for call in calls:
            function = call.get("function", call) if isinstance(call, dict) else None
            if isinstance(function, dict):  # Kimi's template shows the arguments, but no name
                mark = self._new(f"the earlier call of {function.get('name')!r} (tool_calls)")
                function |= {"name": mark, "arguments": _with_mark(function.get("arguments"), mark)}
        if calls:  # some templates have no place for a remark beside a call, which is no loss
            return marked | {"content": message["content"]}
        if not message["content"] and _usual_role(message["role"]) == message["role"]:
            return message
        return marked | {"content": self._new(f"a message with the role {message['role']!r}")}

    def missing_from(self, text: str) -> list[str]:
        shown = set(_MARK.findall(text))
        return [meaning for mark, meaning in self._required.items() if mark not in shown]


class ChatTemplate:
    def __init__(self, tokenizer: Any, takes_parts: bool) -> None:
        """`tokenizer` is one of transformers'. Vision templates may take only lists of parts."""
        self._tokenizer = tokenizer
        self.takes_parts = takes_parts

    def render(self, chat: Chat, images: list[str] | None = None) -> str:
        """The text up to where the model's next turn begins."""
        return self._whole([], self._checked(chat, images), chat)

    def render_after_reply(
        self, chat: Chat, call_names: Sequence[str] = (), images: list[str] | None = None
    ) -> str:
        """The text that follows a reply of the model's. It begins with the end of that turn.

        The template sees a stand-in for the conversation, so that it cannot rewrite any of it.
        Before tools' results the stand-in calls those tools, since templates may look for that.
        """
        messages = self._checked(chat, images)
        results = list(takewhile(lambda each: _usual_role(each["role"]) == "tool", messages))
        known = [*call_names, *[_UNKNOWN_TOOL] * len(results)]
        calls = [
            _call(result.get("name", name), {"a": _REPLY}, result.get("tool_call_id"))
            for result, name in zip(results, known, strict=False)
        ]
        exchange = [_QUESTION, self._with_calls_as_taken(_calling(calls))]
        end_of_call = self._end_of_call(exchange, chat) if calls else None
        if end_of_call is None:
            return self._whole(_PLAIN_EXCHANGE, messages, chat)
        text = self._whole(exchange, messages, chat)
        if _UNKNOWN_TOOL in text:
            raise InvalidInput(
                "the chat template names the tool before its result, but the reply calls none: "
                "give the message a `name`"
            )
        return text.removeprefix(os.path.commonprefix([text, end_of_call]))

    @functools.cached_property
    def closes_turns(self) -> bool:
        """Whether a token ends each reply. GLM's has none: the next role's token follows it."""
        return self._last_added_token(self._ending(_PLAIN_EXCHANGE, Chat([])) or "") is not None

    def _last_added_token(self, text: str) -> int | None:
        places = (
            text.rfind(each.content) for each in self._tokenizer.added_tokens_decoder.values()
        )
        return max((place for place in places if place >= 0), default=None)

    def _ending(self, exchange: Messages, chat: Chat) -> str | None:
        """What follows the stand-in's mark if no message does, or None if it cannot be rendered."""
        with contextlib.suppress(InvalidInput):
            text = self._apply(exchange, replace(chat, ending="closed"))
            return text.rpartition(_REPLY)[2] if _REPLY in text else None
        return None

    def _end_of_call(self, exchange: Messages, chat: Chat) -> str | None:
        """The syntax that closes a call, which the model has sampled, without the turn's end."""
        ending, plain = self._ending(exchange, chat), self._ending(_PLAIN_EXCHANGE, chat) or ""
        if ending is None or ending.endswith(plain):
            return ending and ending.removesuffix(plain)
        return ending[: self._last_added_token(ending)]  # a turn with calls ends in its own token

    def _checked(self, chat: Chat, images: list[str] | None) -> Messages:
        messages = as_messages(chat.messages, "messages", images)
        if chat.variables:  # they may not be options of the call, one of which is a template
            options = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys()
            if taken := sorted(chat.variables.keys() & (options - {"documents"})):
                raise InvalidInput(f"chat_template_kwargs: {name_some(taken)} cannot be set")
        if not self._tokenizer.chat_template:
            raise InvalidInput("the tokenizer has no chat template, so it cannot take messages")
        messages = list(map(self._with_parts_joined, messages))
        return [self._with_calls_as_taken(_with_parsed_arguments(each)) for each in messages]

    @functools.cached_property
    def _takes_arguments_as_text(self) -> bool:
        """DeepSeek's templates join a call's arguments to a text, and fail on an object."""

        def shows(arguments: Any) -> bool:
            return (
                self._ending([_QUESTION, _calling([_call(_REPLY, arguments)])], Chat([]))
                is not None
            )

        return not shows({}) and shows("{}")

    def _with_calls_as_taken(self, message: dict[str, Any]) -> dict[str, Any]:
        for call in message.get("tool_calls", ()):  # which are copies by now
            function = call.get("function")
            is_object = isinstance(function, dict) and isinstance(function.get("arguments"), dict)
            if is_object and self._takes_arguments_as_text:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return message

    def _with_parts_joined(self, message: dict[str, Any]) -> dict[str, Any]:
        """As SGLang does: with a space between them, unless the template reads parts itself."""
        parts = message["content"]
        if isinstance(parts, str) or any(part["type"] != "text" for part in parts):
            return message
        if len(parts) > 1 and message["role"] != "tool" and self._reads_parts:
            return message
        return message | {"content": " ".join(x["text"] for x in parts)}

    @functools.cached_property
    def _reads_parts(self) -> bool:
        parts = [{"type": "text", "text": _REPLY}] * 2
        try:
            text = self._apply([{"role": "user", "content": parts}], Chat([]))
        except InvalidInput:
            return False
        return text.count(_REPLY) == 2 and not re.search(r"""["']type["']""", text)

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """SmolVLM's template takes no plain text. Qwen3-VL's does, and tests it for emptiness."""
        if not self.takes_parts:
            return False
        try:
            text = self._tokenizer.apply_chat_template(_PLAIN_EXCHANGE, tokenize=False)
        except Exception:  # templates raise what they like
            return True
        return _REPLY not in text

    def _whole(self, stand_in: Messages, messages: Messages, chat: Chat) -> str:
        """Render all of the chat, or refuse it. A role that is skipped gets its usual name.

        Several system messages become one, for a template that has no place for more.
        """
        usual = [each | {"role": _usual_role(each["role"])} for each in messages]
        if usual != messages:
            with contextlib.suppress(InvalidInput):
                return self._without_loss(stand_in, messages, chat)
        try:
            return self._without_loss(stand_in, usual, chat)
        except InvalidInput:
            if (merged := _with_one_system_message(usual, is_opening=not stand_in)) != usual:
                with contextlib.suppress(InvalidInput):
                    return self._without_loss(stand_in, merged, chat)
            raise

    def _without_loss(self, stand_in: Messages, messages: Messages, chat: Chat) -> str:
        def render(messages: Messages, tools: list[dict[str, Any]]) -> str:
            text = self._apply(stand_in + messages, replace(chat, tools=tools))
            if stand_in and _REPLY not in text:
                raise InvalidInput("the chat template drops earlier replies: append text or ids")
            return text.rpartition(_REPLY)[2] if stand_in else text

        text = render(messages, chat.tools)
        marks = _Marks(messages, [] if stand_in else chat.tools)  # the prompt has shown the tools
        try:
            missing = marks.missing_from(render(marks.messages, marks.tools or chat.tools))
        except InvalidInput:
            return text  # the template looks into the content, so marks cannot stand for it
        if missing:
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise InvalidInput(
                f"the chat template would drop {missing[0]}{more}. Leave that out, or give the "
                "server a template that has a place for it (--chat-template)"
            )
        return text

    def _apply(self, messages: Messages, chat: Chat) -> str:
        """gpt-oss's template fails on a tool without a description, so that gets an empty one."""
        try:
            return self._apply_as_given(messages, chat)
        except InvalidInput:
            if (tools := list(map(_described, chat.tools))) == chat.tools:
                raise
            return self._apply_as_given(messages, replace(chat, tools=tools))

    def _apply_as_given(self, messages: Messages, chat: Chat) -> str:
        if self._needs_parts:
            messages = [
                each | {"content": [{"type": "text", "text": each["content"]}]}
                if isinstance(each["content"], str)
                else each
                for each in messages
            ]
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                chat.tools or None,
                add_generation_prompt=chat.ending != "closed",
                tokenize=False,
                **chat.variables,
            )
        except Exception as error:  # templates raise what they like
            raise InvalidInput(f"the chat template refused the messages: {error}") from None
