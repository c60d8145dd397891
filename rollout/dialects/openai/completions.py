"""`/v1/completions`."""

import itertools
from typing import Any

from msgspec.structs import replace

from rollout.dialects.common import Endpoint, finish_reason, prompt_call, read_texts_or_ids
from rollout.dialects.openai.common import (
    CommonBody,
    Completion,
    finite,
    sampling_fields,
    to_call,
)
from rollout.dialects.vllm.fields import prompt_logprobs, ranked, respelt, spelt_as_id
from rollout.errors import InvalidInput
from rollout.protocol.generation import (
    FLOAT_BYTES,
    ID_BYTES,
    TEXT_BYTES,
    GenerateCall,
    ReplyForm,
    SampleResult,
)
from rollout.protocol.messages import Logprobs, Token
from rollout.protocol.sampling import Natural
from rollout.protocol.validation import convert


class CompletionBody(CommonBody, frozen=True, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: Natural | None = 16
    logprobs: Natural | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""


class _TextChoices:
    def __init__(self, body: CompletionBody, endpoint: Endpoint) -> None:
        self._body = body
        self._endpoint = endpoint
        self._vocabulary = endpoint.vocabulary
        self._shows_ids = body.speaks_vllm(endpoint)
        self._offsets: dict[int, int] = {}  # by sample: where in its text the next token begins

    def render(self, result: SampleResult) -> dict[str, Any]:
        text = result.new_text
        prompt = list[Token]()
        if result.index not in self._offsets:
            self._offsets[result.index] = 0
            prompt = result.scored_prompt if self._body.echo else []
            if self._body.echo and self._vocabulary:
                text = self._vocabulary.decode(result.request.prompt, skip_special=True) + text
        logprobs = None if self._body.logprobs is None else self._logprobs(prompt, result)
        choice = {"text": text, "logprobs": logprobs, "finish_reason": finish_reason(result)}
        if (count := self._body.prompt_logprobs) is None or not result.latest.finish:
            return choice
        return choice | {"prompt_logprobs": prompt_logprobs(result, count, self._endpoint)}

    def _text_of(self, token: int, begins_text: bool) -> str:
        if self._vocabulary is None:
            return spelt_as_id(token)
        return self._vocabulary.decode([token]) if begins_text else self._vocabulary.text_of(token)

    def _top(self, token: Token, begins_text: bool) -> dict[str, float | None] | None:
        """The best comes last, so that it wins where two tokens have one text."""
        count = self._body.logprobs or 0
        if self._shows_ids and token.logprob is not None:  # vLLM lists the sampled token too
            return {spelt_as_id(k): finite(value) for k, (value, _) in ranked(token, count).items()}
        return {
            self._text_of(other, begins_text) or spelt_as_id(other): finite(value)
            for value, other in reversed(token.top_logprobs()[:count])
        } or None

    def _logprobs(self, prompt: list[Token], result: SampleResult) -> dict[str, Any]:
        vocabulary = self._vocabulary
        tokens = prompt + result.new_tokens
        is_shown = [bool(vocabulary and token.id not in vocabulary.special) for token in tokens]
        # An echoed prompt's first word lacks the space that SentencePiece put before it.
        first = next((index for index in range(len(prompt)) if is_shown[index]), None)
        texts = [self._text_of(token.id, index == first) for index, token in enumerate(tokens)]
        lengths = [len(text) * shown for text, shown in zip(texts, is_shown, strict=True)]
        *offsets, self._offsets[result.index] = itertools.accumulate(
            lengths, initial=self._offsets[result.index]
        )
        tops = (self._top(token, index == first) for index, token in enumerate(tokens))
        return {
            "tokens": [spelt_as_id(token.id) for token in tokens] if self._shows_ids else texts,
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "text_offset": offsets,
            "top_logprobs": tops if self._shows_ids or (self._body.logprobs and tokens) else None,
        }


def translate(fields: dict[str, Any], endpoint: Endpoint) -> tuple[GenerateCall, Completion]:
    body = convert(fields := respelt(fields), CompletionBody)
    if body.suffix or body.best_of not in (None, body.n):
        raise InvalidInput("suffix, and a best_of other than n, are not supported")
    prompts, is_batch = read_texts_or_ids(body.prompt)
    sampling = sampling_fields(fields, body, body.max_tokens)
    endpoint.check_batch(len(prompts), body.logprobs or 0, sampling)
    logprobs = Logprobs()
    if body.logprobs is not None:
        logprobs = Logprobs(prompt_start=0 if body.echo else None, top=body.logprobs)
    entry = len('"":,') + TEXT_BYTES + FLOAT_BYTES
    form = ReplyForm(
        logprob_bytes=0 if body.logprobs is None else entry + ID_BYTES,  # and its offset
        entry_bytes=entry,
        prompt_token_bytes=TEXT_BYTES * body.echo,
    )
    shared = prompt_call(sampling, body.model, body.stream, body.custom_logit_processor, endpoint)
    calls = [replace(shared, prompt=prompt) for prompt in prompts]
    call = to_call(body, calls, logprobs, form, endpoint, is_batch)
    render = _TextChoices(body, endpoint).render
    return call, Completion(body, "text_completion", render, endpoint)
