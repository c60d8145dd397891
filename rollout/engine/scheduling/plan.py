"""One step's work and its results, as plain records between the scheduler and the runner.

Thousands are made per step and none is in a cycle, so the garbage collector need not see them.
"""

from typing import Any

from msgspec import Struct

from rollout.protocol.messages import Image, Logprobs, Token
from rollout.protocol.sampling import SamplingParams


class ProcessorCall(Struct, array_like=True, gc=False):
    name: str
    params: dict[str, Any]
    prompt: list[int]
    output: list[int]


class SlotBias(Struct, array_like=True, gc=False):
    """A logit bias stays on the device, under its sequence's slot."""

    slot: int
    packed: bytes = b""  # as `Request.bias`; empty if the slot has it already


class SlotHistory(Struct, array_like=True, gc=False):
    """The reply's tokens stay on the device for the penalties, under its sequence's slot."""

    slot: int
    start: int  # the position of the reply's first token
    tokens: list[int] | None = None  # all so far; None if the slot has them already


class SamplingTask(Struct, array_like=True, gc=False):
    """How to sample the token that follows a chunk. Its random number follows from its position."""

    params: SamplingParams
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    first_stop_position: int = 0  # before it, `min_new_tokens` bans the stop ids
    history: SlotHistory | None = None  # if penalties apply
    mask: bytes | None = None  # a grammar's: a bit per token, the lowest first
    processor: ProcessorCall | None = None
    bias: SlotBias | None = None


class ScoringTask(Struct, array_like=True, gc=False):
    """Report the log-probability of `targets[i]` after the chunk's token `first + i`."""

    first: int
    targets: list[int]


class HiddenStateRange(Struct, array_like=True, gc=False):
    """Report the final hidden states from this position to the chunk's end."""

    start: int
    is_pooled: bool  # only the first of them, through the score head, if the model has one


class Chunk(Struct, array_like=True, gc=False):
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    start: int  # the first token's position
    slot: int  # the sequence's row in the runner's page table
    pages: list[int]  # that row from `first_page` on; what lies before has not changed
    first_page: int = 0
    shared: int = 0  # positions below this are in pages that others wrote: read them, never write
    logprobs: Logprobs = Logprobs()
    sampling: SamplingTask | None = None
    # With overlap, the first token may still be on the device, as this row of what the last step
    # sampled. `tokens` then begins with a placeholder.
    pending_row: int | None = None
    is_admitted: bool = False  # it is the first since an admission, which may bring another slot
    copy_of: int | None = None  # before the step, this page is copied to the one that holds `start`
    # For models with a side cache. Each pair is a page, and the windowed layers' page for it.
    window_pages: list[tuple[int, int]] | None = None
    state_read: int = -1  # the row of the recurrent state before it, or -1 for zeros
    state_writes: list[int] | None = None  # those for the states after each of its last tokens

    # Optional inputs and outputs, which the features in `features/` set.
    drafts: int = 0  # `tokens` ends with so many, and a token is sampled after each of them too
    scoring: ScoringTask | None = None
    adapter: int = 0  # a LoRA adapter's key, or 0
    images: list[Image] | None = None  # all of the prompt's, unless the chunk lies behind them
    rope_shift: int = 0  # after the images, RoPE positions are lower by this
    embeddings: bytes | None = None  # float32 rows, in place of the chunk's first tokens
    hidden_states: HiddenStateRange | None = None
    routes_from: int | None = None  # report the routed experts from this position to the end


class ChunkResult(Struct, array_like=True, gc=False):
    sampled: list[Token]  # none, or the next token and then the one after each draft
    scores: list[Token] | None = None
    hidden_states: bytes = b""  # float32
    routes: bytes = b""  # int32
