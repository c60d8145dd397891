"""All of a chunk's work that needs no state matrix. A program takes one piece of one value head."""

import triton
import triton.language as tl

from rollout.kernels.triton.delta.primitives import read_piece, wide_dot
from rollout.kernels.triton.launch import wait_for_inputs


@triton.jit
def _invert(lower: tl.tensor, CHUNK: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The inverse of I + `lower`, from diagonal blocks that double in size.

    A power series would take as many GEMMs, but its terms cancel badly when keys repeat.
    """
    tl.static_assert(CHUNK == 16)
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = row ^ column  # its highest bit is the size of the two blocks that an element joins
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    zeros = tl.zeros([CHUNK, CHUNK], tl.float32)
    for level in tl.static_range(1, 4):
        joining = wide_dot(tl.where(apart >> level == 1, lower, 0.0), inverse, zeros, dtype)
        inverse -= wide_dot(inverse, joining, zeros, dtype)
    return inverse


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["pieces"])
def solve_kernel(
    x: tl.tensor,  # [tokens, WIDTH]
    mixed: tl.tensor,
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    stored_keys: tl.tensor,  # [rows, KEY_HEADS, CHUNK, KEY_SIZE]
    stored_gates: tl.tensor,  # [rows, HEADS, 2, CHUNK]: each token's log decay and strength
    pieces: tl.tensor,
    keys: tl.tensor,  # [pieces, KEY_HEADS, CHUNK, PADDED]: K, with zeros after the piece
    gates: tl.tensor,  # [pieces, HEADS, 3, CHUNK]: the two that are stored, and G
    solved: tl.tensor,  # [pieces, HEADS, 2, CHUNK, CHUNK]: (R * Q K') T, and R[last] * T
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    dtype: tl.constexpr = mixed.dtype.element_ty
    piece, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first, count, first_slot, earlier, row = read_piece(pieces, piece)
    if count == 0:
        return
    key_head, slot, feature = head // GROUP, tl.arange(0, CHUNK), tl.arange(0, PADDED)[None, :]
    token = first - first_slot + slot
    is_stored = slot < tl.where(row >= 0, first_slot - earlier, 0)
    is_in_step = (slot >= first_slot - earlier) & (slot < first_slot + count)

    steps = x + (token + 1) * WIDTH - HEADS + head
    raw = tl.load(steps, is_in_step, 0.0).to(tl.float32) + tl.load(step_biases + head)
    softplus = tl.maximum(raw, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw)))
    log_decay = -tl.exp(tl.load(log_rates + head)) * softplus
    strength = 1 / (1 + tl.exp(-tl.load(steps - HEADS, is_in_step, 0.0).to(tl.float32)))
    old_gates = stored_gates + (row * HEADS + head) * 2 * CHUNK + slot
    log_decay = tl.where(is_in_step, log_decay, tl.load(old_gates, is_stored, 0.0))
    strength = tl.where(is_in_step, strength, tl.load(old_gates + CHUNK, is_stored, 0.0))
    # Each entry of R has a sum of its own. A difference of two long sums would lose its digits.
    is_below = slot[:, None] > slot[None, :]
    decays = tl.exp(tl.cumsum(tl.where(is_below, log_decay[:, None], 0.0), 0))
    # Each address is a scalar plus small offsets, which the compiler then makes immediates.
    old_keys = stored_keys + (row * KEY_HEADS + key_head) * (CHUNK * KEY_SIZE)
    is_key, in_stored = feature < KEY_SIZE, slot[:, None] * KEY_SIZE + feature
    old_key = tl.load(old_keys + in_stored, is_stored[:, None] & is_key, 0.0)

    wait_for_inputs(OVERLAPS)
    is_given, in_chunk = is_in_step[:, None], slot[:, None] * PADDED + feature
    queries = mixed + (key_head.to(tl.int64) * tokens + first - first_slot) * PADDED
    query = tl.load(queries + in_chunk, is_given, 0.0)
    new_keys = queries + tokens.to(tl.int64) * (KEY_HEADS * PADDED)
    key = tl.where(is_given, tl.load(new_keys + in_chunk, is_given, 0.0), old_key)
    if head % GROUP == 0:
        own_keys = keys + (piece * KEY_HEADS + key_head) * (CHUNK * PADDED)
        tl.store(own_keys + in_chunk, key)
    by_key = tl.dot(key, key.T, input_precision="ieee") * decays * strength[:, None]
    by_query = tl.dot(query, key.T, input_precision="ieee") * decays
    inverse = _invert(tl.where(is_below, by_key, 0.0), CHUNK, dtype)
    by_query = tl.where(slot[:, None] >= slot[None, :], by_query, 0.0)
    to_last = tl.sum(tl.where(slot[:, None] == CHUNK - 1, decays, 0.0), 0)

    own = (
        solved
        + (piece * HEADS + head) * 2 * CHUNK * CHUNK
        + (slot[:, None] * CHUNK + slot[None, :])
    )
    tl.store(own, wide_dot(by_query, inverse, tl.zeros_like(inverse), dtype))
    tl.store(own + CHUNK * CHUNK, to_last[:, None] * inverse)
    own_gates = gates + (piece * HEADS + head) * 3 * CHUNK + slot
    tl.store(own_gates, log_decay)
    tl.store(own_gates + CHUNK, strength)
    tl.store(own_gates + 2 * CHUNK, tl.exp(tl.cumsum(log_decay, 0)))
