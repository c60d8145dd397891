"""`/v1/chat/completions`, with tools and reasoning."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from rollout.data.prompts import as_messages
from rollout.dialects.chat.call import ChatCall, ChatReader
from rollout.dialects.chat.prompt import ChatPrompt
from rollout.dialects.chat.reading import as_message
from rollout.dialects.common import Endpoint
from rollout.dialects.meta_info import MetaInfos
from rollout.dialects.openai.common import (
    CommonBody,
    Completion,
    finite,
    sampling_fields,
    to_call,
)
from rollout.dialects.vllm.fields import prompt_logprobs, respelt, spelt_as_id
from rollout.errors import InvalidInput
from rollout.protocol.generation import (
    FLOAT_BYTES,
    ID_BYTES,
    TEXT_BYTES,
    Chat,
    GenerateCall,
    ReplyForm,
    SampleResult,
)
from rollout.protocol.messages import Logprobs, Token
from rollout.protocol.sampling import Natural
from rollout.protocol.validation import convert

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


def logprob_entry(logprob: float, text: str) -> dict[str, Any]:
    encoded = None if "\ufffd" in text else list(text.encode())  # None: half a character
    return {"token": text, "logprob": finite(logprob), "bytes": encoded}


@dataclass
class _ChatChoices:
    """Renders each sample as a choice: the whole message, or in a stream what is new."""

    body: ChatBody
    reader: ChatReader
    meta_infos: MetaInfos | None
    shows_ids: bool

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
            found = logprob_entry(logprob, self.reader.vocabulary.text_of(token))
            return found | {"token": spelt_as_id(token)} if self.shows_ids else found

        count = self.body.top_logprobs
        content = (
            entry(token.logprob, token.id)
            | {"top_logprobs": [entry(*pair) for pair in token.top_logprobs()[:count]]}
            for token in tokens
        )
        return {"content": content}


def read_chat(fields: dict[str, Any]) -> tuple[ChatCall, ChatBody]:
    body = convert(fields := respelt(fields), ChatBody)
    most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    sampling = sampling_fields(fields, body, most, ChatPrompt)
    call = ChatCall(
        convert(fields, ChatPrompt),
        sampling,
        body.model,
        body.stream,
        separates_reasoning=body.separate_reasoning,
        streams_reasoning=body.stream_reasoning,
        input_ids=body.input_ids,
        processor=body.custom_logit_processor,
    )
    return call, body


def translate(fields: dict[str, Any], endpoint: Endpoint) -> tuple[GenerateCall, Completion]:
    chat, body = read_chat(fields)
    if body.return_meta_info and body.stream:
        raise InvalidInput("return_meta_info excludes stream")
    endpoint.check_batch(1, body.top_logprobs)
    prompt, reader = chat.for_server(endpoint)
    if body.input_ids is not None and chat.prompt.messages:  # they still say where the images are
        images: list[str] = []
        as_messages(chat.prompt.messages, "messages", images)
        prompt = replace(prompt, images=images)
    if (shows_ids := body.speaks_vllm(endpoint)) and isinstance(prompt.prompt, Chat):
        # vLLM shows the model all tools, whatever the `tool_choice`.
        prompt = replace(prompt, prompt=replace(prompt.prompt, tools=chat.prompt.tools))

    def about_prompt(result: SampleResult) -> dict[str, Any]:
        about: dict[str, Any] = {}
        if body.return_token_ids:
            about["prompt_token_ids"] = result.request.prompt
        if body.prompt_logprobs is not None:
            about["prompt_logprobs"] = prompt_logprobs(result, body.prompt_logprobs, endpoint)
        return about

    logprobs = Logprobs(top=body.top_logprobs if body.logprobs else 0)
    entry = _ENTRY_BYTES + body.return_meta_info * (FLOAT_BYTES + ID_BYTES + len("[null],"))
    form = ReplyForm((entry + len('"top_logprobs":[],')) * body.logprobs, entry)
    call = to_call(body, [prompt], logprobs, form, endpoint)
    meta_infos = MetaInfos(endpoint) if body.return_meta_info else None
    choices = _ChatChoices(body, reader, meta_infos, shows_ids)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return call, Completion(body, kind, choices.render, endpoint, meta_infos is None, about_prompt)
