"""Find the reasoning in samples that earlier releases stored without its length."""

import contextlib
import functools

from msgspec.structs import replace

from rollout.data.sample import StoredSample
from rollout.errors import InvalidInput
from rollout.text.detokenizer import Vocabulary
from rollout.text.output import reasoning_length
from rollout.text.source import TokenizerSource


class ReasoningFinder:
    """Without the tokenizer on this machine, rewards go by the tags in the text alone."""

    def __init__(self, tokenizer: TokenizerSource | None) -> None:
        self._source = tokenizer

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary | None:
        if self._source:
            with contextlib.suppress(InvalidInput):
                return Vocabulary(self._source.load())
        return None

    def marked(self, stored: StoredSample) -> StoredSample:
        if stored.reasoning_length or not stored.text or not self._vocabulary:
            return stored
        # The text is the last turn's, so all that comes before that turn is its prompt.
        mask = stored.loss_mask or []
        turn = max(
            (place + 1 for place, is_sampled in enumerate(mask) if not is_sampled), default=0
        )
        prompt, ids = stored.prompt_ids + stored.output_ids[:turn], stored.output_ids[turn:]
        has_grammar = bool(stored.run.keys() & {"json_schema", "regex", "ebnf"})
        is_forced = has_grammar and stored.finish_reason == "stop"
        length = reasoning_length(self._vocabulary, prompt, ids, stored.text, is_forced)
        return replace(stored, reasoning_length=length)
