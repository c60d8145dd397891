"""Prompts to token ids: plain text and chat messages."""

import functools
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rollout.data.prompts import as_messages
from rollout.errors import InvalidInput
from rollout.protocol.generation import Chat, LastReply, PromptTooLong
from rollout.text.detokenizer import Vocabulary
from rollout.text.loading import load_tokenizer
from rollout.text.template import ChatTemplate

_EXAMPLE = Chat([{"role": "user", "content": "a"}])
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)(?=(?:(?!<\|end\|>).){0,80}?<\|message\|>)")
PIECE_CHARACTERS = 2**16
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add


def _overlap(ending: list[int], beginning: list[int]) -> int:
    longest = min(len(ending), len(beginning))
    return next((n for n in range(longest, 0, -1) if ending[-n:] == beginning[:n]), 0)


def without_prefix_space(tokenizer_json: str) -> str:
    """A tokenizer for text from the middle of a sample, where no space may be put before it."""

    def change(part: dict[str, Any]) -> dict[str, Any]:
        match part.get("type"):
            case "Prepend":
                return {"type": "Sequence", "normalizers": []}
            case "Metaspace":
                return part | {"prepend_scheme": "never", "add_prefix_space": False}
            case "ByteLevel":
                return part | {"add_prefix_space": False}
        return part

    return json.dumps(json.loads(tokenizer_json, object_hook=change))


class Tokenizer:
    def __init__(
        self,
        location: str,
        longest_text: int,
        has_vision: bool = False,
        revision: str | None = None,
        context_length: int = 2**31,
        truncates: bool = False,
    ) -> None:
        """A text far beyond `context_length` is refused, or with `truncates` loses its end."""
        self._longest_text = longest_text
        self._context_length = context_length
        self._truncates = truncates
        advice = "name one with --tokenizer-path, or start with --skip-tokenizer-init"
        try:
            self._auto: Any = load_tokenizer(location, revision)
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
        self._template = ChatTemplate(self._auto, takes_parts=has_vision)
        self._openers = self._find_openers()

    def use_template(self, path: str) -> None:
        """Replace the tokenizer's chat template by a Jinja file's."""
        try:
            source = Path(path).expanduser().read_text("utf-8-sig").strip("\n")
            if not re.search(r"\{[%{]", source) or path.endswith(".json"):
                raise ValueError("it is not a Jinja template")
            self._auto.chat_template = source
            self._template = ChatTemplate(self._auto, self._template.takes_parts)
            self._template.render(_EXAMPLE)
        except (OSError, ValueError) as error:
            raise InvalidInput(f"--chat-template {path!r} must be a Jinja file: {error}") from None
        self._openers = self._find_openers()

    def _find_openers(self) -> tuple[str, ...]:
        """How a text begins if it has been through the chat template, or has its BOS already."""
        try:
            example = self._template.render(_EXAMPLE)
        except InvalidInput:
            example = ""
        own = [text for text in self.vocabulary.special.values() if example.startswith(text)]
        return tuple(filter(None, [self._auto.bos_token, *own]))

    def encode(
        self,
        prompt: str | Chat,
        after_reply: bool = False,
        images: list[str] | None = None,
        adds_special_tokens: bool = True,
        call_names: Sequence[str] = (),
    ) -> list[int]:
        """With `after_reply`, the prompt goes on from a reply of the model's, and gets no BOS.

        A chat may hold images only if there is a list of `images` to collect them in.
        """
        if isinstance(prompt, Chat) and prompt.ending == "continued":
            return self._continued(prompt, after_reply, images, call_names)
        if isinstance(prompt, str):
            text, adds_special_tokens = (
                prompt,
                adds_special_tokens and not prompt.startswith(self._openers),
            )
        elif after_reply:
            text = self._template.render_after_reply(prompt, call_names, images)
        else:
            text, adds_special_tokens = self._template.render(prompt, images), False
        return (
            self._encode_mid_text(text)
            if after_reply
            else self._encode(text, adds_special_tokens).ids
        )

    def encode_after(
        self,
        reply: LastReply,
        chat: Chat,
        eos_ids: Collection[int],
        images: list[str] | None = None,
    ) -> list[int]:
        """The ids to put after a sampled reply, up to where the model's next turn begins.

        The reply stays as it is. If it has ended its own turn, with the template's token or with
        any other end-of-sequence token, the template's end of that turn is left out.
        """
        names = reply.call_names or self._called_tools(reply.ids)
        ids = self.encode(chat, after_reply=True, images=images, call_names=names)
        is_ended = bool(reply.ids) and reply.ids[-1] in eos_ids
        written = 0 if reply.is_cut and not is_ended else _overlap(reply.ids, ids)
        if is_ended and not written and self._template.closes_turns:
            added = self._auto.added_tokens_decoder
            written = next((n for n, token in enumerate(ids[:2], 1) if token in added), 0)
        return ids[written:]

    def _called_tools(self, reply: list[int]) -> list[str]:
        """Only gpt-oss's template repeats a tool's name before its result."""
        return _RECIPIENT.findall(self.vocabulary.decode(reply))[-1:]

    def _encode_mid_text(self, text: str) -> list[int]:
        encoding = self._encode(text, False)
        if self._mid_text is None:
            return encoding.ids
        # Only the text before the first added token would gain a space that the whole text lacks.
        added = self._auto.added_tokens_decoder
        first = next((i for i, token in enumerate(encoding.ids) if token in added), len(encoding))
        head = text[: encoding.offsets[first][0]] if first < len(encoding) else text
        return self._mid_text.encode(head, add_special_tokens=False).ids + encoding.ids[first:]

    def _continued(
        self, chat: Chat, after_reply: bool, images: list[str] | None, call_names: Sequence[str]
    ) -> list[int]:
        """The last message follows the template's opening of a turn, as a reply would."""
        content = as_messages(chat.messages[-1:], "the last message")[0]["content"]
        text = content if isinstance(content, str) else " ".join(part["text"] for part in content)
        before = replace(chat, messages=chat.messages[:-1], ending="new_turn")
        opening = self.encode(before, after_reply, images, call_names=call_names)
        return opening + self._encode(text, False).ids

    @functools.cached_property
    def _mid_text(self) -> Any:
        """If the tokenizer puts a space before a text, as SentencePiece does, one that does not."""
        backend = self.vocabulary.tokenizer
        if "".join(backend.encode("a", add_special_tokens=False).tokens) == "a":
            return None
        return type(backend).from_str(without_prefix_space(backend.to_str()))

    def _encode(self, text: str, adds_special_tokens: bool) -> Any:
        if len(text) > self._longest_text:
            raise PromptTooLong(
                f"the prompt's {len(text)} characters are above the limit of {self._longest_text} "
                "(--max-prompt-characters)"
            )
        try:
            text.encode()
        except UnicodeError as error:
            raise InvalidInput(f"the prompt is not valid Unicode: {error}") from None
        return self._tokenize(self._within_context(text), adds_special_tokens)

    def _within_context(self, text: str) -> str:
        """Tokenising takes up to 800 bytes a character, so count a long text in pieces first."""
        tokens = 0
        for end in range(PIECE_CHARACTERS, len(text), PIECE_CHARACTERS):
            tokens += (
                len(self._tokenize(text[end - PIECE_CHARACTERS : end], False)) - _TOKENS_PER_CUT
            )
            if tokens <= self._context_length:
                continue
            if self._truncates:
                return text[:end]
            raise PromptTooLong(
                f"prompt is too long: its first {end} characters exceed the context length, "
                f"{self._context_length} tokens"
            )
        return text

    def _tokenize(self, text: str, adds_special_tokens: bool) -> Any:
        # The batch form lets other threads run meanwhile.
        backend = self.vocabulary.tokenizer
        return backend.encode_batch([text], add_special_tokens=adds_special_tokens)[0]
