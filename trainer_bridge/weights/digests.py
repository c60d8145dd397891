"""Quick digests of this rank's shards, which tell whether weights have changed.

They sum the bits, because PEFT and ZeRO write through `.data`, which torch's version counters miss.
"""

import torch
from torch import Tensor

from trainer_bridge.weights.sharding import local_shard
from trainer_bridge.weights.source import Weight

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16}


def _bit_sum(tensor: Tensor) -> Tensor:
    """It adds the widest words that the shard's place in memory allows. The sum wraps round."""
    shard = local_shard(tensor).flatten()
    offset = int(shard.storage_offset()) * shard.itemsize
    size = next(size for size in _WORDS if offset % size == shard.nbytes % size == 0)
    words = shard.view(_WORDS[size]) if len(shard) else shard.long()
    return words.sum(dtype=words.dtype)


def base_digest(weights: list[Weight]) -> int:
    """A digest of the frozen base, which a merged adapter would change."""
    sums = [_bit_sum(weight.base) for weight in weights]  # all are queued before the first is read
    return hash(tuple(map(int, sums)))


def weight_digests(weights: list[Weight]) -> frozenset[int]:
    """A digest of each weight with its active adapters."""
    sums = [list(map(_bit_sum, (each.base, *each.adapter_tensors))) for each in weights]
    return frozenset(
        hash((*map(int, own), *(change.scale for change in weight.changes)))
        for weight, own in zip(weights, sums, strict=True)
    )
