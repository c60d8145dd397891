"""A finished sample, as the Python API returns it and as rollout files store it."""

import codecs
from typing import Any, Literal, Self

from msgspec import DecodeError, Struct, json
from msgspec.structs import asdict, replace

from rollout.data.replies import reply_of
from rollout.errors import InvalidInput
from rollout.protocol.replay import Draw, Numerics
from rollout.protocol.sampling import Natural

FORMAT_VERSION = 1
# The TRL trainers' log, inside their output folder. `push_to_hub` leaves out such a name.
TRL_LOG = "_rollout"
_SHARED = (
    *("prompt_ids", "output_ids", "logprobs", "text", "finish_reason"),
    *("sampling_seed", "weight_version", "loss_mask", "reasoning_length"),
)

FinishReason = Literal["stop", "length", "abort", "timeout"]
Figures = dict[str, float | str | list[Any] | dict[str, Any] | None]


class Sample(Struct, frozen=True, kw_only=True):
    """`output_ids`, `logprobs` and `versions` have one entry per token, the stop included."""

    prompt_ids: list[int]
    output_ids: list[int]
    logprobs: list[float]
    versions: list[str | None]
    text: str | None  # None without a tokenizer
    finish_reason: FinishReason
    sampling_seed: int
    weight_version: str  # the last token's, or the current one if there is no token
    cached_tokens: int = 0
    prompt_logprobs: list[float] | None = None  # of `prompt_ids[1:]`, if asked for
    # With several turns, 0 marks the tokens between them: their log-probability is 0, their
    # version None. `text` is then the last turn's.
    loss_mask: list[int] | None = None
    # The characters at the start of `text` that are reasoning. The text alone may not show it:
    # the prompt may have opened the reasoning, and its tags may be special tokens.
    reasoning_length: int = 0
    # In a stream's samples, what `Policy` needs. `numerics` has an entry for each token: its
    # server's, or None if it was not sampled, or sampled over KV from older weights.
    draws: list[Draw] = []
    numerics: list[Numerics | None] = []
    images: list[str] | None = None  # as base64, if an agent sent them; None stands for the row's

    @property
    def reply(self) -> str | None:
        """The text after the reasoning. It is empty if the reasoning never ended."""
        return None if self.text is None else reply_of(self.text, self.reasoning_length)


class StoredSample(Struct, frozen=True, kw_only=True):
    """One line of a sample file."""

    format_version: int
    index: Natural  # the row
    sample: Natural
    prompt_ids: list[int]
    output_ids: list[int]
    logprobs: list[float]
    text: str | None
    finish_reason: FinishReason
    sampling_seed: int
    weight_version: str
    versions: list[str | None] | None = None  # if the tokens have several
    loss_mask: list[int] | None = None
    reasoning_length: Natural = 0
    reward: float | None = None
    reward_parts: dict[str, float | None] = {}
    reward_figures: Figures = {}
    episode: int | None = None  # of the group, if some episode has other than one plain line
    episode_reward: float | None = None
    trainer_logprobs: list[float | None] | None = None  # as `Batch.compare` was given them
    logprob_gap: float | None = None  # the largest, over the tokens of the trainer's version
    teacher_logprobs: list[float] | None = None
    input: str | None = None  # the name of the row's input, in a training run that has several
    answer_key: str | None = None  # the column of the answer, if a stream was given one
    # In the viewer's exports, since a line's file and its neighbours no longer say so.
    step: Natural | None = None
    evaluation: str | None = None
    group: Natural | None = None
    data: dict[str, Any]
    run: dict[str, Any] = {}  # all that decided the lines of `rollout run`

    @classmethod
    def of(cls, sample: Sample, index: int, number: int, data: dict[str, Any], **more: Any) -> Self:
        shared = {name: getattr(sample, name) for name in _SHARED}
        versions = sample.versions if len(set(sample.versions)) > 1 else None
        place: dict[str, Any] = {"format_version": FORMAT_VERSION, "index": index, "sample": number}
        return cls(**place | shared | more, versions=versions, data=data)

    @property
    def where(self) -> str:
        return f"row {self.index}, sample {self.sample}"

    def as_sample(self) -> Sample:
        versions = self.versions or [self.weight_version] * len(self.output_ids)
        return Sample(**{name: getattr(self, name) for name in _SHARED}, versions=list(versions))

    def unscored(self) -> Self:
        return replace(self, reward=None, episode_reward=None, reward_parts={}, reward_figures={})

    def record(self) -> dict[str, Any]:
        """Without the optional fields that are empty."""
        fields = asdict(self) | {"reasoning_length": self.reasoning_length or None}
        return {k: v for k, v in fields.items() if k in ("text", "data") or v not in (None, {})}


class _Versioned(Struct):
    format_version: int


def read_record(line: bytes) -> StoredSample | None:
    """None for a line that is damaged, or is no sample."""
    line = line.removeprefix(codecs.BOM_UTF8)
    try:
        if (version := json.decode(line, type=_Versioned).format_version) > FORMAT_VERSION:
            raise InvalidInput(f"the samples are from a newer release (format {version})")
        stored = json.decode(line, type=StoredSample)
    except (DecodeError, UnicodeError, RecursionError):
        return None
    return stored if len(stored.logprobs) == len(stored.output_ids) else None
