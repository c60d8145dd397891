"""A finished sample, as the Python API returns it."""

from typing import Literal

from msgspec import Struct


class Sample(Struct, frozen=True, kw_only=True):
    """`output_ids`, `logprobs` and `versions` have one entry per token, the stop included."""

    prompt_ids: list[int]
    output_ids: list[int]
    logprobs: list[float]
    versions: list[str]
    text: str | None  # None without a tokenizer
    finish_reason: Literal["stop", "length", "abort"]
    sampling_seed: int
    weight_version: str  # the last token's, or the current one if there is no token
    cached_tokens: int = 0
    prompt_logprobs: list[float] | None = None  # of `prompt_ids[1:]`, if asked for
