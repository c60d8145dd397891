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


def _multipliers(label: str, start: int, count: int, device: torch.device) -> Tensor:
    key = np.frombuffer(hashlib.sha256(label.encode()).digest()[:8], "<u8")
    mixed = key + np.arange(start, start + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return upload((mixed | np.uint64(1)).view(np.int64), np.int64, device)


def _row_sums(bits: Tensor, by_column: Tensor) -> Tensor:
    if bits.device.type == "cpu":
        from rollout.kernels.cpu.rowwise import weighted_sums  # late: a GPU's ranks need no Numba

        return torch.from_numpy(weighted_sums(bits.contiguous().numpy(), by_column.numpy()))
    blocks = bits.split(max(_BLOCK_ELEMENTS // len(by_column), 1))
    return torch.cat([block.long().mul_(by_column).sum(1) for block in blocks])


def digest_term(name: str, tensor: Tensor, first_row: int = 0, first_column: int = 0) -> Tensor:
    """What a tensor adds to the checksum, on its device and without waiting for that.

    For a shard, give its first row and column.
    """
    bits = tensor.detach().reshape(len(tensor), -1).view(_INTEGERS[tensor.dtype.itemsize])
    rows, columns = bits.shape
    by_row = _multipliers(f"{name}/row", first_row, rows, bits.device)
    by_column = _multipliers(f"{name}/column", first_column, columns, bits.device)
    return ((_row_sums(bits, by_column) + by_column.sum()) * by_row).sum()


def read_digests(terms: list[Tensor]) -> list[int]:
    """Bring terms to the host, with one wait for each device. They lose their order."""
    by_device = ([x for x in terms if x.device == own] for own in {x.device for x in terms})
    return [digest for own in by_device for digest in torch.stack(own).tolist()]


def tensor_digest(name: str, tensor: Tensor) -> int:
    return int(digest_term(name, tensor))


def format_checksum(digests: Iterable[int]) -> str:
    return f"{sum(digests) % 2**64:016x}"
