"""Which tokenizer may show a sample's tokens: one that gives the text which was stored with it."""

import contextlib
import itertools
import re
from collections.abc import Iterator

from rollout.data.sample import StoredSample
from rollout.errors import InvalidInput
from rollout.text.detokenizer import Vocabulary
from rollout.text.source import TokenizerSource, noted_tokenizer
from rollout.view.runs import Run

_SAVED_IN = ("", "tokenizer", "model", "policy")  # folders of a run that may hold its tokenizer
_IGNORED = re.compile(r"[\s\ufffd]+")


def turn_ranges(stored: StoredSample) -> Iterator[tuple[bool, int, int]]:
    """Each turn of the output: whether it was sampled, its start and its end."""
    end = 0
    for is_sampled, run in itertools.groupby(stored.loss_mask or [1] * len(stored.output_ids)):
        start, end = end, end + len(list(run))
        yield bool(is_sampled), start, end


def has_text(stored: StoredSample) -> bool:
    return bool(_IGNORED.sub("", stored.text or ""))


def _gives_text_of(vocabulary: Vocabulary, stored: StoredSample) -> bool:
    """The text is the last reply's. It may lack special tokens, and a stop string at its end."""
    own = [stored.output_ids[a:b] for is_sampled, a, b in turn_ranges(stored) if is_sampled]
    ids, text = own[-1] if own else [], stored.text or ""
    try:
        whole = vocabulary.decode_output(ids)
    except OverflowError:
        return False
    if whole.startswith(text):
        return True
    for token in vocabulary.special.keys() & ids:
        text = text.replace(vocabulary.special[token], "")
    return _IGNORED.sub("", text) in _IGNORED.sub("", vocabulary.decode_output(ids, True))


class Vocabularies:
    """A run's own tokenizers, and then the one of `--tokenizer`."""

    def __init__(self, run: Run, fallback: str | None) -> None:
        self._run = run
        self._fallback = [TokenizerSource(fallback)] if fallback else []
        self._loaded: dict[TokenizerSource, Vocabulary] = {}

    def _noted(self) -> TokenizerSource | None:
        return noted_tokenizer(self._run.root)

    def candidates(self) -> dict[TokenizerSource, Vocabulary]:
        """Those that are on this machine. A run may note or save its own at any time."""
        sources = [noted, TokenizerSource(noted.name)] if (noted := self._noted()) else []
        folders = (base / name for base in (self._run.root, self._run.path) for name in _SAVED_IN)
        sources += [TokenizerSource(str(x)) for x in folders if (x / "tokenizer.json").is_file()]
        sources += self._fallback
        for source in sources:
            if source not in self._loaded:
                with contextlib.suppress(InvalidInput):
                    self._loaded[source] = Vocabulary(source.load())
        return {source: self._loaded[source] for source in sources if source in self._loaded}

    def fitting(self, samples: list[StoredSample]) -> Vocabulary | None:
        """The first candidate that no sample's text contradicts."""
        for each in self.candidates().values():
            if all(_gives_text_of(each, stored) for stored in samples if has_text(stored)):
                return each
        return None

    def caveat(self, stored: StoredSample, found: Vocabulary | None) -> str | None:
        """What a reader must know about the tokens that are shown."""
        sources = list(self.candidates())
        if found:
            is_guess = sources == self._fallback and not has_text(stored)
            unchecked = "This sample has no stored text, so --tokenizer could not be checked."
            return unchecked if is_guess else None
        if sources:
            why = f"the tokenizer at {sources[-1].name} does not give this sample's stored text"
        elif noted := self._noted():
            why = f"the run's tokenizer, {noted.name}, is not on this machine"
        else:
            why = "the run does not say where its tokenizer is"
        return f"Prompts and tokens are shown as ids, since {why}. Give the run's as --tokenizer."
