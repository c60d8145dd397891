"""Float32 SIMD vectors for Numba, so that the kernels read as plain Python.

A vector is an LLVM value, which the compiler spreads over as many of the host's registers as it
needs. Arrays must be C-contiguous, offsets count elements from their start, and nothing checks
bounds. A tile is a tuple of vectors, one per row, that stays in registers.

Numba has no 16-bit floats, so an array's integer dtype says what it holds, and Numba compiles each
kernel for that:

    uint16   float16
    int16    bfloat16
    int32    pairs of bfloat16, which are widened and multiplied in float32
    uint32   pairs of bfloat16, which one instruction multiplies by pairs and adds to a float32

A pair is two neighbouring terms of a dot product, with the first in the low half.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_model

from rollout.kernels.cpu.jit import allocating_helper, inlined
from rollout.protocol.constants import PAGE_SIZE

_FEATURES = (config.CPU_FEATURES or codegen.get_host_cpu_features()).split(",")

LANES = PAGE_SIZE
# A tile of TILE_ROWS x PANEL fills 12 registers with AVX2, 16 with AVX-512 and 24 with NEON:
# enough independent sums to hide the latency of `fma`, with room left for its operands.
TILE_ROWS, PANEL = (8, 32) if "+avx512f" in _FEATURES else (6, 16)
# Only AMD has SSE4a. Its cores multiply pairs at twice the rate of `fma`. Intel's keep their fast
# bfloat16 in AMX, and these kernels have not been measured there.
MULTIPLIES_PAIRS = {"+avx512bf16", "+sse4a"} <= set(_FEATURES)

Vector = Any  # the annotation of a vector inside compiled code
Tile = Any
_FLOAT, _INT, _SHORT = ir.FloatType(), ir.IntType(32), ir.IntType(16)


class _VectorType(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"float32x{lanes}")
        self.lanes = lanes


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.lanes))


_VECTOR, _PANEL = _VectorType(LANES), _VectorType(PANEL)


def _ints(values: Any) -> ir.Constant:
    values = list(values)
    return ir.Constant(ir.VectorType(_INT, len(values)), values)


def _repeat(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT(0))
    return builder.shuffle_vector(first, empty, _ints([0] * lanes))


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


def _read(builder: Any, address: Any, element: Any, lanes: int) -> Any:
    kind = ir.VectorType(element, lanes)
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1, typ=kind)


def _call(builder: Any, name: str, result: Any, args: list[Any]) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fma.v{a.type.count}f32", a.type, [a, b, c])


def _splat_of(kind: _VectorType) -> Any:
    def splat(_: Any, value: Any) -> Any:
        return kind(types.float32), lambda c, builder, s, args: _repeat(
            builder, args[0], kind.lanes
        )

    return intrinsic(splat)


splat, splat_panel = _splat_of(_VECTOR), _splat_of(_PANEL)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _read(builder, _address(context, builder, array, *args), _FLOAT, LANES)

    return _VECTOR(array, types.intp), emit


def _is_paired(array: Any) -> bool:
    return array.dtype in (types.int32, types.uint32)


def _widened(builder: Any, address: Any, dtype: Any, lanes: int) -> Any:
    """Numbers as float32. A pair stays as it is, in one lane."""
    result = ir.VectorType(_FLOAT, lanes)
    if dtype.bitwidth == 32:
        return _read(builder, address, _FLOAT, lanes)
    if dtype == types.uint16:
        return builder.fpext(_read(builder, address, ir.HalfType(), lanes), result)
    bits = builder.zext(_read(builder, address, _SHORT, lanes), ir.VectorType(_INT, lanes))
    return builder.bitcast(builder.shl(bits, _ints([16] * lanes)), result)


@intrinsic
def load_panel(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _widened(builder, _address(context, builder, array, *args), array.dtype, PANEL)

    return _PANEL(array, types.intp), emit


@intrinsic
def load_parts(_: Any, array: Any, first: Any, second: Any) -> Any:
    """A panel of cached numbers: LANES from `first`, and from `second` if a panel has room."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = [
            _widened(builder, _address(context, builder, array, args[0], at), array.dtype, LANES)
            for at in args[1 : 1 + PANEL // LANES]
        ]
        return builder.shuffle_vector(parts[0], parts[-1], _ints(range(PANEL)))

    return _PANEL(array, types.intp, types.intp), emit


def _on_bits(instruction: str, constant: int) -> Any:
    def apply(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            bits = builder.bitcast(args[0], ir.VectorType(_INT, vector.lanes))
            bits = getattr(builder, instruction)(bits, _ints([constant] * vector.lanes))
            return builder.bitcast(bits, args[0].type)

        return vector(vector), emit

    return intrinsic(apply)


# A bfloat16 is the top half of a float32, so a shift or a mask widens one of a pair.
firsts, seconds = _on_bits("shl", 16), _on_bits("and_", -0x10000)
without_seconds = _on_bits("and_", 0xFFFF)
_low_bits_as_exponent = _on_bits("shl", 23)


def _constant_of(value_for: Callable[[Any], int]) -> Any:
    """A function of an array's dtype. Unlike `itemsize`, the compiler can see its value."""

    def apply(_: Any, array: Any) -> Any:
        value = value_for(array)
        return types.intp(array), lambda context, *_: context.get_constant(types.intp, value)

    return intrinsic(apply)


per_cache_line = _constant_of(lambda array: 512 // array.dtype.bitwidth)  # elements
per_element = _constant_of(lambda array: 1 + _is_paired(array))  # numbers


def _narrowed(builder: Any, dtype: Any, value: Any) -> Any:
    if dtype == types.float32:
        return value
    if dtype == types.uint16:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), _SHORT)
    bits = builder.bitcast(value, _INT)
    is_odd = builder.and_(builder.lshr(bits, _INT(16)), _INT(1))
    rounded = builder.lshr(builder.add(builder.add(bits, _INT(0x7FFF)), is_odd), _INT(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.select(is_nan, _SHORT(0x7FC0), builder.trunc(rounded, _SHORT))


@intrinsic
def narrowed(_: Any, array: Any, value: Any) -> Any:
    """A float32 as an element of that array, rounded to the nearest and in a tie to even."""
    signature = array.dtype(array, types.float32)
    return signature, lambda c, builder, s, args: _narrowed(builder, array.dtype, args[1])


@intrinsic
def store_number(_: Any, array: Any, offset: Any, half: Any, value: Any) -> Any:
    """Round a float32 into an element, or into that half of a pair."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        number = _narrowed(builder, array.dtype, args[3])
        address = _address(context, builder, array, args[0], args[1])
        address = builder.bitcast(address, number.type.as_pointer())
        builder.store(number, builder.gep(address, [args[2]], source_etype=number.type))

    return types.none(array, types.intp, types.intp, types.float32), emit


def new_operands(rows: int, columns: int, stored: np.ndarray) -> Any:
    """Room for the activations that multiply those weights, keys or values."""


@overload(new_operands)
def _operands_by_type(rows, columns, stored):  # type: ignore[no-untyped-def]
    dtype, count = (np.uint32, 2) if stored.dtype == types.uint32 else (np.float32, 1)
    return lambda rows, columns, stored: aligned(rows, columns // count, dtype)


@intrinsic
def store_operands(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store a vector into an array of `new_operands`. As pairs it takes LANES / 2 elements."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, numbers = _address(context, builder, array, args[0], args[1]), args[2]
        if _is_paired(array):
            name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
            numbers = _call(builder, name, ir.VectorType(_SHORT, LANES), [numbers])
        builder.store(numbers, builder.bitcast(address, numbers.type.as_pointer()), align=1)

    return types.none(array, types.intp, vector), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, array, args[0], args[1])
        builder.store(args[2], builder.bitcast(address, args[2].type.as_pointer()), align=1)

    return types.none(array, types.intp, vector), emit


@intrinsic
def transpose(
    _: Any, source: Any, offset: Any, stride: Any, target: Any, place: Any, target_stride: Any
) -> Any:
    """Copy LANES x LANES elements, transposed. On each side, their rows lie a stride apart."""
    side = 128 // source.dtype.bitwidth  # shuffles are cheapest within 128 bits

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        element = context.get_data_type(source.dtype)

        def gather(row: int, column: int) -> Any:
            """`side` elements from each of the rows `row`, `row + side` and so on."""
            parts = []
            for own in range(row, LANES, side):
                start = builder.add(args[1], builder.mul(args[2], args[2].type(own)))
                at = builder.add(start, start.type(column))
                address = _address(context, builder, source, args[0], at)
                parts.append(_read(builder, address, element, side))
            while len(parts) > 1:
                both, pairs = _ints(range(2 * parts[0].type.count)), range(0, len(parts), 2)
                parts = [builder.shuffle_vector(*parts[k : k + 2], both) for k in pairs]
            return parts[0]

        def interleave(left: Any, right: Any, half: int) -> Any:
            firsts = (k - k % side + k % side // 2 + half * side // 2 for k in range(LANES))
            order = _ints(first + k % 2 * LANES for k, first in enumerate(firsts))
            return builder.shuffle_vector(left, right, order)

        for column in range(0, LANES, side):
            rows = [gather(row, column) for row in range(side)]
            for _ in range(side.bit_length() - 1):
                pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
                rows = [interleave(left, right, half) for left, right in pairs for half in (0, 1)]
            for index, row in enumerate(rows, column):
                at = builder.add(args[4], builder.mul(args[5], args[5].type(index)))
                address = _address(context, builder, target, args[3], at)
                builder.store(row, builder.bitcast(address, row.type.as_pointer()), align=1)

    return types.none(source, types.intp, types.intp, target, types.intp, types.intp), emit


@intrinsic
def keep_order(_: Any) -> Any:
    """No load moves across this. The compiler would hoist so many that a tile's sums spill."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    return types.none(), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to fetch a cache line. An offset past the array's end is harmless.

    It goes to the L2 cache, which can await more lines at once than the L1 can.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *args), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _INT(0), _INT(2), _INT(1)])

    return types.none(array, types.intp), emit


@intrinsic
def claim(_: Any, counters: Any, offset: Any) -> Any:
    """Add one to an int64 atomically, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, counters, *args)
        return builder.atomic_rmw("add", address, args[1].type(1), "monotonic")

    return types.int64(counters, types.intp), emit


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return types.float32(vector, types.intp), lambda c, b, s, args: b.extract_element(*args)


@intrinsic
def with_lane(_: Any, vector: Any, value: Any, index: Any) -> Any:
    signature = vector(vector, types.float32, types.intp)
    return signature, lambda c, builder, s, args: builder.insert_element(*args)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return a(a, b, c), lambda context, builder, s, args: _fma(builder, *args)


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[3])

    return a(a, b, then, otherwise), emit


@intrinsic
def lanes_less(_: Any, a: Any, b: Any) -> Any:
    """A bit for each lane in which `a < b`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(a.lanes))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(a, b), emit


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    return bits(bits), lambda c, builder, s, args: builder.cttz(args[0], ir.IntType(1)(1))


def _add_pair_products(builder: Any, pairs: Any, factors: Any, sums: Any) -> Any:
    """The instruction takes one register, and a panel is two."""
    halves = []
    for start in (0, LANES):
        lanes = _ints(range(start, start + LANES))
        *both, before = (builder.shuffle_vector(x, x, lanes) for x in (pairs, factors, sums))
        both = [builder.bitcast(x, ir.VectorType(_INT, LANES)) for x in both]
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        halves.append(_call(builder, name, before.type, [before, *both]))
    return builder.shuffle_vector(*halves, _ints(range(PANEL)))


@intrinsic
def add_outer(_: Any, tile: Any, array: Any, offset: Any, stride: Any, vector: Any) -> Any:
    """The inner step of every GEMM: `tile[row] += array[offset + row * stride] * vector`.

    If the array holds pairs, so must the vector, and both products are added.
    """
    add = _add_pair_products if _is_paired(array) else _fma

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums, data, start, step, factors = args
        for row in range(tile.count):
            offset = builder.add(start, builder.mul(step, step.type(row)))
            scalar = builder.load(_address(context, builder, array, data, offset))
            scalars, before = (
                _repeat(builder, scalar, vector.lanes),
                builder.extract_value(sums, row),
            )
            sums = builder.insert_value(sums, add(builder, scalars, factors, before), row)
        return sums

    return tile(tile, array, types.intp, types.intp, vector), emit


def _folded(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine a vector's halves until one lane is left."""
    while half := vector.type.count // 2:
        places = (_ints(range(start, start + half)) for start in (0, half))
        vector = combine(*(builder.shuffle_vector(vector, vector, each) for each in places))
    return builder.extract_element(vector, _INT(0))


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = builder.fpext(args[0], ir.VectorType(ir.DoubleType(), vector.lanes))
        return _folded(builder, wide, builder.fadd)

    return types.float64(vector), emit


@intrinsic
def _largest_lane(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        larger = lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a)  # noqa: E731
        return _folded(builder, args[0], larger)

    return types.float32(vector), emit


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return a(a, b), lambda c, builder, s, args: getattr(builder, instruction)(*args)

    on_vectors = lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, _VectorType) else None  # noqa: E731
    overload(symbol)(on_vectors)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@inlined
def tiles_for(rows: int) -> int:
    """Callers size them evenly, as in 4 + 5 for 9 rows, since a small tile waits on its sums."""
    return (rows + TILE_ROWS - 1) // TILE_ROWS


def tiled(body: Any) -> Any:
    """Turn `body(tile, args)` into `run(rows, start, args)`, compiled for each count of rows."""

    @inlined
    def run(rows: int, start: Vector, args: Any) -> None:
        if rows == 1:
            body((start,), args)
        elif rows == 2:
            body((start, start), args)
        elif rows == 3:
            body((start, start, start), args)
        elif rows == 4:
            body((start, start, start, start), args)
        elif rows == 5:
            body((start, start, start, start, start), args)
        elif rows == 6 or TILE_ROWS == 6:
            body((start, start, start, start, start, start), args)
        elif rows == 7:
            body((start, start, start, start, start, start, start), args)
        else:
            body((start, start, start, start, start, start, start, start), args)

    return run


@allocating_helper
def aligned(rows: int, columns: int, dtype: Any = np.float32) -> np.ndarray:
    """A vector that lies across two cache lines takes twice as long to load or store."""
    memory = np.empty(rows * columns + 2 * LANES, dtype)
    start = -(np.int64(memory.ctypes.data) // memory.itemsize) % per_cache_line(memory)
    return memory[start : start + rows * columns].reshape(rows, columns)


@inlined
def load_up_to(row: Any, offset: int, fill: float) -> Vector:
    """Load from a one-dimensional array, with `fill` in the lanes past its end."""
    if offset + LANES <= len(row):
        return load(row, offset)
    vector = splat(fill)
    for index in range(len(row) - offset):
        vector = with_lane(vector, row[offset + index], index)
    return vector


@inlined
def store_up_to(row: Any, offset: int, vector: Vector) -> None:
    """Store into a one-dimensional array, dropping the lanes past its end."""
    if offset + LANES <= len(row):
        store(row, offset, vector)
    else:
        for index in range(len(row) - offset):
            row[offset + index] = lane(vector, index)


@inlined
def largest(row: Any) -> float:
    peaks = splat(-np.inf)
    for offset in range(0, len(row), LANES):
        values = load_up_to(row, offset, -np.inf)
        peaks = if_less(peaks, values, values, peaks)
    return _largest_lane(peaks)


@inlined
def exp(x: Vector) -> Vector:
    """Within two units in the last place; zero below -80, so that no multiple is subnormal."""
    x = if_less(splat(88.0), x, splat(88.0), x)
    # Adding 1.5 * 2**23 rounds x / ln 2 to an integer n and leaves n + 127 in the low bits.
    rounder = splat(12582912.0 + 127.0)
    shifted = fma(x, splat(1.4426950408889634), rounder)
    n = shifted - rounder
    rest = fma(n, splat(2.1219444005469057e-4), fma(n, splat(-0.693359375), x))  # x - n ln 2
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, splat(coefficient))
    return if_less(x, splat(-80.0), splat(0.0), series * _low_bits_as_exponent(shifted))
