"""Text from tokens as they arrive, never split inside a character."""

import functools
import re
from collections.abc import Iterable

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Vocabulary:
    """Decodes any id of the model's. Ids past the tokenizer's end have no text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.special = {index: token.content for index, token in added.items() if token.special}
        words = (
            [index]
            for index in range(tokenizer.get_vocab_size())
            if index not in added and (tokenizer.id_to_token(index) or "").isalpha()
        )
        self._lead = next((word for word in words if self.decode(word).isascii()), [])
        self._lead_length = len(self.decode(self._lead)) if self._lead else 0
        self.text_of = functools.cache(lambda token: self.decode_output([token]))

    def decode(self, ids: list[int], skip_special: bool = False) -> str:
        """The text of ids that begin a text, as a prompt's do."""
        return self.tokenizer.decode(ids, skip_special_tokens=skip_special)

    def decode_output(self, ids: list[int], skip_special: bool = False) -> str:
        """The text of ids that continue a text.

        SentencePiece's decoders drop a text's first space, which their encoders have added. An
        output's first space is the model's own, so the ids are decoded behind a plain word.
        """
        return self.decode(self._lead + ids, skip_special)[self._lead_length :]


class Detokenizer:
    """`text + pending` is always the decoding of the output so far, and `text` only grows."""

    def __init__(self, vocabulary: Vocabulary, skip_special: bool) -> None:
        self.text = ""
        self.pending = ""
        self._vocabulary = vocabulary
        self._skip_special = skip_special
        # A token's text depends on the one before it (a leading space, say), so the unsettled ids
        # are decoded behind the ids that were settled last.
        self._context: list[int] = []
        self._context_length = 0
        self._unsettled: list[int] = []

    def push(self, ids: Iterable[int]) -> None:
        vocabulary = self._vocabulary
        last = None
        for token in ids:
            piece = vocabulary.tokenizer.id_to_token(token)
            if piece is not None and not (self._skip_special and token in vocabulary.special):
                self._unsettled.append(token)
                last = piece
        if last is None:
            return
        decoded = vocabulary.decode_output(self._context + self._unsettled)
        self.pending = decoded[self._context_length :]
        # SentencePiece decodes a run of byte tokens as one: a bad byte would undo all of it.
        if not self.pending.endswith("\ufffd") and not _BYTE_TOKEN.fullmatch(last):
            self.text += self.pending
            self._context = self._unsettled
            self._unsettled = []
            self.pending = ""
            self._context_length = len(vocabulary.decode_output(self._context))
