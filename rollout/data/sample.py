"""A finished sample, as the Python API returns it and as rollout files store it."""

from typing import Any, Literal

from msgspec import Struct

FORMAT_VERSION = 1


class Sample(Struct, frozen=True, kw_only=True):
    """`output_ids`, `logprobs` and `versions` have one entry per token, the stop included."""

    prompt_ids: list[int]
    output_ids: list[int]
    logprobs: list[float]
    versions: list[str | None]
    text: str | None  # None without a tokenizer
    finish_reason: Literal["stop", "length", "abort", "timeout"]
    sampling_seed: int
    weight_version: str  # the last token's, or the current one if there is no token
    cached_tokens: int = 0
    prompt_logprobs: list[float] | None = None  # of `prompt_ids[1:]`, if asked for
    # With several turns, 0 marks the tokens between them: their log-probability is 0, their
    # version None. `text` is then the last turn's.
    loss_mask: list[int] | None = None


def as_record(
    sample: Sample, index: int, number: int, reward: float | None, data: dict[str, Any]
) -> dict[str, Any]:
    """One line of a rollout file."""
    record = {"format_version": FORMAT_VERSION, "index": index, "sample": number}
    stored = ("prompt_ids", "output_ids", "logprobs", "text", "finish_reason", "sampling_seed")
    fields = {name: getattr(sample, name) for name in (*stored, "weight_version")}
    optional = {
        "versions": sample.versions if len(set(sample.versions)) > 1 else None,
        "loss_mask": sample.loss_mask,
        "reward": reward,
    }
    present = {name: value for name, value in optional.items() if value is not None}
    return record | fields | present | {"data": data}
