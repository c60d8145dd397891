"""A sample's text, whole or while it grows, without the stop that ended it."""

import os

from rollout.protocol.messages import Finish
from rollout.protocol.sampling import SamplingParams
from rollout.text.detokenizer import Detokenizer, Vocabulary
from rollout.text.stops import undecided_length


def final_text(vocabulary: Vocabulary, ids: list[int], params: SamplingParams, end: Finish) -> str:
    if params.no_stop_trim or end.matched is None:
        return vocabulary.decode_output(ids, params.skip_special_tokens)
    if isinstance(end.matched, int):
        return vocabulary.decode_output(ids[:-1], params.skip_special_tokens)
    text = vocabulary.decode_output(ids, params.skip_special_tokens)
    tail = end.tail
    if params.skip_special_tokens:
        for token in vocabulary.special.keys() & ids:
            tail = tail.replace(vocabulary.special[token], "")
    # Only what both end with: the stop may have begun before a resumed sample's new tokens.
    return text[: len(text) - len(os.path.commonprefix([text[::-1], tail[::-1]]))]


class GrowingText:
    """Text that is safe to show: whole characters, and nothing that a stop may yet take back."""

    def __init__(self, vocabulary: Vocabulary, params: SamplingParams) -> None:
        self._params = params
        self._detokenizer = Detokenizer(vocabulary, params.skip_special_tokens)

    def push(self, ids: list[int]) -> str:
        self._detokenizer.push(ids)
        text = self._detokenizer.text
        if self._params.no_stop_trim:
            return text
        return text[: len(text) - undecided_length(text, self._params)]
