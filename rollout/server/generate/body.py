"""The body of `/generate`, and the requests that it stands for."""

from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct, json
from msgspec.structs import replace

from rollout.data.prompts import Prompt
from rollout.errors import InvalidInput
from rollout.frontend.intake import Intake
from rollout.frontend.requests import LiveRequest
from rollout.frontend.sessions import SessionParams
from rollout.protocol.messages import Logprobs, Processor
from rollout.protocol.sampling import Natural, SamplingParams
from rollout.protocol.settings import Count
from rollout.protocol.validation import convert, without_nulls

# Other unknown keys are ignored, as SGLang does. Ignoring these would give a wrong answer.
_UNSUPPORTED = (
    "video_data",
    "audio_data",
    "return_sampling_mask",
)

Value = TypeVar("Value")
Name = Annotated[str, Meta(max_length=1024)]


class GenerateBody(Struct, frozen=True):
    """A field that may be a list has one value for all prompts, or one for each."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: Annotated[
        dict[str, Any] | list[dict[str, Any]], Meta(description="see SamplingParams")
    ] = {}
    rid: Name | list[Name] | None = None
    resumed_tokens: Natural | list[Natural] = 0
    return_logprob: bool | list[bool] = False
    logprob_start_len: int | list[int] = -1
    top_logprobs_num: Natural | list[Natural] = 0
    token_ids_logprob: list[int | list[int] | None] = []
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    return_resumed_text: bool = False
    return_unmasked_logprob: bool = False
    session_params: SessionParams | None = None
    custom_logit_processor: str | list[str | None] | None = None
    input_embeds: list[list[Any]] | None = None
    image_data: str | list[Any] | None = None
    lora_path: str | list[str | None] | None = None
    return_hidden_states: bool = False
    return_routed_experts: bool = False
    stream: bool = False
    server_id: str | None = None


class _WireParams(Struct, frozen=True):
    """The keys of `sampling_params` that do not change what is sampled."""

    custom_params: dict[str, Any] = {}
    stream_interval: Count = 1
    spaces_between_special_tokens: bool = True  # fast tokenizers never add any
    beam_width: int = 1


def read_generate_body(fields: dict[str, Any]) -> GenerateBody:
    for name in _UNSUPPORTED:
        value = fields.get(name)
        if any(value) if isinstance(value, list) else value:
            raise InvalidInput(f"{name} is not supported")
    return convert(fields, GenerateBody)


def _read_params(fields: dict[str, Any]) -> tuple[SamplingParams, _WireParams]:
    fields = without_nulls(fields, keep=("max_new_tokens",))
    if fields.pop("structural_tag", None):
        raise InvalidInput("sampling_params.structural_tag is not supported")
    if isinstance(fields.get("json_schema"), dict):
        fields["json_schema"] = json.encode(fields["json_schema"]).decode()
    own = {name: fields.pop(name) for name in _WireParams.__struct_fields__ if name in fields}
    wire = convert(own, _WireParams, "sampling_params")
    if wire.beam_width > 1:
        raise InvalidInput("sampling_params.beam_width: beam search is not supported")
    return convert(fields, SamplingParams, "sampling_params"), wire


def prompt_fields(prompt: str | list[Any]) -> dict[str, Any]:
    """OpenAI has one field for texts and for ids, where `/generate` has two."""
    is_text = isinstance(prompt, str) or any(isinstance(each, str) for each in prompt[:1])
    return {"text" if is_text else "input_ids": prompt}


def is_nested(numbers: list[Any]) -> bool:
    return bool(numbers) and not isinstance(numbers[0], int | float)


def prompts_of(body: GenerateBody) -> tuple[list[Prompt], bool]:
    """The prompts, and whether they came as a batch."""
    if (body.text is None) == (body.input_ids is None):
        raise InvalidInput("give exactly one of text and input_ids")
    if body.input_ids is not None:
        if is_nested(body.input_ids):
            return list(convert(body.input_ids, list[list[int]], "input_ids")), True
        return [convert(body.input_ids, list[int], "input_ids")], False
    if not body.text:
        raise InvalidInput("text: the prompt is empty")
    return ([body.text], False) if isinstance(body.text, str) else (list(body.text), True)


def each_of(field: str, value: Value | list[Value], count: int) -> list[Value]:
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise InvalidInput(f"{field}: a list of {len(value)} for {count} prompts")
    return value


def _chosen_ids(body: GenerateBody, count: int) -> list[tuple[int, ...]]:
    field, ids = "token_ids_logprob", body.token_ids_logprob
    lists: list[Any] = each_of(field, ids, count) if is_nested(ids) else [ids] * count
    return [convert(each or (), tuple[int, ...], field) for each in lists]


def build_requests(
    body: GenerateBody,
    intake: Intake,
    history: list[int],
    additions: list[dict[str, Any]] | None = None,
) -> tuple[list[LiveRequest], bool]:
    """The requests, one prompt after another, and whether the reply is a list."""
    prompts, is_batch = prompts_of(body)
    count = len(prompts)
    fields = ("rid", "resumed_tokens", "return_logprob", "logprob_start_len", "top_logprobs_num")
    rids, resumed, wanted, starts, tops = (each_of(f, getattr(body, f), count) for f in fields)
    all_params = [_read_params(p) for p in each_of("sampling_params", body.sampling_params, count)]
    if len({params.n for params, _ in all_params}) > 1:
        raise InvalidInput("sampling_params.n must be the same for all prompts")
    if min(starts) < -1:
        raise InvalidInput("logprob_start_len must be -1 or a position in the prompt")

    lives: list[LiveRequest] = []
    adapters = each_of("lora_path", body.lora_path, count)
    taps: dict[str, Any] = {"hidden_states": "all"} if body.return_hidden_states else {}
    taps |= {"wants_routes": True} if body.return_routed_experts else {}
    processors = each_of("custom_logit_processor", body.custom_logit_processor, count)
    for index, chosen in enumerate(_chosen_ids(body, count)):
        (params, wire), rid, start = all_params[index], rids[index], starts[index]
        logprobs = Logprobs(kept=bool(wire.custom_params.get("return_top_p_token_ids")))
        if wanted[index]:
            logprobs = Logprobs(
                None if start < 0 else start,
                tops[index],
                chosen,
                logprobs.kept,
                body.return_unmasked_logprob,
            )
        interval = wire.stream_interval if body.stream else 0
        try:
            ids = history + intake.encode(prompts[index], is_addition=bool(history))
            processor = (
                Processor(chosen_name, wire.custom_params)
                if (chosen_name := processors[index])
                else None
            )
            requests = intake.requests(ids, params, logprobs, resumed[index], interval, processor)
        except InvalidInput as error:
            raise InvalidInput(f"{error} (prompt {index})" if is_batch else str(error)) from None
        is_shared = isinstance(body.rid, str)
        for sample, request in enumerate(requests):
            name = rid
            if rid and (params.n > 1 or (is_batch and is_shared)):
                name = f"{rid}_{len(lives) if is_shared else sample}"
            whole = replace(request, **taps, **(additions[index] if additions else {}))
            lives.append(LiveRequest(whole, name, family=rid or None))
            lives[-1].adapter_name = adapters[index]
    return lives, is_batch or len(lives) > 1


def wants_logprobs(body: GenerateBody, index: int, total: int) -> bool:
    """Whether the `index`-th of all `total` samples reports log-probabilities."""
    wanted = body.return_logprob
    return wanted[index * len(wanted) // total] if isinstance(wanted, list) else wanted
