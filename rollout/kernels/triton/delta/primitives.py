"""What the three kernels share: the table of pieces, and GEMMs with float32 operands."""

import triton
import triton.language as tl


@triton.jit
def read_piece(pieces: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """A row of `StateRuns.pieces`. Only what an address is made of stays 64 bits wide."""
    own = pieces + piece * 5
    count, slot = tl.load(own + 1).to(tl.int32), tl.load(own + 2).to(tl.int32)
    return tl.load(own), count, slot, tl.load(own + 3).to(tl.int32), tl.load(own + 4)


@triton.jit
def _halves(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The leading bits that fit `dtype`, and the rest. A mask is much cheaper than rounding."""
    LEADING: tl.constexpr = -(2 ** (23 - dtype.fp_mantissa_width))
    high = (x.to(tl.int32, bitcast=True) & LEADING).to(tl.float32, bitcast=True)
    return high.to(dtype), (x - high).to(dtype)


@triton.jit
def wide_dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A GEMM on the tensor cores for `dtype`. A float32 operand goes in as a sum of two terms."""
    if dtype == tl.float32:
        sums = tl.dot(left, right, sums, input_precision="ieee")
    else:
        narrow_left, narrow_right = left, right
        if left.dtype == tl.float32:
            narrow_left, left_rest = _halves(left, dtype)
        if right.dtype == tl.float32:
            narrow_right, right_rest = _halves(right, dtype)
            sums = tl.dot(narrow_left, right_rest, sums)
        if left.dtype == tl.float32:
            sums = tl.dot(left_rest, narrow_right, sums)
        sums = tl.dot(narrow_left, narrow_right, sums)
    return sums
