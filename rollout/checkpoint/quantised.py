"""A quantised checkpoint's weights, under the names and shapes of the unquantised model.

A weight is stored as codes and scales, which may lie in different files. It is decoded only when it
is sliced, a strip of rows at a time, so a rank needs little more memory than its own block takes.
The scales of activations and of KV are skipped, since we quantise neither.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollout.checkpoint.tensors import (
    FLOATS,
    NamedTensors,
    Sliceable,
    in_full,
    list_file,
    read_files,
)
from rollout.errors import InvalidInput
from rollout.protocol.model_spec import Quantisation

STRIP_ELEMENTS = 2**20
_FP8 = torch.float8_e4m3fn
_CODES = {"F8_E4M3": _FP8, "U8": torch.uint8, "I32": torch.int32}
_INT4_PER_WORD = 8
_OF_ACTIVATIONS = tuple(
    f".{kind}_{part}"
    for kind in ("activation", "input", "output", "q", "k", "v", "kv")
    for part in ("scale", "zero_point")
)

Stored = dict[str, Sliceable]  # a decoder removes the tensors that it uses


@dataclass(frozen=True)
class WidenedTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    decode: Callable[[slice], Tensor]  # some of the first dimension, and all of the others
    unit: int = 1  # such a slice begins at a multiple of this

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        block = torch.empty([each.stop - each.start for each in index], dtype=self.dtype)
        start, stop = index[0].start, index[0].stop
        step = max(STRIP_ELEMENTS // math.prod(self.shape[1:]) // self.unit, 1) * self.unit
        for first in range(start - start % self.unit, stop, step):
            top, end = max(first, start), min(first + step, stop)
            strip = self.decode(slice(first, end))
            block[top - start : end - start] = strip[(slice(top - first, None), *index[1:])]
        return block


def _rows(tensor: Sliceable, rows: slice, each: int = 1) -> Tensor:
    """The part of a tensor that serves these rows of a weight, if one of its rows serves `each`."""
    own = slice(rows.start // each, -(-rows.stop // each))
    return tensor[(own, *(slice(0, size) for size in tensor.shape[1:]))]


def _grid(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // side) for size, side in zip(shape, block, strict=True))


def _take(stored: Stored, name: str, dtype: torch.dtype | None = None) -> Sliceable:
    """Without a `dtype`, it must be a float."""
    if (tensor := stored.pop(name, None)) is None:
        raise InvalidInput(f"the quantised checkpoint lacks {name!r}")
    if tensor.dtype != dtype if dtype else not tensor.dtype.is_floating_point:
        raise InvalidInput(f"{name!r} has dtype {tensor.dtype}, and not {dtype or 'a float'}")
    return tensor


def _misfit(name: str, tensor: Sliceable, weight: tuple[int, ...]) -> InvalidInput:
    return InvalidInput(
        f"{name!r} has shape {list(tensor.shape)}, which does not fit a weight of {list(weight)} "
        "under the quantization_config"
    )


def _fp8(stored: Stored, name: str, quantisation: Quantisation) -> tuple[str, WidenedTensor] | None:
    """Codes times their block's scale, in float32.

    transformers does the same, but refuses a last block that is short, as DeepSeek's latents have.
    """
    scales_name = next((x for x in (f"{name}_scale_inv", f"{name}_scale") if x in stored), None)
    if scales_name is None and stored[name].dtype != _FP8:
        return None
    if scales_name is None and any(".experts.down_proj_scale_inv" in each for each in stored):
        raise InvalidInput(f"{name!r} is one expert's, with fused scales, which is not supported")
    scales_name = scales_name or f"{name}_scale_inv"
    codes, scales = _take(stored, name, _FP8), _take(stored, scales_name)
    shape = tuple(codes.shape)
    if math.prod(scales.shape) == 1:
        scale = in_full(scales).float().flatten()
        return name, WidenedTensor(shape, torch.float32, lambda x: _rows(codes, x).float() * scale)
    block = (1,) * (len(shape) - 2) + (quantisation.block or ())  # fused experts come first
    if len(block) != len(shape) or scales.shape != _grid(shape, block):
        raise _misfit(scales_name, scales, shape)

    def decode(rows: slice) -> Tensor:
        values, factors = _rows(codes, rows).float(), _rows(scales, rows, block[0]).float()
        for dim in (-1, -2):
            factors = factors.repeat_interleave(block[dim], dim).narrow(dim, 0, values.shape[dim])
        return values.mul_(factors)

    return name, WidenedTensor(shape, torch.float32, decode, block[0])


def _mxfp4(stored: Stored, name: str, _: Quantisation) -> tuple[str, WidenedTensor] | None:
    """gpt-oss's experts: [experts, outputs, inputs / 32, 16] bytes, and an exponent for each 32."""
    if not name.endswith("_blocks"):
        return None
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weight = name.removesuffix("_blocks")
    blocks, scales = (_take(stored, x, torch.uint8) for x in (name, f"{weight}_scales"))
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, 16):
        raise _misfit(f"{weight}_scales", scales, blocks.shape)
    experts, outputs, groups = scales.shape

    def decode(own: slice) -> Tensor:
        return convert_moe_packed_tensors(_rows(blocks, own), _rows(scales, own))

    return weight, WidenedTensor((experts, 32 * groups, outputs), torch.bfloat16, decode)


def _scale_block(args: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The rows and columns that share a scale, under compressed-tensors' arguments."""
    blocks = {"channel": (1, shape[1]), "group": (1, args.group_size), "tensor": shape}
    return tuple(blocks.get(args.strategy) or args.block_structure)


def _scheme_for(
    name: str, scales: Sliceable, shape: tuple[int, ...], kind: str, quantisation: Quantisation
) -> Any:
    """The first scheme that gives scales of this shape. Any other would give the same values."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    grid = (1, 1) if math.prod(scales.shape) == 1 else scales.shape
    for fields in quantisation.schemes if len(shape) == 2 else ():
        try:
            args = QuantizationArgs(**fields)
        except ValueError as error:
            raise InvalidInput(f"quantization_config: {' '.join(str(error).split())}") from None
        is_whole = args.strategy != "group" or shape[1] % args.group_size == 0
        if args.type == kind and is_whole and grid == _grid(shape, _scale_block(args, shape)):
            return QuantizationScheme(targets=["Linear"], weights=args)
    raise _misfit(name, scales, shape)


def _compressed(
    stored: Stored, name: str, quantisation: Quantisation
) -> tuple[str, WidenedTensor] | None:
    """FP8 as `weight`, or INT4 as `weight_packed`. The library multiplies in the scales' dtype."""
    is_packed, weight = name.endswith("_packed"), name.removesuffix("_packed")
    if not (is_packed or stored[name].dtype == _FP8 or f"{name}_scale" in stored):
        return None
    from compressed_tensors import compressors

    codes = _take(stored, name, torch.int32 if is_packed else _FP8)
    scales, shape = _take(stored, f"{weight}_scale"), tuple(codes.shape)
    if is_packed:
        if f"{weight}_shape" not in stored:
            raise InvalidInput(f"the quantised checkpoint lacks '{weight}_shape'")
        shape = tuple(map(int, in_full(stored.pop(f"{weight}_shape")).flatten()))
        if len(shape) != 2 or codes.shape != _grid(shape, (1, _INT4_PER_WORD)):
            raise _misfit(name, codes, shape)
    kind = "int" if is_packed else "float"
    scheme = _scheme_for(f"{weight}_scale", scales, shape, kind, quantisation)
    compressor: Any = (
        compressors.PackedQuantizationCompressor
        if is_packed
        else compressors.FloatQuantizationCompressor
    )
    args, zeros = scheme.weights, None
    is_by_rows = args.strategy != "tensor"
    if args.symmetric:
        stored.pop(f"{weight}_zero_point", None)  # older files hold zeros there
    else:  # they are packed down the rows
        zeros = _take(stored, f"{weight}_zero_point", torch.int32)
        if not is_by_rows or zeros.shape != _grid(scales.shape, (_INT4_PER_WORD, 1)):
            raise _misfit(f"{weight}_zero_point", zeros, shape)
    block_rows = _scale_block(args, shape)[0] if is_by_rows else 1

    def decode(rows: slice) -> Tensor:
        strip = {
            "weight_packed" if is_packed else "weight": _rows(codes, rows),
            "weight_scale": _rows(scales, rows, block_rows) if is_by_rows else in_full(scales),
            "weight_shape": torch.tensor([rows.stop - rows.start, shape[1]]),
        }
        if zeros is not None:
            strip["weight_zero_point"] = _rows(zeros, rows, _INT4_PER_WORD)
        return compressor.decompress(strip, scheme)["weight"]

    return weight, WidenedTensor(shape, scales.dtype, decode, block_rows * _INT4_PER_WORD)


_DECODERS = {"fp8": _fp8, "mxfp4": _mxfp4, "compressed-tensors": _compressed}


def read_widened(paths: list[str], quantisation: Quantisation | None) -> NamedTensors:
    """A checkpoint's tensors. Those that it stores unquantised come as they are."""
    if quantisation is None:
        yield from read_files(paths)
        return
    with ExitStack() as files:
        stored: Stored = {}
        for path in paths:
            for name, tensor in list_file(path, files, FLOATS | _CODES):
                if stored.setdefault(name, tensor) is not tensor:
                    raise InvalidInput(f"{name!r} is in two of the checkpoint's files")
        decoder = _DECODERS[quantisation.method]
        widened = [decoder(stored, name, quantisation) for name in list(stored) if name in stored]
        yield from filter(None, widened)
        yield from (item for item in stored.items() if not item[0].endswith(_OF_ACTIVATIONS))
