"""What the dialects read alike: prompts, sampling parameters, and the limits of one call.

Limits are checked here, before anything is tokenised or copied for each sample.
"""

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct, json
from msgspec.structs import replace

from rollout.errors import InvalidInput, flag_of, name_some
from rollout.protocol.generation import PromptCall, SampleResult, SessionParams
from rollout.protocol.messages import Logprobs, Processor
from rollout.protocol.model_spec import ModelSpec
from rollout.protocol.replay import Numerics
from rollout.protocol.sampling import Natural, SamplingParams
from rollout.protocol.settings import LARGEST, Count, Settings
from rollout.protocol.validation import convert, refuse_fields, without_nulls
from rollout.text.detokenizer import Vocabulary

Body = TypeVar("Body", bound=Struct)
RequestId = Annotated[str, Meta(max_length=1024)]


@dataclass(frozen=True)
class Endpoint:
    """What a translation needs to know of the server."""

    settings: Settings
    spec: ModelSpec
    vocabulary: Vocabulary | None
    adapters: list[str]
    sampling_defaults: dict[str, Any]  # for chat
    numerics: Numerics

    def adapter_named_by(self, model: str) -> str | None:
        """OpenAI's `model` may be `base:adapter`, or an adapter's name as `/v1/models` lists it."""
        served = self.settings.served_model_name or self.settings.model_path
        if model == served:
            return None
        if model in self.adapters:
            return model
        start = len(served) if model.startswith(f"{served}:") else 0
        return model[start:].partition(":")[2].strip() or None

    def check_limit(self, field: str, amount: int, limit: str) -> None:
        if amount > (most := getattr(self.settings, limit)):
            flag = flag_of(limit)
            raise InvalidInput(f"{field}: {amount} is above the limit of {most} ({flag})")

    def check_batch(self, prompts: int, top_logprobs: int = 0, shared: Any = None) -> None:
        """Check a batch's size. `shared` is copied for each prompt, so it counts for each."""
        self.check_limit("the number of prompts", prompts, "max_batch_size")
        self.check_limit("top_logprobs_num", top_logprobs, "max_top_logprobs")
        field = "the bytes of what the prompts share, times their number"
        self.check_limit(field, prompts * len(json.encode(shared)), "max_body_bytes")


# SGLang honours these fields of its sampling and embedding routes, and we do not.
UNSUPPORTED = (
    *("video_data", "audio_data", "video_config", "use_audio_in_video", "images_config"),
    *("max_dynamic_patch", "min_dynamic_patch", "image_max_dynamic_patch"),
    *("video_max_dynamic_patch", "mm_processor_kwargs", "doc_split_options", "encoder_urls"),
    *("return_sampling_mask", "return_flat_raw_sampling_mask", "return_flat_raw_top_logprobs"),
    *("return_flat_raw_output_top_logprobs", "token_ids_logprob_rows", "return_indexer_topk"),
    *("return_entropy", "return_bytes", "return_cached_tokens_details"),
    *("return_spec_tokens_details", "return_pooled_hidden_states", "watermark", "task"),
    *("require_reasoning", "max_thinking_tokens", "positional_embed_overrides", "embed_overrides"),
    *("decision_layout", "multi_item_delimiter_indices", "token_indices_to_pool"),
    *("bidir_prefix_len", "is_cross_encoder_request", "embedding_truncate", "embedding_max_tokens"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "background"),
)
# Hints about routing, caching, storage and accounting. They change no reply.
HINTS = (
    *("model", "priority", "session_id", "routing_key", "conversation_id", "share_history"),
    *("mm_hashes", "kv_hints", "modalities", "log_metrics", "custom_labels", "stream_options"),
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
    *("inference_geo", "speed", "anthropic_version", "anthropic_beta", "betas", "client_metadata"),
    *("user_profile_id", "workspace_id", "storage_routing"),
)
_ON_BY_DEFAULT = ("add_special_tokens", "do_sample", "detokenize", "normalize")  # in other servers


def refuse_unknown(fields: dict[str, Any], *known: type[Struct]) -> None:
    """Refuse a field that nothing reads: it may be misspelt, misplaced, or another server's.

    A field that is off or empty passes, since routers write out all the fields that they know.
    """
    names = {*HINTS, *UNSUPPORTED, *(name for kind in known for name in kind.__struct_fields__)}
    unknown = [
        name
        for name, value in fields.items()
        if name not in names
        and value not in (None, "", [], {})
        and (value is not False or name in (*_ON_BY_DEFAULT, *SamplingParams.__struct_fields__))
    ]
    if unknown:
        raise InvalidInput(f"these fields are not supported here: {name_some(unknown)}")


def convert_body(fields: dict[str, Any], kind: type[Body], refused: tuple[str, ...] = ()) -> Body:
    """Convert a body's fields, and refuse any that would not be applied."""
    refuse_fields(fields, (*refused, *UNSUPPORTED))
    refuse_unknown(fields, kind)
    return convert(fields, kind)


Salt = Annotated[str, Meta(max_length=1024)]


class RequestOptions(Struct, frozen=True, kw_only=True):
    """The fields that `/generate` and OpenAI's routes spell alike."""

    session_params: SessionParams | None = None
    return_prompt_token_ids: bool = False
    return_hidden_states: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: Annotated[int, Meta(ge=-1, le=LARGEST)] = 0
    extra_key: Salt | list[Salt | None] | None = None
    cache_salt: Salt | list[Salt | None] | None = None
    routed_dp_rank: Natural | None = None
    data_parallel_rank: Natural | None = None  # its older name
    no_logs: bool = False

    def apply_to(self, calls: list[PromptCall], endpoint: Endpoint) -> list[PromptCall]:
        replica = self.data_parallel_rank if self.routed_dp_rank is None else self.routed_dp_rank
        if (replica or 0) >= endpoint.settings.dp_size:
            raise InvalidInput(f"routed_dp_rank: there are {endpoint.settings.dp_size} replicas")
        keys = each_of("extra_key", self.extra_key, len(calls))
        salts = each_of("cache_salt", self.cache_salt, len(calls))
        return [
            replace(
                call,
                hidden_states="all" if self.return_hidden_states else None,
                routes_from=self.routed_experts_start_len if self.return_routed_experts else None,
                cache_salt=(key or "", salt or "") if key or salt else (),
                replica=replica,
                is_logged=not self.no_logs,
            )
            for call, key, salt in zip(calls, keys, salts, strict=True)
        ]


class SamplingExtras(Struct, frozen=True):
    """The keys that stand among the sampling parameters, but do not change what is sampled."""

    custom_params: dict[str, Any] = {}
    stream_interval: Count = 1
    spaces_between_special_tokens: bool = True  # fast tokenizers never add any
    beam_width: int = 1

    @property
    def wants_kept_ids(self) -> bool:
        return bool(self.custom_params.get("return_top_p_token_ids"))


def one_or_many(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def each_of(field: str, value: Any, count: int) -> list[Any]:
    """Return a value for each prompt, from a field that holds one for all or a list."""
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise InvalidInput(f"{field}: a list of {len(value)} for {count} prompts")
    return value


def read_sampling(
    fields: dict[str, Any], endpoint: Endpoint
) -> tuple[SamplingParams, SamplingExtras]:
    # The limits come first, and leave values of a wrong type for `convert` to name.
    if isinstance(fields.get("n"), int):
        endpoint.check_limit("sampling_params.n", fields["n"], "max_n")
    for name in ("stop", "stop_regex"):
        stops = one_or_many(fields.get(name))
        field = f"sampling_params.{name}"
        endpoint.check_limit(f"the number of {field}", len(stops), "max_stop_strings")
        longest = max((len(stop) for stop in stops if isinstance(stop, str)), default=0)
        endpoint.check_limit(f"the length of {field}", longest, "max_stop_length")

    fields = without_nulls(fields, keep=("max_new_tokens",))
    for name in ("structural_tag", "watermark"):
        if fields.pop(name, None):
            raise InvalidInput(f"sampling_params.{name} is not supported")
    if isinstance(fields.get("json_schema"), dict):
        fields["json_schema"] = json.encode(fields["json_schema"]).decode()
    own = {name: fields.pop(name) for name in SamplingExtras.__struct_fields__ if name in fields}
    extras = convert(own, SamplingExtras, "sampling_params")
    if extras.beam_width > 1:
        raise InvalidInput("sampling_params.beam_width: beam search is not supported")
    return convert(fields, SamplingParams, "sampling_params"), extras


def prompt_call(
    sampling: dict[str, Any],
    model: str,
    is_streamed: bool,
    processor: str | None,
    endpoint: Endpoint,
) -> PromptCall:
    """Return a call, still without its prompt, for a dialect whose `model` can name an adapter."""
    params, extras = read_sampling(sampling, endpoint)
    return PromptCall(
        [],
        params,
        Logprobs(kept=extras.wants_kept_ids),
        adapter=endpoint.adapter_named_by(model),
        stream_interval=extras.stream_interval if is_streamed else 0,
        processor=Processor(processor, extras.custom_params) if processor else None,
    )


def finish_reason(result: SampleResult) -> str | None:
    return result.latest.finish.type if result.latest.finish else None


def is_nested(numbers: list[Any]) -> bool:
    return bool(numbers) and not isinstance(numbers[0], int | float)


def read_prompts(text: Any, input_ids: list[Any] | None) -> tuple[list[Any], bool]:
    """Return the prompts, as texts or lists of ids, and whether they came as a batch."""
    if (text is None) == (input_ids is None):
        raise InvalidInput("give exactly one of text and input_ids")
    if input_ids is not None:
        if is_nested(input_ids):
            return convert(input_ids, list[list[int]], "input_ids"), True
        return [convert(input_ids, list[int], "input_ids")], False
    if not text:
        raise InvalidInput("text: the prompt is empty")
    return ([text], False) if isinstance(text, str) else (convert(text, list[str], "text"), True)


def read_texts_or_ids(given: str | list[Any]) -> tuple[list[Any], bool]:
    """As `read_prompts`, for OpenAI's one field that may hold either."""
    is_text = isinstance(given, str) or any(isinstance(each, str) for each in given[:1])
    return read_prompts(given, None) if is_text else read_prompts(None, list(given))
