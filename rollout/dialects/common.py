"""What the dialects read alike: prompts, sampling parameters, and the limits of one call.

Limits are checked here, before anything is tokenised or copied for each sample.
"""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct, json

from rollout.errors import InvalidInput
from rollout.protocol.model_spec import ModelSpec
from rollout.protocol.sampling import SamplingParams
from rollout.protocol.settings import Count, Settings
from rollout.protocol.validation import convert, without_nulls
from rollout.text.detokenizer import Vocabulary

RequestId = Annotated[str, Meta(max_length=1024)]


@dataclass(frozen=True)
class Endpoint:
    """What a translation needs to know of the server."""

    settings: Settings
    spec: ModelSpec
    vocabulary: Vocabulary | None

    def check_limit(self, field: str, amount: int, limit: str) -> None:
        if amount > (most := getattr(self.settings, limit)):
            flag = "--" + limit.replace("_", "-")
            raise InvalidInput(f"{field}: {amount} is above the limit of {most} ({flag})")

    def check_batch(self, prompts: int, top_logprobs: int = 0, shared: Any = None) -> None:
        """What the prompts have in common is copied for each, so it counts as if written out."""
        self.check_limit("the number of prompts", prompts, "max_batch_size")
        self.check_limit("top_logprobs_num", top_logprobs, "max_top_logprobs")
        field = "the bytes of what the prompts share, times their number"
        self.check_limit(field, prompts * len(json.encode(shared)), "max_body_bytes")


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
    """A field that has one value for all prompts, or a list with one for each."""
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
    if fields.pop("structural_tag", None):
        raise InvalidInput("sampling_params.structural_tag is not supported")
    if isinstance(fields.get("json_schema"), dict):
        fields["json_schema"] = json.encode(fields["json_schema"]).decode()
    own = {name: fields.pop(name) for name in SamplingExtras.__struct_fields__ if name in fields}
    extras = convert(own, SamplingExtras, "sampling_params")
    if extras.beam_width > 1:
        raise InvalidInput("sampling_params.beam_width: beam search is not supported")
    return convert(fields, SamplingParams, "sampling_params"), extras


def is_nested(numbers: list[Any]) -> bool:
    return bool(numbers) and not isinstance(numbers[0], int | float)


def read_prompts(text: Any, input_ids: list[Any] | None) -> tuple[list[Any], bool]:
    """Texts or lists of ids, and whether they came as a batch."""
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
