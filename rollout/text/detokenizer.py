"""Text from tokens as they arrive, never split inside a character."""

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

    def decode(self, ids: list[int], skip_special: bool = False) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=skip_special)


class Detokenizer:
    """`text + pending` is always the decoding of all ids so far, and `text` only ever grows."""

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
        self.pending = vocabulary.decode(self._context + self._unsettled)[self._context_length :]
        # SentencePiece decodes a run of byte tokens as one: a bad byte would undo all of it.
        if not self.pending.endswith("\ufffd") and not _BYTE_TOKEN.fullmatch(last):
            self.text += self.pending
            self._context = self._unsettled
            self._unsettled = []
            self.pending = ""
            self._context_length = len(vocabulary.decode(self._context))
