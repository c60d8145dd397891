"""Prompts to token ids: plain text and chat messages."""

import inspect
from typing import Any

from rollout.data.prompts import Messages
from rollout.errors import InvalidInput, name_some
from rollout.text.detokenizer import Vocabulary

_REPLY = "0reply0marker0"


class Tokenizer:
    def __init__(self, location: str, longest_text: int, takes_parts: bool = False) -> None:
        from transformers import AutoTokenizer

        self._longest_text = longest_text
        self._takes_parts = takes_parts  # the templates of vision models want lists of parts
        advice = "name one with --tokenizer-path, or start with --skip-tokenizer-init"
        try:
            self._auto: Any = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
            backend = self._auto.backend_tokenizer
        except Exception as error:  # it raises many kinds
            reason = " ".join(str(error).split())[:300]
            raise InvalidInput(f"no tokenizer in {location!r} ({reason}): {advice}") from None
        if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()) + 1:
            # From a config alone, transformers makes an empty tokenizer of the model's kind.
            raise InvalidInput(f"no tokenizer in {location!r}: {advice}")
        backend.no_truncation()
        backend.no_padding()
        self.vocabulary = Vocabulary(backend)
        self.eos_id: int | None = self._auto.eos_token_id
        self._openers = self._find_openers()

    def _find_openers(self) -> tuple[str, ...]:
        """How a text begins if it has been through the chat template, or has its BOS already."""
        try:
            example = self._render([{"role": "user", "content": "a"}])
        except InvalidInput:
            example = ""
        own = [text for text in self.vocabulary.special.values() if example.startswith(text)]
        return tuple(filter(None, [self._auto.bos_token, *own]))

    def _render(self, messages: Messages, /, **variables: Any) -> str:
        if not self._auto.chat_template:
            raise InvalidInput("the tokenizer has no chat template, so it cannot take messages")
        if self._takes_parts:
            messages = [
                m | {"content": [{"type": "text", "text": m["content"]}]}
                if isinstance(m.get("content"), str)
                else m
                for m in messages
            ]
        try:
            return self._auto.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **variables
            )
        except Exception as error:  # templates raise what they like
            raise InvalidInput(f"the chat template refused the messages: {error}") from None

    def encode(self, prompt: str | Messages) -> list[int]:
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        return self._encode(text, isinstance(prompt, str) and not text.startswith(self._openers))

    def encode_chat(self, messages: Messages, tools: Any, variables: dict[str, Any]) -> list[int]:
        """`variables` are the template's. They may not be options, one of which is a template."""
        options = inspect.signature(self._auto.apply_chat_template).parameters.keys()
        if taken := sorted(variables.keys() & (options - {"documents"})):
            raise InvalidInput(f"chat_template_kwargs: {name_some(taken)} cannot be set")
        return self._encode(self._render(messages, tools=tools or None, **variables), is_bare=False)

    def encode_after_reply(self, addition: str | Messages) -> list[int]:
        """What follows the model's reply: its turn's end, the messages, the next turn's start.

        The template sees a stand-in for the conversation, so that it cannot rewrite any of it.
        """
        if isinstance(addition, str):
            return self._encode(addition, is_bare=False)
        before = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _REPLY}]
        _, found, text = self._render(before + addition).partition(_REPLY)
        if not found:
            raise InvalidInput("the chat template drops earlier replies: append text or ids")
        return self._encode(text, is_bare=False)

    def _encode(self, text: str, is_bare: bool) -> list[int]:
        if len(text) > self._longest_text:  # tokenising takes a hundred times the text's memory
            raise InvalidInput(
                f"the prompt's {len(text)} characters are above the limit of {self._longest_text} "
                "(--max-prompt-characters)"
            )
        try:
            text.encode()
        except UnicodeError as error:
            raise InvalidInput(f"the prompt is not valid Unicode: {error}") from None
        # The batch form lets other threads run meanwhile.
        return self.vocabulary.tokenizer.encode_batch([text], add_special_tokens=is_bare)[0].ids
