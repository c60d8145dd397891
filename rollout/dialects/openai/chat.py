"""`/v1/chat/completions`, with tools and reasoning."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from rollout.data.prompts import as_messages
from rollout.dialects.chat.reading import Delta, ReplyReader, as_message, prepare_reading, style_of
from rollout.dialects.common import Endpoint
from rollout.dialects.meta_info import MetaInfos
from rollout.dialects.openai.common import (
    CommonBody,
    Completion,
    finish_reason,
    finite,
    sampling_fields,
    to_call,
)
from rollout.dialects.openai.prompt import ChatPrompt, Thinking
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
from rollout.text.detokenizer import Vocabulary
from rollout.text.parsers import (
    opens_reasoning,
)

# A token's text stands once as a string and once as a list of numbers.
_ENTRY_BYTES = len('{"token":"","logprob":,"bytes":[]},') + FLOAT_BYTES + 5 * TEXT_BYTES


class ChatBody(CommonBody, frozen=True, kw_only=True):
    """Besides these, it has the fields of `ChatPrompt`."""

    input_ids: list[int] | None = None  # the prompt, in place of the rendered messages
    max_completion_tokens: Natural | None = None
    logprobs: bool = False
    top_logprobs: Natural = 0
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    return_meta_info: bool = False


@dataclass
class ChatReader:
    """Reads each sample of a call."""

    vocabulary: Vocabulary
    fresh: ReplyReader
    readers: dict[int, ReplyReader] = field(default_factory=dict)  # by sample

    def read(self, result: SampleResult) -> Delta:
        request = result.request
        if result.index not in self.readers:
            self.readers[result.index] = dataclasses.replace(self.fresh)
        if grammar := request.grammar:
            is_open = grammar.follows_reasoning
        else:
            is_open = opens_reasoning(self.vocabulary, request.prompt)
        reader = self.readers[result.index]
        return reader.read(result.text or "", finish_reason(result), is_open, bool(grammar))


@dataclass
class _ChatChoices:
    """Renders each sample as a choice: the whole message, or in a stream what is new."""

    body: ChatBody
    reader: ChatReader
    meta_infos: MetaInfos | None

    def render(self, result: SampleResult) -> dict[str, Any]:
        role = {} if result.index in self.reader.readers else {"role": "assistant"}
        delta = self.reader.read(result)
        choice: dict[str, Any] = {
            "delta" if self.body.stream else "message": role | as_message(delta),
            "logprobs": self._logprobs(result.new_tokens) if self.body.logprobs else None,
            "finish_reason": delta.finish,
        }
        if self.meta_infos:
            choice["meta_info"] = self.meta_infos.render(result, self.body.logprobs)
        if self.body.return_token_ids and not self.body.stream:
            choice["response_token_ids"] = [token.id for token in result.tokens]
        return choice

    def _logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        def entry(logprob: float, token: int) -> dict[str, Any]:
            text = self.reader.vocabulary.text_of(token)
            encoded = None if "\ufffd" in text else list(text.encode())  # None: half a character
            return {"token": text, "logprob": finite(logprob), "bytes": encoded}

        content = (
            entry(token.logprob, token.id)
            | {"top_logprobs": [entry(*pair) for pair in token.top_logprobs()]}
            for token in tokens
        )
        return {"content": content}


def requested_sampling(fields: dict[str, Any], body: ChatBody) -> dict[str, Any]:
    most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    sampling = sampling_fields(fields, body, most, ChatPrompt)
    for field_name in ("reasoning", "thinking"):
        if given := fields.get(field_name):
            convert(given, Thinking, field_name).check_budget(
                field_name, sampling["max_new_tokens"]
            )
    return sampling


def read_call(
    fields: dict[str, Any], endpoint: Endpoint
) -> tuple[GenerateCall, ChatBody, ChatReader]:
    body = convert(fields, ChatBody)
    if (vocabulary := endpoint.vocabulary) is None:
        raise InvalidInput("messages: the server was started with --skip-tokenizer-init")
    sampling = endpoint.sampling_defaults | requested_sampling(fields, body)
    prompt = convert(fields, ChatPrompt)
    if body.return_meta_info and body.stream:
        raise InvalidInput("return_meta_info excludes stream")
    endpoint.check_batch(1, body.top_logprobs)
    reader = prepare_reading(prompt, sampling, style_of(endpoint.settings, vocabulary))
    reader.separates_reasoning = body.separate_reasoning
    reader.streams_reasoning = body.stream_reasoning

    logprobs = Logprobs(top=body.top_logprobs if body.logprobs else 0)
    entry = _ENTRY_BYTES + body.return_meta_info * (FLOAT_BYTES + ID_BYTES + len("[null],"))
    form = ReplyForm((entry + len('"top_logprobs":[],')) * body.logprobs, entry)
    given = prompt.to_chat() if body.input_ids is None else body.input_ids
    call = to_call(body, sampling, [given], logprobs, form, endpoint)
    if body.input_ids is not None and prompt.messages:  # they still say where the images are
        images: list[str] = []
        as_messages(prompt.messages, "messages", images)
        call = replace(call, prompts=[replace(call.prompts[0], images=images)])
    return call, body, ChatReader(vocabulary, reader)


def translate(fields: dict[str, Any], endpoint: Endpoint) -> tuple[GenerateCall, Completion]:
    call, body, reader = read_call(fields, endpoint)
    meta_infos = MetaInfos(endpoint) if body.return_meta_info else None
    choices = _ChatChoices(body, reader, meta_infos)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return call, Completion(body, kind, choices.render, endpoint, has_routes=meta_infos is None)
