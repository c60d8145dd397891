"""Prompts to token ids: plain text and chat messages."""

from typing import Any

from rollout.errors import InvalidInput
from rollout.protocol.generation import Chat
from rollout.text.detokenizer import Vocabulary
from rollout.text.template import render_chat


class Tokenizer:
    def __init__(self, location: str, longest_text: int, has_vision: bool = False) -> None:
        from transformers import AutoTokenizer

        self._longest_text = longest_text
        self._has_vision = has_vision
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
            example = render_chat(
                self._auto, Chat([{"role": "user", "content": "a"}]), self._has_vision
            )
        except InvalidInput:
            example = ""
        own = [text for text in self.vocabulary.special.values() if example.startswith(text)]
        return tuple(filter(None, [self._auto.bos_token, *own]))

    def encode(
        self, prompt: str | Chat, after_reply: bool = False, images: list[str] | None = None
    ) -> list[int]:
        """With `after_reply`, the prompt goes on from a reply of the model's, and gets no BOS.

        A chat may hold images only if there is a list of `images` to collect them in.
        """
        if isinstance(prompt, str):
            return self._encode(prompt, not after_reply and not prompt.startswith(self._openers))
        text = render_chat(self._auto, prompt, self._has_vision, after_reply, images)
        return self._encode(text, adds_special_tokens=False)

    def _encode(self, text: str, adds_special_tokens: bool) -> list[int]:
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
        backend = self.vocabulary.tokenizer
        return backend.encode_batch([text], add_special_tokens=adds_special_tokens)[0].ids
