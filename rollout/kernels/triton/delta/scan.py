"""Take a state through its run. A program keeps some value features of one head in registers.

Everything is transposed, so that the state is [value features, key features]. It is then the left
operand of the GEMMs that read it, and the sum of the one that updates it.
"""

import triton
import triton.language as tl

from rollout.kernels.triton.delta.primitives import read_piece, wide_dot
from rollout.kernels.triton.launch import wait_for_inputs


@triton.jit
def _pack(state: tl.tensor) -> tl.tensor:
    """16 rows in the order in which a warp's matrix instructions hold them, four to a thread.

    They then move between memory and registers with no detour through shared memory.
    """
    WIDTH: tl.constexpr = state.shape[1]
    return state.reshape(2, 8, WIDTH // 8, 4, 2).permute(2, 1, 3, 0, 4).reshape(16 * WIDTH)


@triton.jit
def _unpack(packed: tl.tensor) -> tl.tensor:
    WIDTH: tl.constexpr = packed.shape[0] // 16
    return packed.reshape(WIDTH // 8, 8, 4, 2, 2).permute(3, 1, 0, 2, 4).reshape(16, WIDTH)


@triton.jit
def _recall(state: tl.tensor, keys: tl.tensor, queries: tl.tensor, is_new: tl.tensor) -> tl.tensor:
    """K S and Q S. Half of the key features at a time, since the operands of all would spill."""
    HALF: tl.constexpr = state.shape[1] // 2
    dtype: tl.constexpr = keys.dtype.element_ty
    halves = state.reshape(state.shape[0], 2, HALF).permute(0, 2, 1).split()
    places = tl.arange(0, is_new.shape[0])[:, None] * (2 * HALF) + tl.arange(0, HALF)[None, :]
    by_key = tl.zeros([state.shape[0], is_new.shape[0]], tl.float32)
    by_query = by_key
    for half in tl.static_range(2):
        key = tl.load(keys + half * HALF + places, is_new[:, None], 0.0)
        by_key = wide_dot(halves[half], key.T, by_key, dtype)
        query = tl.load(queries + half * HALF + places, is_new[:, None], 0.0)
        by_query = wide_dot(halves[half], query.T, by_query, dtype)
    return by_key, by_query


@triton.jit
def _changed(
    pieces: tl.tensor, piece: tl.tensor, target: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """The open slots that the row `target` lacks after a piece, and whether it lacks the matrix.

    The row that the run read has the matrix and the first slots, until a chunk closes.
    """
    _, count, first_slot, earlier, row = read_piece(pieces, piece)
    slot, open_slots = tl.arange(0, CHUNK), (first_slot + count) % CHUNK
    lacks_all = (target != row) | (earlier > first_slot) | (open_slots == 0)
    return (slot >= tl.where(lacks_all, 0, first_slot - earlier)) & (slot < open_slots), lacks_all


@triton.jit(
    do_not_specialize=["tokens"], do_not_specialize_on_alignment=["starts", "pieces", "writes"]
)
def scan_kernel(
    mixed: tl.tensor,
    last_inputs: tl.tensor,
    keys: tl.tensor,
    gates: tl.tensor,
    solved: tl.tensor,
    stored_inputs: tl.tensor,
    stored_matrices: tl.tensor,  # [rows, HEADS, blocks of features, BLOCK * PADDED]
    stored_keys: tl.tensor,
    stored_changes: tl.tensor,  # [rows, HEADS, CHUNK, VALUE_SIZE]: U
    stored_gates: tl.tensor,
    starts: tl.tensor,
    pieces: tl.tensor,
    writes: tl.tensor,
    out: tl.tensor,  # [tokens, HEADS, VALUE_SIZE]
    tokens: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    COPIED: tl.constexpr,  # of the convolution's inputs, for each head
    OVERLAPS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    VALUES: tl.constexpr = HEADS * VALUE_SIZE
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + VALUES
    MATRIX: tl.constexpr = (VALUE_SIZE + BLOCK - 1) // BLOCK * BLOCK * PADDED
    dtype: tl.constexpr = mixed.dtype.element_ty
    block, head, run = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start, end = tl.load(starts + run), tl.load(starts + run + 1)
    if start == end:
        return
    key_head, slot = head // GROUP, tl.arange(0, CHUNK)
    key_feature = tl.arange(0, PADDED)[None, :]
    is_key, in_keys = key_feature < KEY_SIZE, slot[:, None] * PADDED + key_feature

    if block * BLOCK >= VALUE_SIZE:  # one more program stores what the earlier kernels made
        wait_for_inputs(OVERLAPS)
        for piece in range(start, end):
            target = tl.load(writes + piece)
            if target >= 0:
                is_written, _lacks_matrix = _changed(pieces, piece, target, CHUNK)
                place = head * COPIED + tl.arange(0, COPIED)
                inside = place < 3 * CHANNELS
                inputs = tl.load(last_inputs + piece * 3 * CHANNELS + place, inside)
                tl.store(stored_inputs + target * 3 * CHANNELS + place, inputs, inside)
                both = tl.arange(0, 2)[:, None] * CHUNK + slot[None, :]
                new_gates = tl.load(gates + (piece * HEADS + head) * 3 * CHUNK + both)
                tl.store(stored_gates + (target * HEADS + head) * 2 * CHUNK + both, new_gates)
                if head % GROUP == 0:
                    source = keys + (piece * KEY_HEADS + key_head) * CHUNK * PADDED + in_keys
                    slots = (target * KEY_HEADS + key_head) * CHUNK + slot[:, None]
                    is_copied = is_written[:, None] & is_key
                    new_keys = tl.load(source, is_copied)
                    tl.store(stored_keys + slots * KEY_SIZE + key_feature, new_keys, is_copied)
        return

    # Each address is a scalar plus small offsets, which the compiler then makes immediates.
    feature, first_feature = tl.arange(0, BLOCK)[:, None], head * VALUE_SIZE + block * BLOCK
    is_value = feature < (VALUE_SIZE - block * BLOCK if VALUE_SIZE % BLOCK else BLOCK)
    in_matrix, in_changes = tl.arange(0, BLOCK * PADDED), slot[None, :] * VALUE_SIZE + feature
    in_solved = slot[:, None] * CHUNK + slot[None, :]
    all_queries = mixed + key_head.to(tl.int64) * tokens * PADDED
    all_values = mixed + ((2 * KEY_HEADS + head).to(tl.int64) * tokens * PADDED + block * BLOCK)
    stored_matrices += head * MATRIX + block * BLOCK * PADDED
    stored_changes += head * CHUNK * VALUE_SIZE + block * BLOCK
    _, _, stored_slots, _, row = read_piece(pieces, start)
    is_read = tl.full([BLOCK * PADDED], row, tl.int64) >= 0  # the interpreter takes no scalar mask
    state = _unpack(tl.load(stored_matrices + row * (HEADS * MATRIX) + in_matrix, is_read, 0.0))
    old_changes = stored_changes + row * (VALUES * CHUNK) + in_changes
    is_stored = slot[None, :] < tl.where(row >= 0, stored_slots, 0)
    changes = tl.load(old_changes, is_value & is_stored, 0.0)
    zeros = tl.zeros([BLOCK, CHUNK], tl.float32)
    wait_for_inputs(OVERLAPS)
    for piece in range(start, end):
        first, count, first_slot, _earlier, _row = read_piece(pieces, piece)
        end_slot = first_slot + count
        is_new = (slot >= first_slot) & (slot < end_slot)
        own_keys = keys + (piece * KEY_HEADS + key_head) * (CHUNK * PADDED)
        own_gates = gates + (piece * HEADS + head) * (3 * CHUNK)
        own_solved = solved + (piece * HEADS + head) * (2 * CHUNK * CHUNK)
        queries = all_queries + (first - first_slot) * PADDED
        by_key, by_query = _recall(state, own_keys, queries, is_new)

        values = all_values + (first - first_slot) * PADDED + (slot[None, :] * PADDED + feature)
        value = tl.load(values, is_new[None, :], 0.0).to(tl.float32)
        strength = tl.load(own_gates + CHUNK + slot)[None, :]
        decay = tl.load(own_gates + 2 * CHUNK + slot)[None, :]
        new_changes = ((value - by_key * decay) * strength).to(dtype)
        changes = tl.where(slot[None, :] < first_slot, changes, tl.zeros_like(changes))
        changes = tl.where(is_new[None, :], new_changes, changes)
        to_outputs = tl.load(own_solved + in_solved)
        result = wide_dot(changes, to_outputs.T, by_query * decay, dtype) * SCALE
        outputs = out + ((first - first_slot) * VALUES + first_feature)
        in_outputs = slot[None, :] * VALUES + feature
        tl.store(outputs + in_outputs, result.to(dtype), is_new[None, :] & is_value)

        # While the chunk is open, this is `state * 1 + 0`. Around a branch, the compiler would keep
        # the state in several layouts and spill.
        closes = tl.full([CHUNK, 1], end_slot, tl.int32) == CHUNK
        to_state = tl.load(own_solved + CHUNK * CHUNK + in_solved, closes, 0.0)
        written = wide_dot(changes, to_state.T, zeros, dtype)
        state *= tl.where(end_slot == CHUNK, tl.load(own_gates + 3 * CHUNK - 1), 1.0)
        state = wide_dot(written, tl.load(own_keys + in_keys, closes, 0.0), state, dtype)

        target = tl.load(writes + piece)
        if target >= 0:
            is_written, lacks_matrix = _changed(pieces, piece, target, CHUNK)
            kept = stored_changes + target * (VALUES * CHUNK)
            tl.store(kept + in_changes, changes, is_written[None, :] & is_value)
            if lacks_matrix:
                tl.store(stored_matrices + target * (HEADS * MATRIX) + in_matrix, _pack(state))
