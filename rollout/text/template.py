"""The one way from messages, tools and template variables to a prompt's text."""

import contextlib
import copy
import inspect
import json
from typing import Any

from rollout.data.prompts import Messages, as_messages
from rollout.errors import InvalidInput, name_some
from rollout.protocol.generation import Chat
from rollout.protocol.validation import convert

_REPLY = "0reply0marker0"
_STAND_IN = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _REPLY}]


def _for_template(message: dict[str, Any], takes_parts: bool) -> dict[str, Any]:
    if takes_parts and isinstance(message["content"], str):
        message = message | {"content": [{"type": "text", "text": message["content"]}]}
    if "tool_calls" in message:
        # Templates take a call's arguments as an object, and OpenAI's clients send them as text.
        calls = convert(message["tool_calls"], list[dict[str, Any]], "messages.tool_calls")
        message = message | {"tool_calls": copy.deepcopy(calls)}
        for call in message["tool_calls"]:
            with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


def render_chat(
    tokenizer: Any,
    chat: Chat,
    takes_parts: bool,
    after_reply: bool = False,
    images: list[str] | None = None,
) -> str:
    """The text up to where the model's next turn begins. `tokenizer` is one of transformers'.

    The templates of vision models take each message's content as a list of parts. With
    `after_reply`, the text goes on from a reply of the model's, and begins with that turn's end.
    The template then sees a stand-in for the conversation, so that it cannot rewrite any of it.
    """
    messages: Messages = as_messages(chat.messages, "messages", images)
    if chat.variables:  # they may not be options of the call below, one of which is a template
        options = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
        if taken := sorted(chat.variables.keys() & (options - {"documents"})):
            raise InvalidInput(f"chat_template_kwargs: {name_some(taken)} cannot be set")
    if not tokenizer.chat_template:
        raise InvalidInput("the tokenizer has no chat template, so it cannot take messages")
    messages = [_for_template(each, takes_parts) for each in _STAND_IN * after_reply + messages]
    try:
        text = tokenizer.apply_chat_template(
            messages,
            chat.tools or None,
            add_generation_prompt=True,
            tokenize=False,
            **chat.variables,
        )
    except Exception as error:  # templates raise what they like
        raise InvalidInput(f"the chat template refused the messages: {error}") from None
    if after_reply and _REPLY not in text:
        raise InvalidInput("the chat template drops earlier replies: append text or ids")
    return text.partition(_REPLY)[2] if after_reply else text
