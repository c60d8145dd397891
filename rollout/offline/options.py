"""What `rollout run` takes besides the engine's settings."""

import re
from typing import Annotated, Any

import msgspec

from rollout.data.failures import OnError
from rollout.errors import InvalidInput, as_flags
from rollout.protocol.sampling import Natural, SamplingParams, Seed
from rollout.protocol.settings import Count, Seconds, described
from rollout.protocol.validation import convert, parse_json

_NAMED = re.compile(r"([^=/]+)=(.+)")  # a path to a file may hold an equals sign too


class TaskOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Prompts, sampling and rewards, which `rollout train` takes too."""

    input: Annotated[str, described("prompts as JSONL, JSON, CSV or Parquet")] = ""
    prompt_key: Annotated[str | None, described("default: prompt, messages or input_ids")] = None
    encoding: Annotated[str | None, described("the input's; default: UTF-8 or UTF-16")] = None
    chat_template_kwargs: Annotated[
        str, described("variables for the chat template, as a JSON object")
    ] = "{}"
    skip_invalid: Annotated[bool, described("go on without the bad rows")] = False

    n: Annotated[Count, described("samples per prompt")] = 8
    seed: Annotated[Seed, described("each sample's own seed derives from it")] = 0
    max_new_tokens: Annotated[
        Natural | None, described("the longest output; default: to the end of the context")
    ] = None
    min_new_tokens: Annotated[Natural, described("no stop before so many tokens")] = 0
    temperature: Annotated[float, described("0 is greedy")] = 1.0
    top_k: Annotated[int, described("-1 is off")] = -1
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop: Annotated[list[str] | None, described("texts that end a sample")] = None
    stop_token_ids: Annotated[list[int] | None, described("besides the model's own")] = None
    ignore_eos: Annotated[bool, described("do not stop at any token")] = False

    logit_bias: Annotated[str | None, described("a JSON object of token ids and biases")] = None
    stop_regex: Annotated[list[str] | None, described("patterns that end a sample")] = None
    json_schema: Annotated[str | None, described("constrains the output, as do the next two")] = (
        None
    )
    regex: str | None = None
    ebnf: str | None = None
    no_stop_trim: Annotated[bool, described("keep a stop in the text")] = False
    skip_special_tokens: Annotated[bool, described("leave them out of the text")] = True

    reward: Annotated[
        list[str] | None,
        described("exact_match, numeric, math or module:function; several as NAME=REWARD"),
    ] = None
    reward_weights: Annotated[list[str] | None, described("NAME=WEIGHT; default: 1")] = None
    on_error: Annotated[OnError, described("drop retries, and then leaves a group out")] = "raise"
    error_retries: Annotated[Natural, described("before a group is dropped")] = 2
    max_error_share: Annotated[
        float, msgspec.Meta(ge=0, lt=1), described("of the groups that may be dropped")
    ] = 0.1
    answer_key: Annotated[str | None, described("for built-in rewards; default: answer")] = None
    reward_timeout: Annotated[Seconds, described("seconds for one reward")] = 60.0
    reward_processes: Annotated[
        Annotated[int, msgspec.Meta(ge=0, le=1024)], described("for rewards; 0 uses threads")
    ] = 0

    def template_variables(self) -> dict[str, Any]:
        flag = "--chat-template-kwargs"
        return convert(parse_json(self.chat_template_kwargs, flag), dict[str, Any], flag)

    @property
    def goes_on_without_bad_rows(self) -> bool:
        return self.skip_invalid or self.on_error == "drop"

    def sampling(self) -> SamplingParams:
        fields = {name: getattr(self, name) for name in SAMPLING_OPTIONS}
        if self.logit_bias is not None:
            bias = parse_json(self.logit_bias, "--logit-bias")
            fields["logit_bias"] = convert(bias, dict[int, float], "--logit-bias", strict=False)
        return convert(fields, SamplingParams)

    def rewards(self) -> str | dict[str, str] | None:
        if not self.reward:
            return None
        if len(set(self.reward)) == 1 and not _NAMED.fullmatch(self.reward[0]):
            return self.reward[0]
        return _by_name(self.reward, "--reward", "NAME=REWARD to add several up")

    def weights(self) -> dict[str, float]:
        named = _by_name(self.reward_weights or [], "--reward-weights", "NAME=WEIGHT")
        return convert(named, dict[str, float], "--reward-weights", strict=False)


class RunOptions(TaskOptions, frozen=True, kw_only=True):
    output: Annotated[str, described("a JSONL file; an unfinished one is continued")] = ""
    rescore: Annotated[bool, described("--input holds samples: only score them again")] = False
    server: Annotated[list[str] | None, described("URLs to use in place of a local engine")] = None
    wandb: Annotated[bool, described("send the summary to Weights & Biases")] = False


SAMPLING_OPTIONS = set(SamplingParams.__struct_fields__) & set(RunOptions.__struct_fields__)
RESCORE_OPTIONS = {
    *("rescore", "input", "output", "skip_invalid", "wandb", "answer_key", "reward"),
    *("reward_weights", "reward_timeout", "reward_processes"),
    *("on_error", "error_retries", "max_error_share"),
}
# The options that `rollout.data` names in its errors, where they have Python's spelling.
_DATA_OPTIONS = (
    *("prompt_key", "answer_key", "reward_weights", "reward_timeout", "reward_processes"),
    *("on_error", "error_retries", "max_error_share", "max_new_tokens"),
)


def with_flags(message: object) -> str:
    return re.sub(r"^reward(?= ['\"])", "--reward", as_flags(str(message), _DATA_OPTIONS))


def _by_name(items: list[str], flag: str, form: str) -> dict[str, str]:
    found = {}
    for item in items:
        if not (match := _NAMED.fullmatch(item)) or match[1] in found:
            raise InvalidInput(f"{flag} {item!r}: write each as {form}, and no name twice")
        found[match[1]] = match[2]
    return found
