"""A sample's text, whole or while it grows, without the stop that ended it."""

import os

from rollout.data.replies import TAGS, leaves_reasoning_open, reply_start
from rollout.protocol.generation import SampleResult
from rollout.protocol.messages import Finish
from rollout.protocol.sampling import SamplingParams
from rollout.text.detokenizer import Detokenizer, Vocabulary
from rollout.text.stops import undecided_length

_OPENING_TOKENS = 16  # enough for a tag and some line breaks, also at a byte per token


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


def reasoning_length(
    vocabulary: Vocabulary, prompt: list[int], ids: list[int], text: str, is_forced: bool = False
) -> int:
    """How many characters at the start of `text`, the decoding of `ids`, are reasoning.

    `is_forced` says that a grammar has completed the text, which is then a reply under any prompt.
    """
    is_open = not is_forced and _ends_in_reasoning(vocabulary, prompt)
    special = (vocabulary.special[token] for token in vocabulary.special.keys() & ids)
    skipped = [token for token in special if token not in text]
    if not any(token in tag for token in skipped for tag in (*TAGS, *TAGS.values())):
        return reply_start(text, is_open)
    whole = vocabulary.decode_output(ids)
    reasoning = whole[: reply_start(whole, is_open)]
    for token in skipped:
        reasoning = reasoning.replace(token, "")
    return min(len(reasoning), len(text))


def _ends_in_reasoning(vocabulary: Vocabulary, prompt: list[int]) -> bool:
    """Whether the prompt ends with an opening tag, or with a thought that it has begun."""
    if leaves_reasoning_open(vocabulary.decode(prompt[-_OPENING_TOKENS:])):
        return True
    for opening, closing in TAGS.items():
        if (tag := vocabulary.tokenizer.token_to_id(opening)) is None or tag not in prompt:
            continue
        at = len(prompt) - 1 - prompt[::-1].index(tag)
        before, after = prompt[max(at - 1, 0) : at], prompt[at + 1 :]
        special = vocabulary.special.keys()
        begins_line = not before or before[0] in special or "\n" in vocabulary.decode(before)
        if begins_line and special.isdisjoint(after) and closing not in vocabulary.decode(after):
            return True
    return False


def reasoning_length_of(vocabulary: Vocabulary | None, result: SampleResult) -> int:
    """As `reasoning_length`, for a finished sample. Its text may leave out resumed tokens."""
    request, finish, text = result.request, result.latest.finish, result.text
    if vocabulary is None or finish is None or not text:
        return 0
    params = request.params
    prompt = list(request.prompt[: len(request.prompt) - len(request.earlier)])
    ids = request.earlier + [token.id for token in result.tokens]
    whole = final_text(vocabulary, ids, params, finish) if request.earlier else text
    is_forced = finish.type == "stop" and params.has_grammar
    length = reasoning_length(vocabulary, prompt, ids, whole, is_forced)
    return max(length - (len(whole) - len(text)), 0)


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
