"""The one way from messages, tools and template variables to a prompt's text."""

import contextlib
import copy
import functools
import inspect
import json
import logging
import re
from typing import Any

from rollout.data.prompts import Messages, as_messages
from rollout.errors import InvalidInput, name_some
from rollout.protocol.generation import Chat
from rollout.protocol.validation import convert

log = logging.getLogger(__name__)

_REPLY = "0reply0marker0"
_STAND_IN = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _REPLY}]
_USUAL_ROLES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "ai", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "ipython", "observation"), "tool"),
}


def _usual_role(role: str) -> str:
    return _USUAL_ROLES.get(role.strip().lower(), role.strip().lower())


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


def _marked(message: dict[str, Any], mark: str) -> dict[str, Any]:
    calls = copy.deepcopy(message.get("tool_calls", []))
    for call in calls:
        if isinstance(function := call.get("function", call), dict):
            function |= {"name": mark, "arguments": {mark: mark}}
    return message | {"content": mark} | ({"tool_calls": calls} if calls else {})


class ChatTemplate:
    def __init__(self, tokenizer: Any, takes_parts: bool) -> None:
        """`tokenizer` is one of transformers'. Vision templates take content as a list of parts."""
        self._tokenizer = tokenizer
        self.takes_parts = takes_parts
        self._must_warn_of_tools = "tool" not in str(tokenizer.chat_template)

    def render(self, chat: Chat, after_reply: bool = False, images: list[str] | None = None) -> str:
        """The text up to where the model's next turn begins.

        With `after_reply`, the text goes on from a reply of the model's, and begins with that
        turn's end. The template then sees a stand-in for the conversation, so that it cannot
        rewrite any of it.
        """
        messages = _STAND_IN * after_reply + as_messages(chat.messages, "messages", images)
        if chat.variables:  # they may not be options of the call, one of which is a template
            options = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys()
            if taken := sorted(chat.variables.keys() & (options - {"documents"})):
                raise InvalidInput(f"chat_template_kwargs: {name_some(taken)} cannot be set")
        if not self._tokenizer.chat_template:
            raise InvalidInput("the tokenizer has no chat template, so it cannot take messages")
        has_calls = any(each.get("tool_calls") or each.get("function_call") for each in messages)
        if (chat.tools or has_calls) and self._must_warn_of_tools:
            self._must_warn_of_tools = False
            log.warning("the chat template has no place for tools or calls, so they are left out")
        messages = [self._with_parts_joined(each, chat.is_verbatim) for each in messages]
        if chat.is_verbatim:
            text = self._apply(messages, chat)
        else:
            parsed = list(map(_with_parsed_arguments, messages))
            text = self._apply_to_all(list(map(self._with_arguments_as_taken, parsed)), chat)
        if after_reply and _REPLY not in text:
            raise InvalidInput("the chat template drops earlier replies: append text or ids")
        return text.partition(_REPLY)[2] if after_reply else text

    @functools.cached_property
    def _takes_arguments_as_text(self) -> bool:
        """DeepSeek's templates join them to a text, and fail on an object."""

        def renders(arguments: Any) -> bool:
            call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
            reply = {"role": "assistant", "content": "", "tool_calls": [call]}
            with contextlib.suppress(InvalidInput):
                return bool(self._apply([_STAND_IN[0], reply], Chat([])))
            return False

        return not renders({}) and renders("{}")

    def _with_arguments_as_taken(self, message: dict[str, Any]) -> dict[str, Any]:
        for call in message.get("tool_calls", ()):  # which are copies by now
            function = call.get("function")
            is_object = isinstance(function, dict) and isinstance(function.get("arguments"), dict)
            if is_object and self._takes_arguments_as_text:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return message

    def _with_parts_joined(self, message: dict[str, Any], is_verbatim: bool) -> dict[str, Any]:
        """As SGLang does: with a space between them, unless the template reads parts itself."""
        parts = message["content"]
        if isinstance(parts, str) or any(part["type"] != "text" for part in parts):
            return message
        if len(parts) > 1 and not is_verbatim and message["role"] != "tool" and self._reads_parts:
            return message
        return message | {"content": ("" if is_verbatim else " ").join(x["text"] for x in parts)}

    @functools.cached_property
    def _reads_parts(self) -> bool:
        parts = [{"type": "text", "text": _REPLY}] * 2
        try:
            text = self._apply([{"role": "user", "content": parts}], Chat([]))
        except InvalidInput:
            return False
        return text.count(_REPLY) == 2 and not re.search(r"""["']type["']""", text)

    def _apply_to_all(self, messages: Messages, chat: Chat) -> str:
        """Many templates skip a role that they do not know. It is then mapped, or refused."""
        usual = [each | {"role": _usual_role(each["role"])} for each in messages]
        if usual != messages:
            with contextlib.suppress(InvalidInput):
                if not self._skipped(messages, chat):
                    return self._apply(messages, chat)
        for index in self._skipped(usual, chat):
            if (message := messages[index])["content"] or message.get("tool_calls"):
                raise InvalidInput(
                    f"the chat template would drop a message with the role {message['role']!r}"
                )
        return self._apply(usual, chat)

    def _skipped(self, messages: Messages, chat: Chat) -> list[int]:
        """The messages of which the text shows neither the content nor a call.

        Some templates have no place for a remark beside a tool call, which is no cause to refuse.
        """
        marks = [f"0mark{index}mark0" for index in range(len(messages))]
        try:
            text = self._apply(list(map(_marked, messages, marks)), chat)
        except InvalidInput:
            return []  # either it looks into the content, or it will refuse the real messages too
        shown = set(re.findall(r"0mark\d+mark0", text))
        return [index for index, mark in enumerate(marks) if mark not in shown]

    def _apply(self, messages: Messages, chat: Chat) -> str:
        if self.takes_parts:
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
