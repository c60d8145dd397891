"""`/inference/v1/generate`: token ids in and out, with the log-probabilities that were sampled."""

import uuid
from array import array
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from rollout.dialects.common import (
    Endpoint,
    RequestId,
    Salt,
    convert_body,
    finish_reason,
    prompt_call,
)
from rollout.dialects.openai.common import (
    CommonBody,
    Completion,
    StreamOptions,
    finite,
    sampling_fields,
    to_call,
)
from rollout.dialects.vllm.fields import (
    prompt_logprobs,
    ranked,
    require_known_model,
    respelt,
    spelt_as_id,
)
from rollout.errors import InvalidInput
from rollout.protocol.generation import FLOAT_BYTES, ID_BYTES, GenerateCall, ReplyForm, SampleResult
from rollout.protocol.messages import Logprobs, Token
from rollout.protocol.sampling import Natural
from rollout.protocol.validation import convert, without_nulls

_ENTRY_BYTES = len('{"token":"token_id:","token_id":,"logprob":,"rank":},') + FLOAT_BYTES
_ENTRY_BYTES += 3 * ID_BYTES


class MediaPart(Struct):
    type: Literal["image_url"]
    url: str


class TokensBody(Struct, kw_only=True):
    token_ids: list[int]
    sampling_params: dict[str, Any] = {}
    model: str = ""
    request_id: RequestId | None = None
    content_parts: list[MediaPart] = []  # one for each placeholder in `token_ids`
    return_token_ids: bool = False  # of the prompt, with all of its images' tokens
    output_mode: Literal["tokens"] = "tokens"
    cache_salt: Salt | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None


class TokensSampling(CommonBody, frozen=True, kw_only=True):
    logprobs: Natural | None = None
    # These three say how vLLM hands over text and routes, and this reply has neither.
    output_kind: Literal[0, 1, 2] = 2
    detokenize: bool = True
    routed_experts_prompt_start: Natural = 0


def _logprobs(token: Token, count: int) -> dict[str, Any]:
    """vLLM names a token by `token_id` from 0.32 on, and by `token` before."""
    entries = [
        {"token": spelt_as_id(other), "token_id": other, "logprob": finite(value), "rank": rank}
        for other, (value, rank) in ranked(token, count).items()
    ]
    return entries[0] | {"top_logprobs": entries}


def translate(fields: dict[str, Any], endpoint: Endpoint) -> tuple[GenerateCall, Completion]:
    if fields.get("features"):
        raise InvalidInput("features holds vLLM's own tensors: send images as content_parts")
    outer = convert_body(fields, TokensBody)
    require_known_model(outer.model, endpoint)
    request_id = outer.request_id or uuid.uuid4().hex
    around = ("model", "cache_salt", "stream", "stream_options")
    flat = respelt(without_nulls(outer.sampling_params)) | {"rid": request_id}
    flat |= {name: fields[name] for name in around if name in fields}
    body = convert(flat, TokensSampling, "sampling_params")
    sampling = sampling_fields(flat, body, body.max_tokens)
    endpoint.check_batch(1, max(body.logprobs or 0, body.prompt_logprobs or 0))
    prompt = prompt_call(sampling, body.model, body.stream, body.custom_logit_processor, endpoint)
    prompt = replace(prompt, prompt=outer.token_ids, images=[x.url for x in outer.content_parts])
    has_masks = endpoint.settings.return_sampling_mask and prompt.params.cuts
    prompt = replace(prompt, logprobs=Logprobs(kept=has_masks))
    logprobs = Logprobs(top=body.logprobs or 0, replay=prompt.params.cuts)
    form = ReplyForm(0 if body.logprobs is None else 2 * _ENTRY_BYTES, _ENTRY_BYTES)

    def render(result: SampleResult) -> dict[str, Any]:
        tokens, count, finish = result.new_tokens, body.logprobs, result.latest.finish
        return {
            "token_ids": [token.id for token in tokens],
            "logprobs": None
            if count is None
            else {"content": (_logprobs(x, count) for x in tokens)},
            "sampling_mask": (list(array("i", x.kept or b"")) for x in tokens)
            if has_masks
            else None,
            "finish_reason": finish_reason(result),
            "stop_reason": finish.matched if finish else None,
            "weight_versions": result.latest.spans if finish else None,
        }

    def about_prompt(result: SampleResult) -> dict[str, Any]:
        about: dict[str, Any] = {"request_id": request_id, "output_mode": "tokens"}
        if body.prompt_logprobs is not None:
            about["prompt_logprobs"] = prompt_logprobs(result, body.prompt_logprobs, endpoint)
        if outer.return_token_ids:
            places = (image.positions for image in result.request.images)
            spans = [{"offset": own[0], "length": own[-1] - own[0] + 1} for own in places]
            about |= {
                "prompt_token_ids": result.request.prompt,
                "mm_placeholders": {"image": spans},
            }
        return about

    call = to_call(body, [prompt], logprobs, form, endpoint)
    return call, Completion(body, "generate", render, endpoint, about_prompt=about_prompt)
