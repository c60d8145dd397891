"""The causal convolution with SiLU. A program takes one head's channels through one piece."""

import triton
import triton.language as tl

from rollout.kernels.triton.delta.primitives import read_piece
from rollout.kernels.triton.launch import wait_for_inputs


@triton.jit
def _earlier_input(
    x: tl.tensor,  # at the piece's first token
    stored: tl.tensor,
    inside: tl.tensor,
    earlier: tl.tensor,
    row: tl.tensor,
    BACK: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """The input of BACK tokens before the piece: from this step, or else from the state."""
    place = tl.where(inside, earlier - BACK, -4)  # in the run; the state has -3 to -1
    is_stored = (place < 0) & (place >= tl.where(row >= 0, -3, 0))
    old = tl.load(stored + (row * 3 + 3 + earlier - BACK) * CHANNELS, is_stored, 0.0)
    return tl.where(place >= 0, tl.load(x - BACK * WIDTH, place >= 0, 0.0), old).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["pieces", "writes"])
def convolve_kernel(
    x: tl.tensor,  # [tokens, WIDTH]
    taps: tl.tensor,
    stored_inputs: tl.tensor,  # [rows, 3, CHANNELS]
    pieces: tl.tensor,
    writes: tl.tensor,
    mixed: tl.tensor,  # [2 * KEY_HEADS + HEADS, tokens, PADDED]; queries and keys get a length of 1
    last_inputs: tl.tensor,  # [pieces, 3, CHANNELS], for the pieces that write a state
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    dtype: tl.constexpr = mixed.dtype.element_ty
    wait_for_inputs(OVERLAPS)
    piece, head, feature = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    token, count, _, earlier, row = read_piece(pieces, piece)
    if count == 0:
        return
    value_head = head - 2 * KEY_HEADS  # negative for queries and keys
    channel = head * KEY_SIZE + tl.maximum(value_head, 0) * (VALUE_SIZE - KEY_SIZE) + feature
    inside = feature < KEY_SIZE + (value_head >= 0).to(tl.int32) * (VALUE_SIZE - KEY_SIZE)
    first = tl.load(taps + channel, inside, 0.0)
    second = tl.load(taps + CHANNELS + channel, inside, 0.0)
    third = tl.load(taps + 2 * CHANNELS + channel, inside, 0.0)
    fourth = tl.load(taps + 3 * CHANNELS + channel, inside, 0.0)
    own, stored = x + token * WIDTH + channel, stored_inputs + channel
    oldest = _earlier_input(own, stored, inside, earlier, row, 3, WIDTH, CHANNELS)
    older = _earlier_input(own, stored, inside, earlier, row, 2, WIDTH, CHANNELS)
    old = _earlier_input(own, stored, inside, earlier, row, 1, WIDTH, CHANNELS)
    results = mixed + (head.to(tl.int64) * tokens + token) * PADDED + feature
    target = tl.load(writes + piece)
    for index in range(count):
        new = tl.load(own + index * WIDTH, inside, 0.0).to(tl.float32)
        result = oldest * first + older * second + old * third + new * fourth
        result = result / (1 + tl.exp(-result))
        result *= tl.where(value_head < 0, tl.rsqrt(tl.sum(result * result) + 1e-6), 1.0)
        tl.store(results + index * PADDED, result.to(dtype))
        oldest, older, old = older, old, new
    if target >= 0:
        kept = last_inputs + piece * 3 * CHANNELS + channel
        tl.store(kept, oldest.to(dtype), inside)
        tl.store(kept + CHANNELS, older.to(dtype), inside)
        tl.store(kept + 2 * CHANNELS, old.to(dtype), inside)
