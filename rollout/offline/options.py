"""What `rollout run` takes besides the engine's settings."""

from typing import Annotated, Any

import msgspec

from rollout.protocol.sampling import Natural, SamplingParams, Seed
from rollout.protocol.settings import Count, Seconds, described
from rollout.protocol.validation import convert, parse_json


class RunOptions(msgspec.Struct, frozen=True, kw_only=True):
    input: Annotated[str, described("prompts as JSONL, JSON, CSV or Parquet")] = ""
    output: Annotated[str, described("a JSONL file; an unfinished one is continued")] = ""
    prompt_key: Annotated[str | None, described("default: prompt, messages or input_ids")] = None
    encoding: Annotated[str | None, described("the input's; default: UTF-8 or UTF-16")] = None
    chat_template_kwargs: Annotated[
        str, described("variables for the chat template, as a JSON object")
    ] = "{}"
    skip_invalid: Annotated[bool, described("go on without the bad rows")] = False

    n: Annotated[Count, described("samples per prompt")] = 8
    seed: Annotated[Seed, described("each sample's own seed derives from it")] = 0
    max_new_tokens: Annotated[Natural, described("the longest output")] = 256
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

    reward: Annotated[str | None, described("exact_match, numeric, math or module:function")] = None
    answer_key: Annotated[str | None, described("for built-in rewards; default: answer")] = None
    reward_timeout: Annotated[Seconds, described("seconds for one reward")] = 60.0
    reward_processes: Annotated[
        Annotated[int, msgspec.Meta(ge=0, le=1024)], described("for rewards; 0 uses threads")
    ] = 0
    server: Annotated[list[str] | None, described("URLs to use in place of a local engine")] = None
    wandb: Annotated[bool, described("send the summary to Weights & Biases")] = False

    def template_variables(self) -> dict[str, Any]:
        flag = "--chat-template-kwargs"
        return convert(parse_json(self.chat_template_kwargs, flag), dict[str, Any], flag)

    def sampling(self) -> SamplingParams:
        shared = set(SamplingParams.__struct_fields__) & set(self.__struct_fields__)
        return convert({name: getattr(self, name) for name in shared}, SamplingParams)
