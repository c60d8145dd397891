"""Tensor parallelism: which shard of each dimension is this rank's, and the collectives."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """A rank's range within a dimension of `total`."""

    total: int
    start: int
    size: int
    is_first_copy: bool = False  # the range is less than the whole, and no lower rank has it

    @property
    def slice(self) -> slice:
        return slice(self.start, self.start + self.size)


def whole(total: int) -> Shard:
    return Shard(total, 0, total)


@dataclass(frozen=True)
class TensorParallel:
    rank: int = 0
    size: int = 1
    backend: Any = None  # NCCL or gloo, if there are several ranks
    is_exact: bool = True

    def shard(self, units: int, unit: int = 1) -> Shard:
        """Fewer units than ranks are replicated, as KV heads are. The last shard may be short."""
        copies = max(self.size // units, 1)
        each = -(-units // self.size)
        start = self.rank // copies * each
        size = min(each, units - start)
        return Shard(units * unit, start * unit, size * unit, self.rank % copies == 0)

    def _all_gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        self.backend.allgather([parts], [x]).wait()
        return parts

    def all_reduce(self, x: Tensor) -> Tensor:
        """The exact form adds in rank order. A library's changes its order with the size of `x`."""
        if self.size == 1:
            return x
        if not self.is_exact:
            self.backend.allreduce([x]).wait()
            return x
        first, *rest = self._all_gather(x)
        return sum(rest, first.float()).to(x.dtype)

    def all_gather_columns(self, x: Tensor, total: int) -> Tensor:
        if self.size == 1:
            return x
        padded = torch.nn.functional.pad(x, (0, -(-total // self.size) - x.shape[1]))
        return torch.cat(self._all_gather(padded), 1)[:, :total].contiguous()

    def minimum(self, value: int, device: torch.device) -> int:
        if self.size == 1:
            return value
        return min(map(int, self._all_gather(torch.tensor([value], device=device))))
