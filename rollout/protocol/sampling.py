"""Sampling parameters, and the hashes that stand in for a random number generator."""

import secrets
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rollout.protocol.validation import convert

GREEDY_BELOW = 1e-6

_MASK = 2**64 - 1
SEED_BITS = 53  # seeds that we make survive any JSON parser

Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stops = str | list[str] | None


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to sample. Names, ranges and defaults are those of `sampling_params` over HTTP."""

    n: Annotated[int, Meta(ge=1, le=65536)] = 1
    max_new_tokens: Natural | None = 128  # None: as many as fit
    min_new_tokens: Natural = 0
    sampling_seed: Seed | None = None

    temperature: Annotated[float, Meta(ge=0, le=1e9)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**63 - 1)] = -1
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0

    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=2)] = 1.0  # logits are divided by it
    logit_bias: dict[int, Annotated[float, Meta(ge=-1e30, le=1e30)]] | None = None

    stop: Stops = None
    stop_regex: Stops = None
    stop_token_ids: list[Natural] | None = None
    ignore_eos: bool = False

    json_schema: str | None = None
    regex: str | None = None
    ebnf: str | None = None

    no_stop_trim: bool = False
    skip_special_tokens: bool = True

    @property
    def has_grammar(self) -> bool:
        return bool(self.json_schema or self.regex or self.ebnf)

    @property
    def penalises(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    @property
    def cuts(self) -> bool:
        """Whether a filter applies. A greedy sample reports the distribution without any."""
        has_filter = self.top_k > 0 or self.top_p < 1 or self.min_p > 0
        return has_filter and self.temperature >= GREEDY_BELOW

    @property
    def reshapes(self) -> bool:
        """Whether more than the temperature stands between the model's logits and the draw."""
        changes = self.penalises or self.logit_bias or self.min_new_tokens or self.has_grammar
        return self.cuts or bool(changes)


def checked_params(params: SamplingParams | None, changes: dict[str, Any]) -> SamplingParams:
    """Apply `changes` and validate every field, which a struct's constructor does not do."""
    return convert((msgspec.structs.asdict(params) if params else {}) | changes, SamplingParams)


def as_list(stops: Stops) -> list[str]:
    """Empty strings are left out: they would match everywhere."""
    return [stop for stop in ([stops] if isinstance(stops, str) else stops or []) if stop]


def _mix(value: int) -> int:
    """One round of SplitMix64."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def derive_seed(seed: int, *path: int) -> int:
    """An independent seed for each `path`, such as (row, sample)."""
    state = _mix(~seed)  # inverted, to stay clear of the stream that `uniform` draws from
    for part in path:
        state = _mix(state ^ _mix(part))
    return state >> 64 - SEED_BITS


def seeds_for(params: SamplingParams) -> list[int]:
    """A seed for each of the `n` samples. A single sample has the given seed itself."""
    seed = secrets.randbits(SEED_BITS) if params.sampling_seed is None else params.sampling_seed
    return [seed] if params.n == 1 else [derive_seed(seed, sample) for sample in range(params.n)]


def uniform(seed: Any, position: Any) -> Any:
    """The number in [0, 1) that picks the token at `position`, counted from the prompt's start.

    It takes integers, or arrays of uint64.
    """
    return (_mix(_mix(seed) ^ _mix(~position)) >> 11) / 2**53


def scoring_temperature(temperature: float) -> float:
    """A greedy sample reports its log-probabilities at temperature 1."""
    return 1.0 if temperature < GREEDY_BELOW else temperature
