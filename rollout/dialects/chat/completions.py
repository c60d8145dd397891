"""Chat completions of one choice. A server adds SGLang's extensions, in `openai/chat.py`."""

import time
from collections.abc import Iterator

from rollout.dialects.chat.dialect import Dialect, Fields, Usage
from rollout.dialects.chat.reading import Delta, as_message
from rollout.dialects.openai.common import usage_fields


class ChatCompletions(Dialect):
    """It takes a reply as one delta."""

    ID_PREFIX = "chatcmpl-"

    def chat_fields(self) -> Fields:
        return self._fields

    def _envelope(self, kind: str, *choices: Fields) -> Fields:
        model, numbered = self._fields.get("model", ""), [{"index": 0} | x for x in choices]
        about = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        return about | {"choices": numbered}

    def events(self, delta: Delta, usage: Usage) -> Iterator[Fields]:
        message, finish = {"role": "assistant"} | as_message(delta), {"finish_reason": delta.finish}
        counts = {"usage": usage_fields(usage.prompt, usage.output, usage.cached)}
        self._whole = self._envelope("chat.completion", {"message": message} | finish) | counts
        chunk = "chat.completion.chunk"
        yield self._envelope(chunk, {"delta": message, "finish_reason": None})
        yield self._envelope(chunk, {"delta": {}} | finish)
        if self._fields.get("stream_options", {}).get("include_usage"):
            yield self._envelope(chunk) | counts

    def whole(self) -> Fields:
        return self._whole
