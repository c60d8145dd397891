"""The body of `/generate`, and the call that it stands for."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from rollout.dialects.common import (
    Endpoint,
    RequestId,
    RequestOptions,
    convert_body,
    each_of,
    is_nested,
    one_or_many,
    read_prompts,
    read_sampling,
)
from rollout.errors import InvalidInput
from rollout.protocol.generation import (
    FLOAT_BYTES,
    ID_BYTES,
    TEXT_BYTES,
    Embeddings,
    GenerateCall,
    PromptCall,
    ReplyForm,
)
from rollout.protocol.messages import Logprobs, Processor
from rollout.protocol.sampling import GREEDY_BELOW, Natural
from rollout.protocol.validation import convert, without_nulls


class GenerateBody(RequestOptions, frozen=True, kw_only=True):
    """A field that may be a list has one value for all prompts, or one for each."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: Annotated[
        dict[str, Any] | list[dict[str, Any]], Meta(description="see SamplingParams")
    ] = {}  # noqa: RUF012
    rid: RequestId | list[RequestId] | None = None
    resumed_tokens: Natural | list[Natural] = 0
    return_logprob: bool | list[bool] = False
    logprob_start_len: int | list[int] = -1
    top_logprobs_num: Natural | list[Natural] = 0
    token_ids_logprob: list[int | list[int] | None] = []  # noqa: RUF012
    return_text_in_logprobs: bool = False
    return_resumed_text: bool = False
    return_unmasked_logprob: bool = False
    return_replay: bool = False
    input_logprob_temperature: Annotated[float, Meta(ge=GREEDY_BELOW, le=1e9)] = 1.0
    skip_queue: bool = False
    custom_logit_processor: str | list[str | None] | None = None
    input_embeds: list[list[Any]] | None = None
    image_data: str | list[Any] | None = None
    lora_path: str | list[str | None] | None = None
    stream: bool = False
    server_id: str | None = None
    max_decode_seconds: Annotated[float, Meta(ge=0)] | None = None


class VertexBody(Struct):
    instances: list[Annotated[dict[str, Any], Meta(description="text or input_ids")]]
    parameters: Annotated[dict[str, Any], Meta(description="other fields of /generate")] = {}


def from_vertex(vertex: VertexBody) -> GenerateBody:
    """Vertex lists the prompts apart from the other fields, and never streams."""
    for instance in vertex.instances:
        if others := without_nulls(instance).keys() - {"text", "input_ids", "input_embeds"}:
            raise InvalidInput(f"instances: {min(others)} is not supported in an instance")
    given = [key for key in ("input_embeds", "text") if vertex.instances[0].get(key) is not None]
    field = given[0] if given else "input_ids"
    prompts = {field: [instance.get(field) for instance in vertex.instances]}
    fields = without_nulls(vertex.parameters) | prompts | {"stream": False}
    return convert_body(fields, GenerateBody)


def _read_embeddings(body: GenerateBody, width: int) -> tuple[list[Embeddings], bool]:
    if body.text is not None or body.input_ids is not None or body.logprob_start_len != -1:
        raise InvalidInput("input_embeds excludes text, input_ids and logprob_start_len")
    given: Any = body.input_embeds
    is_batch = bool(given) and is_nested(given[0])
    checked = convert(given if is_batch else [given], list[list[list[float]]], "input_embeds")
    if not all(rows and all(len(row) == width for row in rows) for rows in checked):
        raise InvalidInput(f"input_embeds must have rows of {width} numbers")
    arrays = list(map(np.array, checked))
    if any(np.abs(rows).max() > np.finfo(np.float32).max for rows in arrays):
        raise InvalidInput("input_embeds has numbers that are too large for float32")
    return [Embeddings(rows.astype("<f4").tobytes(), len(rows)) for rows in arrays], is_batch


def _images(body: GenerateBody, count: int, is_batch: bool) -> list[list[str]]:
    if not any(one_or_many(body.image_data)):
        return [[]] * count
    given = body.image_data if is_batch else [body.image_data]
    if not isinstance(given, list) or len(given) != count:
        raise InvalidInput("image_data must have one entry for each prompt of a batch")
    listed = ([own] if isinstance(own, str) else own or [] for own in given)
    return [convert(own, list[str], "image_data") for own in listed]


def _logprobs(body: GenerateBody, count: int) -> list[Logprobs]:
    field = "token_ids_logprob"
    ids = body.token_ids_logprob
    lists: list[Any] = each_of(field, ids, count) if is_nested(ids) else [ids] * count
    chosen = [convert(each or (), tuple[int, ...], field) for each in lists]
    starts = each_of("logprob_start_len", body.logprob_start_len, count)
    if min(starts) < -1:
        raise InvalidInput("logprob_start_len must be -1 or a position in the prompt")
    tops = each_of("top_logprobs_num", body.top_logprobs_num, count)
    wanted = each_of("return_logprob", body.return_logprob, count)
    shared = Logprobs(
        unmasked=body.return_unmasked_logprob, prompt_temperature=body.input_logprob_temperature
    )
    return [
        replace(shared, prompt_start=None if start < 0 else start, top=top, ids=ids)
        if wants
        else Logprobs()
        for wants, start, top, ids in zip(wanted, starts, tops, chosen, strict=True)
    ]


def _form(body: GenerateBody) -> ReplyForm:
    entry = FLOAT_BYTES + ID_BYTES + len("[null],") + TEXT_BYTES * body.return_text_in_logprobs
    return ReplyForm(
        logprob_bytes=entry * any(one_or_many(body.return_logprob)),
        entry_bytes=entry,
        prompt_token_bytes=ID_BYTES * body.return_prompt_token_ids,
    )


def to_call(body: GenerateBody, endpoint: Endpoint) -> GenerateCall:
    if body.return_text_in_logprobs and endpoint.vocabulary is None:
        raise InvalidInput("return_text_in_logprobs: the server has no tokenizer")
    if body.return_replay and any(one_or_many(body.custom_logit_processor)):
        raise InvalidInput("return_replay: no trainer can replay a custom_logit_processor")
    if body.input_embeds is None:
        prompts, is_batch = read_prompts(body.text, body.input_ids)
    else:
        prompts, is_batch = _read_embeddings(body, endpoint.spec.hidden_size)
    count = len(prompts)
    shared = [
        [body.sampling_params] if isinstance(body.sampling_params, dict) else [],
        [] if is_nested(body.token_ids_logprob) else body.token_ids_logprob,
    ]
    endpoint.check_batch(count, max(one_or_many(body.top_logprobs_num), default=0), shared)

    fields = each_of("sampling_params", body.sampling_params, count)
    if isinstance(body.sampling_params, dict):
        samplings = [read_sampling(body.sampling_params, endpoint)] * count
    else:
        samplings = [read_sampling(own, endpoint) for own in fields]
    if len({params.n for params, _ in samplings}) > 1:
        raise InvalidInput("sampling_params.n must be the same for all prompts")
    rids = each_of("rid", body.rid, count)
    resumed = each_of("resumed_tokens", body.resumed_tokens, count)
    adapters = each_of("lora_path", body.lora_path, count)
    processors = each_of("custom_logit_processor", body.custom_logit_processor, count)
    logprobs = _logprobs(body, count)
    images = _images(body, count, is_batch)
    calls = [
        PromptCall(
            prompts[index],
            params,
            replace(logprobs[index], kept=extras.wants_kept_ids, replay=body.return_replay),
            rid=rids[index],
            images=images[index],
            adapter=adapters[index],
            resumed_tokens=resumed[index],
            stream_interval=extras.stream_interval if body.stream else 0,
            processor=Processor(name, extras.custom_params)
            if (name := processors[index])
            else None,
            skips_queue=body.skip_queue,
            max_decode_seconds=body.max_decode_seconds,
        )
        for index, (params, extras) in enumerate(samplings)
    ]
    return GenerateCall(
        body.apply_to(calls, endpoint),
        is_batch,
        has_one_rid=isinstance(body.rid, str),
        session=body.session_params,
        server_id=body.server_id,
        includes_resumed_text=body.return_resumed_text,
        form=_form(body),
    )
