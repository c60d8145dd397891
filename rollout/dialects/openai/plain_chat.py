"""Chat completions without SGLang's extensions, as an episode's address speaks them."""

import time
from collections.abc import Iterator
from dataclasses import replace

from rollout.dialects.chat.call import ChatCall
from rollout.dialects.chat.dialect import Dialect, Fields, Usage
from rollout.dialects.chat.reading import Delta, as_message
from rollout.dialects.openai.chat import logprob_entry, read_chat
from rollout.dialects.openai.common import usage_fields
from rollout.errors import InvalidInput
from rollout.protocol.validation import refuse_fields

_REFUSED = (
    *("input_ids", "lora_path", "custom_logit_processor", "return_tokens_as_token_ids"),
    *("custom_params", "session_params", "return_prompt_token_ids"),
    *("return_meta_info", "return_hidden_states", "return_routed_experts", "functions"),
    *("return_input_ids_in_sglext", "return_output_ids_in_sglext", "web_search_options", "audio"),
)


class ChatCompletions(Dialect):
    """It has one choice, and takes the whole reply as one delta."""

    ID_PREFIX = "chatcmpl-"

    def read_call(self) -> ChatCall:
        refuse_fields(self._fields, _REFUSED)
        call, self._body = read_chat(self._fields)
        if self._body.prompt_logprobs is not None:
            raise InvalidInput("prompt_logprobs is not supported")
        shows_tokens = self._body.logprobs or self._body.return_token_ids
        return replace(call, top_logprobs=self._body.top_logprobs if shows_tokens else None)

    def _shown(self, usage: Usage) -> Fields:
        entries = [
            logprob_entry(token.logprob, token.text)
            | {"top_logprobs": [logprob_entry(other.logprob, other.text) for other in token.top]}
            for token in usage.tokens
        ]
        shown: Fields = {"logprobs": {"content": entries}} if self._body.logprobs else {}
        if self._body.return_token_ids:
            shown |= {
                "token_ids": [x.id for x in usage.tokens],
                "prompt_token_ids": usage.prompt_ids,
            }
        return shown

    def _envelope(self, kind: str, *choices: Fields) -> Fields:
        model, numbered = self._fields.get("model", ""), [{"index": 0} | x for x in choices]
        about = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        return about | {"choices": numbered}

    def events(self, delta: Delta, usage: Usage) -> Iterator[Fields]:
        message, finish = {"role": "assistant"} | as_message(delta), {"finish_reason": delta.finish}
        counts = {"usage": usage_fields(usage.prompt, usage.output, usage.cached)}
        shown = self._shown(usage)
        self._whole = (
            self._envelope("chat.completion", {"message": message} | finish | shown) | counts
        )
        chunk = "chat.completion.chunk"
        yield self._envelope(chunk, {"delta": message, "finish_reason": None} | shown)
        yield self._envelope(chunk, {"delta": {}} | finish)
        if self._fields.get("stream_options", {}).get("include_usage"):
            yield self._envelope(chunk) | counts

    def whole(self) -> Fields:
        return self._whole
