"""The elements of a tensor whose bits have changed, as bytes that any transport can carry.

A delta is a uint8 tensor named as its weight with SUFFIX. After the header, zstd holds the gap
before each changed element and its XOR with the old bits, as planes of bytes: the high ones are
nearly all 0. Only zstd runs on the host. The rest runs on the tensor's device.
"""

import functools
import struct
from typing import Any

import torch
from torch import Tensor

from rollout.errors import InvalidInput

SUFFIX = "@delta"
_HEADER = struct.Struct("<QQB")  # the tensor's elements, those that changed, and the bytes of each
_GAP_BYTES = 8
_DENSEST = 0.4  # with more changed, it cannot pay for the work


@functools.cache
def _zstd() -> Any:
    import pyarrow  # late, since it is large and most engines never see a delta

    return pyarrow.Codec("zstd", 1)


def bits_of(tensor: Tensor) -> Tensor:
    return tensor.view({2: torch.int16, 4: torch.int32}[tensor.dtype.itemsize])


def _planes(values: Tensor) -> Tensor:
    """[bytes of a value, values]"""
    return values.view(torch.uint8).view(len(values), values.itemsize).T


def _from_planes(planes: Tensor, dtype: torch.dtype) -> Tensor:
    values = planes.new_empty(planes.shape[1], dtype=dtype)
    _planes(values).copy_(planes)
    return values


def encode_flips(changes: Tensor) -> Tensor:
    flips = changes.flatten()
    places = flips.nonzero()[:, 0]
    gaps = places.diff(prepend=places.new_full([1], -1)) - 1
    planes = torch.cat([_planes(gaps), _planes(flips[places])]).cpu()
    header = _HEADER.pack(len(flips), len(places), flips.itemsize)
    content = bytearray(header + _zstd().compress(planes.numpy().tobytes(), asbytes=True))
    return torch.frombuffer(content, dtype=torch.uint8)


def encode_delta(old: Tensor, new: Tensor) -> tuple[Tensor | None, int]:
    """The delta, unless the whole tensor is about as small, and how many elements changed."""
    flips = bits_of(old) ^ bits_of(new)
    if (changed := int(flips.count_nonzero())) > _DENSEST * flips.numel():
        return None, changed
    delta = encode_flips(flips)
    return delta if delta.nbytes < flips.nbytes or not changed else None, changed


def decode_delta(
    name: str, delta: Tensor, elements: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """[elements]: what to XOR with the old bits."""
    flips = bits_of(torch.zeros(elements, dtype=dtype, device=device))
    try:
        content = delta.cpu().numpy().tobytes()
        declared, changed, size = _HEADER.unpack_from(content)
        if (declared, size) != (elements, dtype.itemsize) or changed > elements:
            raise ValueError(f"it is not for {elements} elements of {dtype}")
        packed = _zstd().decompress(content[_HEADER.size :], changed * (_GAP_BYTES + size))
        if not changed:
            return flips
        planes = torch.frombuffer(packed, dtype=torch.uint8).to(device).view(-1, changed)
        gaps = _from_planes(planes[:_GAP_BYTES], torch.int64)
        places = (gaps.where(gaps >= 0, elements).clamp_(max=elements) + 1).cumsum(0) - 1
        if places.max() >= elements:
            raise ValueError("an index is past the tensor's end")
    except (ValueError, TypeError, OSError, struct.error) as error:
        raise InvalidInput(f"the delta of {name!r} is damaged or cut off: {error}") from None
    return flips.index_copy_(0, places, _from_planes(planes[_GAP_BYTES:], flips.dtype))
