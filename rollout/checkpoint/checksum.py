"""A digest of weights that adds up over buckets and shards, in any order.

An element adds `(bits + 1) * a * b` modulo 2**64, where `bits` is its value read as a signed
integer, and `a` and `b` are odd hashes of the parameter's name with its row and with its column.
An odd multiplier cannot cancel a difference, so a change to any one element always shows.
It guards against accidents, not against an adversary.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from rollout.runtime.cuda import upload

_BLOCK_ELEMENTS = 2**23  # widened to 64 bits at a time
_INTEGERS = {2: torch.int16, 4: torch.int32}
_INFINITIES = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00, torch.float32: 0x7F800000}


def _key(label: str) -> int:
    return int.from_bytes(hashlib.sha256(label.encode()).digest()[:8], "little", signed=True)


def _multipliers(label: str, start: int, count: int, device: torch.device) -> Tensor:
    places = np.arange(start, start + count, dtype=np.uint64)
    mixed = np.uint64(_key(label) % 2**64) + places * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return upload((mixed | np.uint64(1)).view(np.int64), np.int64, device)


def _as_bits(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(len(tensor), -1).view(_INTEGERS[tensor.dtype.itemsize])


def _on_the_cpu(
    name: str, target: Tensor, source: Tensor | None, first_row: int, first_column: int
) -> tuple[Tensor, bool]:
    from rollout.kernels.cpu.digests import digest  # late: a GPU's ranks need no Numba

    bits = written = _as_bits(target).contiguous().numpy()
    if source is None:
        read = bits[:0]
    elif source.dtype == target.dtype:
        read = _as_bits(source).numpy()
    else:  # the kernels know float16 as unsigned
        read = source.detach().numpy().reshape(bits.shape)
        written = bits.view(np.uint16) if target.dtype == torch.float16 else bits
    keys = _key(f"{name}/row"), first_row, _key(f"{name}/column"), first_column
    total, largest = digest(read, written, bits, *keys)
    return torch.tensor(total), largest < _INFINITIES.get(target.dtype, 0)


def digest_term(name: str, tensor: Tensor, first_row: int = 0, first_column: int = 0) -> Tensor:
    """What a tensor adds to the checksum, on its device and without waiting for that.

    For a shard, give its first row and column.
    """
    if tensor.is_cpu:
        return _on_the_cpu(name, tensor, None, first_row, first_column)[0]
    bits = _as_bits(tensor)
    rows, columns = bits.shape
    by_row = _multipliers(f"{name}/row", first_row, rows, bits.device)
    by_column = _multipliers(f"{name}/column", first_column, columns, bits.device)
    blocks = bits.split(max(_BLOCK_ELEMENTS // columns, 1))
    sums = torch.cat([block.long().mul_(by_column).sum(1) for block in blocks])
    return ((sums + by_column.sum()) * by_row).sum()


def copy_with_digest(
    name: str, target: Tensor, source: Tensor, first_row: int = 0, first_column: int = 0
) -> tuple[Tensor, bool]:
    """Cast `source` into a contiguous `target`, both on the CPU, in one pass where they allow it.

    Returns the target's `digest_term`, and whether all of its values are finite.
    """
    if source.is_contiguous() and source.dtype in (target.dtype, torch.float32):
        return _on_the_cpu(name, target, source, first_row, first_column)
    return _on_the_cpu(name, target.copy_(source), None, first_row, first_column)


def read_digests(terms: list[Tensor]) -> list[int]:
    """Bring terms to the host, with one wait for each device. They lose their order."""
    by_device = ([x for x in terms if x.device == own] for own in {x.device for x in terms})
    return [digest for own in by_device for digest in torch.stack(own).tolist()]


def tensor_digest(name: str, tensor: Tensor) -> int:
    return int(digest_term(name, tensor))


def format_checksum(digests: Iterable[int]) -> str:
    return f"{sum(digests) % 2**64:016x}"
