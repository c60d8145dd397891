"""The elements of a tensor whose bits have changed, as bytes that any transport can carry.

A delta is a uint8 tensor named as its weight with SUFFIX. After the header, zstd holds the gap
before each changed element and its XOR with the old bits, as planes of bytes: the high ones are
nearly all 0.
"""

import functools
import struct
from typing import Any

import numpy as np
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


def _planes(values: np.ndarray) -> np.ndarray:
    return values.view(np.uint8).reshape(-1, values.itemsize).T


def encode_flips(changes: Tensor) -> Tensor:
    flips = changes.flatten().numpy()
    places = np.flatnonzero(flips != 0)
    planes = np.concatenate([_planes(np.diff(places, prepend=-1) - 1), _planes(flips[places])])
    header = _HEADER.pack(len(flips), len(places), flips.itemsize)
    content = bytearray(header + _zstd().compress(planes.tobytes(), asbytes=True))
    return torch.frombuffer(content, dtype=torch.uint8)


def encode_delta(old: Tensor, new: Tensor) -> tuple[Tensor | None, int]:
    """The delta, unless the whole tensor is about as small, and how many elements changed."""
    flips = bits_of(old) ^ bits_of(new)
    if (changed := int(np.count_nonzero(flips.numpy()))) > _DENSEST * flips.numel():
        return None, changed
    delta = encode_flips(flips)
    return delta if delta.nbytes < flips.nbytes or not changed else None, changed


def decode_delta(name: str, delta: Tensor, elements: int, dtype: torch.dtype) -> Tensor:
    """[elements]: what to XOR with the old bits."""
    try:
        content = delta.cpu().numpy().tobytes()
        declared, changed, size = _HEADER.unpack_from(content)
        if (declared, size) != (elements, dtype.itemsize) or changed > elements:
            raise ValueError(f"it is not for {elements} elements of {dtype}")
        packed = _zstd().decompress(content[_HEADER.size :], changed * (_GAP_BYTES + size))
        planes = np.frombuffer(packed, np.uint8).reshape(_GAP_BYTES + size, changed)
        gaps = planes[:_GAP_BYTES].T.flatten().view(np.uint64)
        places = np.cumsum(np.minimum(gaps, elements) + 1) - 1
        if places.max(initial=0) >= elements:
            raise ValueError("an index is past the tensor's end")
    except (ValueError, TypeError, OSError, struct.error) as error:
        raise InvalidInput(f"the delta of {name!r} is damaged or cut off: {error}") from None
    flips = np.zeros(elements, f"i{size}")
    flips[places] = planes[_GAP_BYTES:].T.flatten().view(flips.dtype)
    return torch.from_numpy(flips)
