"""One step's work and its results, as plain records between the scheduler and the runner.

Thousands are made per step and none is in a cycle, so the garbage collector need not see them.
"""

from typing import Any

from msgspec import Struct

from rollout.protocol.messages import Logprobs, Picture, Token
from rollout.protocol.sampling import SamplingParams


class Processing(Struct, array_like=True, gc=False):
    name: str
    params: dict[str, Any]
    tokens: list[int]


class Draw(Struct, array_like=True, gc=False):
    """Sample the token that follows a chunk."""

    params: SamplingParams
    uniform: float
    counts: dict[int, int] | None  # how often each token was sampled, if penalties apply
    banned: frozenset[int]
    mask: bytes | None = None  # a grammar's: a bit per token, the lowest first
    processing: Processing | None = None


class Scoring(Struct, array_like=True, gc=False):
    """Report the log-probability of `targets[i]` after the chunk's token `first + i`."""

    first: int
    targets: list[int]


class Special(Struct, array_like=True, gc=False):
    """What only some requests have."""

    adapter: int  # 0 is none
    pictures: list[Picture]
    embeds: bytes = b""  # for the chunk's first `embedded` tokens
    embedded: int = 0
    hidden_from: int | None = None  # report from this position to the chunk's end
    is_pooled: bool = False
    routes_from: int | None = None


class Chunk(Struct, array_like=True, gc=False):
    """Consecutive tokens of one sequence."""

    tokens: list[int]  # ~row stands for the token that the step before is still drawing in that row
    start: int  # the first token's position
    slot: int  # the sequence's row in the runner's page table
    pages: list[int]  # that row from `first_page` on; what lies before has not changed
    first_page: int = 0
    shared: int = 0  # positions below this are in pages that others wrote: read them, never write
    logprobs: Logprobs = Logprobs()
    scoring: Scoring | None = None
    draw: Draw | None = None
    special: Special | None = None
    checks: tuple[Draw, ...] = ()  # `tokens` ends with this many drafts, and each draws too


class Result(Struct, array_like=True, gc=False):
    """What came of a chunk."""

    scores: list[Token]
    token: Token | None
    hidden: bytes = b""
    routes: bytes = b""
    checked: tuple[Token, ...] = ()  # what was drawn after each draft
