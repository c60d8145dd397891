"""What chat and plain completions share: sampling fields, the envelope and usage."""

import time
import uuid
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from rollout.dialects.chat.prompt import ResponseFormat
from rollout.dialects.common import (
    UNSUPPORTED,
    Endpoint,
    RequestId,
    RequestOptions,
    SamplingExtras,
    refuse_unknown,
)
from rollout.dialects.meta_info import routed_experts
from rollout.dialects.vllm.fields import require_known_model
from rollout.errors import InvalidInput
from rollout.protocol.generation import (
    FLOAT_BYTES,
    ID_BYTES,
    GenerateCall,
    PromptCall,
    ReplyForm,
    SampleResult,
)
from rollout.protocol.messages import Logprobs
from rollout.protocol.sampling import Natural, SamplingParams
from rollout.protocol.validation import refuse_fields

NO_CHANCE = -9999.0  # how OpenAI writes a log-probability of minus infinity
_RANKED_BYTES = len('"":{"logprob":,"rank":,"decoded_token":""},') + FLOAT_BYTES + 3 * ID_BYTES
_SYNONYMS = (
    ("seed", "sampling_seed"),
    ("max_tokens", "max_new_tokens"),
    ("max_completion_tokens", "max_new_tokens"),
)


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class CommonBody(RequestOptions, frozen=True, kw_only=True):
    """Besides these, every key of `/generate`'s `sampling_params` may stand at the top level."""

    model: str = ""
    max_tokens: Natural | None = None
    min_tokens: Natural = 0
    seed: int | None = None
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    stop: str | list[str] | None = None
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None  # None: as the server was started
    prompt_logprobs: Natural | None = None
    return_input_ids_in_sglext: bool = False
    return_output_ids_in_sglext: bool = False
    rid: RequestId | None = None
    lora_path: str | None = None
    custom_logit_processor: str | None = None

    def speaks_vllm(self, endpoint: Endpoint) -> bool:
        """Only vLLM's clients ask for tokens as ids, so they also get its other habits."""
        given = self.return_tokens_as_token_ids
        return endpoint.settings.return_tokens_as_token_ids if given is None else given


def sampling_fields(
    fields: dict[str, Any], body: CommonBody, max_tokens: int | None, *also_read: type[Struct]
) -> dict[str, Any]:
    """Return the sampling fields that the body sets, under the names of `SamplingParams`."""
    refuse_fields(fields, (*UNSUPPORTED, "structural_tag"))
    refuse_unknown(fields, type(body), SamplingParams, SamplingExtras, *also_read)
    for one, other in _SYNONYMS:
        if fields.get(one) is not None and fields.get(other) not in (None, fields[one]):
            raise InvalidInput(f"{one} and {other} mean the same, but differ: give one")
    if fields.get("json_schema") and body.response_format.type != "text":
        raise InvalidInput("json_schema excludes response_format")
    names = (*SamplingParams.__struct_fields__, "custom_params", "stream_interval", "beam_width")
    params = {"max_new_tokens": max_tokens} | {
        name: fields[name] for name in names if name in fields
    }
    if body.min_tokens:
        if params.get("min_new_tokens") not in (None, 0, body.min_tokens):
            raise InvalidInput("min_tokens and min_new_tokens mean the same, but differ: give one")
        params["min_new_tokens"] = body.min_tokens
    if body.seed is not None:
        params["sampling_seed"] = body.seed
    if schema := body.response_format.as_json_schema("response_format"):
        params["json_schema"] = schema
    return params


def to_call(
    body: CommonBody,
    calls: list[PromptCall],
    logprobs: Logprobs,
    form: ReplyForm,
    endpoint: Endpoint,
    is_batch: bool = False,
) -> GenerateCall:
    """Add the body's options to the calls of its prompts."""
    if body.speaks_vllm(endpoint):
        require_known_model(body.model, endpoint)
    logprobs = replace(logprobs, kept=calls[0].logprobs.kept)
    if endpoint.settings.logprobs_mode and calls[0].params.cuts:
        logprobs = replace(logprobs, replay=True)
    if (count := body.prompt_logprobs) is not None:
        endpoint.check_limit("prompt_logprobs", count, "max_top_logprobs")
        logprobs = replace(logprobs, prompt_start=0, top=max(logprobs.top, count))
        entry = max(form.entry_bytes, _RANKED_BYTES)
        form = replace(form, logprob_bytes=max(form.logprob_bytes, entry), entry_bytes=entry)
    adapter = calls[0].adapter or body.lora_path
    calls = [replace(call, logprobs=logprobs, rid=body.rid, adapter=adapter) for call in calls]
    if body.return_token_ids or body.return_prompt_token_ids:
        form = replace(form, prompt_token_bytes=form.prompt_token_bytes + ID_BYTES)
    return GenerateCall(
        body.apply_to(calls, endpoint), is_batch, session=body.session_params, form=form
    )


RenderChoice = Callable[[SampleResult], dict[str, Any]]  # a sample's new part as a choice


class Completion:
    """The reply to one call: whole, or as the chunks of a stream. Both are lazy JSON."""

    def __init__(
        self,
        body: CommonBody,
        kind: str,
        render: RenderChoice,
        endpoint: Endpoint,
        has_routes: bool = True,
        about_prompt: RenderChoice = lambda _: {},
    ) -> None:
        """`has_routes` puts the routed experts in `sglext`, and not in each choice.

        `about_prompt` gives more fields beside the choices, once a sample has ended.
        """
        self._about_prompt = about_prompt
        self._has_routes = has_routes
        self.is_streamed = body.stream
        self._body = body
        self._render = render
        self._latest: dict[int, SampleResult] = {}  # by sample
        self._hidden_size = endpoint.spec.hidden_size
        settings = endpoint.settings
        self._envelope = {
            "id": body.rid or uuid.uuid4().hex,
            "object": kind,
            "created": int(time.time()),
            "model": body.model or settings.served_model_name or settings.model_path,
        }

    def _choice(self, result: SampleResult) -> dict[str, Any]:
        body = self._body
        finish = result.latest.finish
        choice = self._render(result) | {"index": result.index}
        choice["matched_stop"] = finish.matched if finish else None
        if body.return_token_ids:
            choice["token_ids"] = [token.id for token in result.new_tokens]
        if finish and (body.return_token_ids or body.return_prompt_token_ids):
            choice["prompt_token_ids"] = result.request.prompt
        if finish and body.return_token_ids:
            choice["weight_versions"] = result.latest.spans
            choice["sampling_seed"] = result.request.seed
        if finish and body.return_hidden_states:  # of the last step after the prompt's, if any
            rows = np.frombuffer(result.latest.hidden_states, "<f4").reshape(-1, self._hidden_size)
            choice["hidden_states"] = rows[len(result.request.prompt) :][-1:].flatten().tolist()
        return choice

    def _extension(self) -> dict[str, Any]:
        """Return SGLang's `sglext`, if asked for. Its routed experts are the first sample's."""
        results = [self._latest[index] for index in sorted(self._latest)]
        found: dict[str, Any] = {}
        if self._has_routes and (routes := routed_experts(results[0])):
            found["routed_experts"] = routes
        if self._body.return_input_ids_in_sglext:
            found["input_ids"] = results[0].request.prompt
        if self._body.return_output_ids_in_sglext:
            found["output_ids"] = ([token.id for token in each.tokens] for each in results)
        return {"sglext": found} if found else {}

    def _usage(self) -> dict[str, Any]:
        results = self._latest.values()
        firsts = [each for each in results if each.index % each.request.params.n == 0]
        prompt = sum(len(each.request.prompt) for each in firsts)  # a prompt counts once
        output = sum(len(each.tokens) for each in results)
        return usage_fields(prompt, output, sum(each.latest.cached_tokens for each in firsts))

    def whole(self, results: list[SampleResult]) -> dict[str, Any]:
        self._latest = dict(enumerate(results))
        choices = map(self._choice, results)
        whole = self._envelope | {"choices": choices, "usage": self._usage()}
        return whole | self._extension() | self._about_prompt(results[0])

    def chunk(self, result: SampleResult) -> dict[str, Any]:
        self._latest[result.index] = result
        usage = {"usage": self._usage()} if self._body.stream_options.continuous_usage_stats else {}
        about = self._about_prompt(result) if result.latest.finish else {}
        return self._envelope | {"choices": iter([self._choice(result)])} | usage | about

    def last_chunks(self) -> list[dict[str, Any]]:
        usage = {"usage": self._usage()} if self._body.stream_options.include_usage else {}
        return [
            self._envelope | {"choices": []} | part for part in (self._extension(), usage) if part
        ]


def usage_fields(prompt: int, output: int, cached: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, NO_CHANCE)
