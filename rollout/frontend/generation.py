"""A call that has started, and its samples as typed results."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from rollout.frontend.requests import LiveRequest, LiveRequests, Submission
from rollout.protocol.generation import SampleResult
from rollout.text.detokenizer import Vocabulary
from rollout.text.output import GrowingText, final_text

INLINE_TOKENS = 2**14  # more are detokenised off the event loop


@dataclass
class _Shown:
    """How much of a sample the caller has seen."""

    index: int
    tokens: int = 0
    characters: int = 0
    text: GrowingText | None = None


class Generation:
    """A call's running samples. The caller must await `finished`, or else call `abandon`."""

    def __init__(
        self,
        submission: Submission,
        live: LiveRequests,
        vocabulary: Vocabulary | None,
        includes_resumed_text: bool,
    ) -> None:
        self._submission = submission
        self._live = live
        self._vocabulary = vocabulary
        self._includes_resumed_text = includes_resumed_text
        self._shown = {each: _Shown(index) for index, each in enumerate(submission.requests)}

    def abandon(self) -> None:
        self._live.abandon(self._submission)

    async def finished(self) -> list[SampleResult]:
        try:
            async for _ in self._submission.changes():
                pass
        finally:
            self.abandon()
        results = map(self._result, self._shown)
        is_long = sum(len(live.tokens) for live in self._shown) > INLINE_TOKENS
        return await asyncio.to_thread(lambda: list(results)) if is_long else list(results)

    async def changes(self) -> AsyncIterator[SampleResult]:
        """Each sample that has news, until all have ended."""
        async for live in self._submission.changes():
            yield self._result(live)

    def _result(self, live: LiveRequest) -> SampleResult:
        shown = self._shown[live]
        new_tokens = live.tokens[shown.tokens :]
        text = self._text(live, shown)
        new_text = (text or "")[shown.characters :]
        shown.tokens, shown.characters = len(live.tokens), len(text or "")
        return SampleResult(
            index=shown.index,
            id=live.name,
            request=live.request,
            latest=live.latest,
            tokens=live.tokens,
            new_tokens=new_tokens,
            text=text,
            new_text=new_text,
            prompt_scores=live.prompt_scores,
            seconds=time.monotonic() - live.began,
            size=live.size,
        )

    def _text(self, live: LiveRequest, shown: _Shown) -> str | None:
        if self._vocabulary is None:
            return None
        params = live.request.params
        earlier = live.request.earlier if self._includes_resumed_text else []
        if live.finish:
            ids = earlier + [token.id for token in live.tokens]
            return final_text(self._vocabulary, ids, params, live.finish)
        if shown.text is None:
            shown.text = GrowingText(self._vocabulary, params)
            shown.text.push(earlier)
        return shown.text.push([token.id for token in live.tokens[shown.tokens :]])
