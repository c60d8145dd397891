"""What chat and plain completions share: sampling fields, the envelope and usage."""

import time
import uuid
from collections.abc import Callable
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollout.dialects.common import Endpoint, RequestId, read_sampling
from rollout.errors import InvalidInput
from rollout.protocol.generation import ID_BYTES, GenerateCall, PromptCall, ReplyForm, SampleResult
from rollout.protocol.messages import Logprobs, Processor
from rollout.protocol.sampling import Natural, SamplingParams

NO_CHANCE = -9999.0  # how OpenAI writes a log-probability of minus infinity


class NamedSchema(Struct):
    schema: dict[str, Any] = {}


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class CommonBody(Struct, kw_only=True):
    """Besides these, every key of `/generate`'s `sampling_params` may stand at the top level."""

    model: str = ""
    max_tokens: Natural | None = None
    seed: int | None = None
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    stop: str | list[str] | None = None
    response_format: ResponseFormat = msgspec.field(default_factory=ResponseFormat)
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    rid: RequestId | None = None
    lora_path: str | None = None
    custom_logit_processor: str | None = None


def sampling_fields(
    fields: dict[str, Any], body: CommonBody, max_tokens: int | None
) -> dict[str, Any]:
    """The body's fields that say how to sample, under our names for them."""
    names = (*SamplingParams.__struct_fields__, "custom_params", "stream_interval")
    params = {"max_new_tokens": max_tokens} | {
        name: fields[name] for name in names if name in fields
    }
    if body.seed is not None:
        params["sampling_seed"] = body.seed
    if (form := body.response_format).type == "json_object":
        params["json_schema"] = '{"type": "object"}'
    elif form.type == "json_schema":
        if form.json_schema is None:
            raise InvalidInput("response_format.json_schema is missing")
        params["json_schema"] = msgspec.json.encode(form.json_schema.schema).decode()
    return params


def to_call(
    body: CommonBody,
    sampling: dict[str, Any],
    prompts: list[Any],
    logprobs: Logprobs,
    form: ReplyForm,
    endpoint: Endpoint,
    is_batch: bool = False,
) -> GenerateCall:
    params, extras = read_sampling(sampling, endpoint)
    processor = body.custom_logit_processor
    options = PromptCall(
        [],
        params,
        replace(logprobs, kept=extras.wants_kept_ids),
        rid=body.rid,
        adapter=body.lora_path,
        stream_interval=extras.stream_interval if body.stream else 0,
        processor=Processor(processor, extras.custom_params) if processor else None,
    )
    if body.return_token_ids:
        form = replace(form, prompt_token_bytes=form.prompt_token_bytes + ID_BYTES)
    calls = [replace(options, prompt=prompt) for prompt in prompts]
    return GenerateCall(calls, is_batch, form=form)


RenderChoice = Callable[[SampleResult], dict[str, Any]]  # a sample's new part as a choice


class Completion:
    """The reply to one call: whole, or as the chunks of a stream. Both are lazy JSON."""

    def __init__(
        self, body: CommonBody, kind: str, render: RenderChoice, endpoint: Endpoint
    ) -> None:
        self.is_streamed = body.stream
        self._body = body
        self._render = render
        self._latest: dict[int, SampleResult] = {}  # by sample
        settings = endpoint.settings
        self._envelope = {
            "id": body.rid or uuid.uuid4().hex,
            "object": kind,
            "created": int(time.time()),
            "model": body.model or settings.served_model_name or settings.model_path,
        }

    def _choice(self, result: SampleResult) -> dict[str, Any]:
        choice = self._render(result) | {"index": result.index}
        if self._body.return_token_ids:
            choice["token_ids"] = [token.id for token in result.new_tokens]
            if result.latest.finish:
                choice["prompt_token_ids"] = result.request.prompt
                choice["weight_versions"] = result.latest.spans
                choice["sampling_seed"] = result.request.seed
        return choice

    def _usage(self) -> dict[str, Any]:
        results = self._latest.values()
        firsts = [each for each in results if each.index % each.request.params.n == 0]
        prompt = sum(len(each.request.prompt) for each in firsts)  # a prompt counts once
        output = sum(len(each.tokens) for each in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": sum(x.latest.cached_tokens for x in firsts)},
        }

    def whole(self, results: list[SampleResult]) -> dict[str, Any]:
        self._latest = dict(enumerate(results))
        choices = map(self._choice, results)
        return self._envelope | {"choices": choices, "usage": self._usage()}

    def chunk(self, result: SampleResult) -> dict[str, Any]:
        self._latest[result.index] = result
        return self._envelope | {"choices": iter([self._choice(result)])}

    def last_chunks(self) -> list[dict[str, Any]]:
        usage = self._envelope | {"choices": [], "usage": self._usage()}
        return [usage] if self._body.stream_options.include_usage else []


def finish_reason(result: SampleResult) -> str | None:
    return result.latest.finish.type if result.latest.finish else None


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, NO_CHANCE)
