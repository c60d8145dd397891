"""Find stop strings and stop patterns in a sample's text, wherever its tokens happen to split."""

import os

from rollout.protocol.messages import Finish
from rollout.protocol.sampling import SamplingParams, as_list
from rollout.text.detokenizer import Detokenizer, Vocabulary
from rollout.text.stop_patterns import shared_patterns

REGEX_REACH = 1024  # characters before a new token in which a pattern's match may begin


def undecided_length(text: str, params: SamplingParams) -> int:
    """How many trailing characters may yet turn out to be the beginning of a stop."""
    if as_list(params.stop_regex):
        return min(len(text), REGEX_REACH)
    longest = 0
    for stop in as_list(params.stop):
        start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


class StopMatcher:
    def __init__(self, vocabulary: Vocabulary, params: SamplingParams, earlier: list[int]) -> None:
        self._strings = as_list(params.stop)
        self._patterns = shared_patterns(as_list(params.stop_regex))
        self._reach = max([REGEX_REACH, *map(len, self._strings)])
        self._detokenizer = Detokenizer(vocabulary, skip_special=False)
        self._detokenizer.push(earlier)

    def push(self, token: int) -> Finish | None:
        """Add a token, and return the first stop that it completes. Slow patterns raise."""
        detokenizer = self._detokenizer
        settled = len(detokenizer.text)
        was_pending = detokenizer.pending
        detokenizer.push([token])
        added = detokenizer.text[settled:] + detokenizer.pending
        seen = settled + len(os.path.commonprefix([was_pending, added]))
        # One character more than the reach, so that `^` and `\b` see what comes before.
        origin = max(seen - self._reach - 1, 0)
        text = detokenizer.text[min(origin, settled) : settled] + added
        text = text[max(origin - settled, 0) :]
        seen = seen - origin

        found = [
            (start, stop)
            for stop in self._strings
            if (start := text.find(stop, max(seen - len(stop) + 1, 0))) >= 0
        ]
        found += self._patterns.find(text, max(seen - REGEX_REACH, 0), seen)
        if not found:
            return None
        start, matched = min(found)
        return Finish("stop", matched=matched, tail=text[start:])
