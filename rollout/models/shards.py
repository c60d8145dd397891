"""Tensor parallelism: which shard of each dimension is this rank's, and the collectives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import AllToAllOptions

# Above this, an exact all-reduce saves traffic by taking two collectives, as a ring does.
LARGEST_GATHERED_BYTES = 2**20


@dataclass(frozen=True)
class Shard:
    """A rank's part of a dimension of `total`. Only rows ever have several ranges."""

    total: int
    ranges: tuple[slice, ...]
    is_first_copy: bool = False  # it is less than the whole, and no lower rank has it

    @property
    def start(self) -> int:
        return self.ranges[0].start

    @property
    def size(self) -> int:
        return sum(each.stop - each.start for each in self.ranges)


def whole(total: int) -> Shard:
    return Shard(total, (slice(0, total),))


def end_to_end(*parts: Shard) -> Shard:
    """For a tensor that holds several projections, of each of which a rank has a shard."""
    total = 0
    ranges = []
    for part in parts:
        ranges += [slice(total + each.start, total + each.stop) for each in part.ranges]
        total += part.total
    is_whole = all(part.size == part.total for part in parts)
    return whole(total) if is_whole else Shard(total, tuple(ranges), parts[0].is_first_copy)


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
        own = slice(start * unit, min(start + each, units) * unit)
        return Shard(units * unit, (own,), self.rank % copies == 0)

    def _all_gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]"""
        parts = x.new_empty((self.size, *x.shape))
        self.backend._allgather_base(parts.flatten(), x.flatten()).wait()
        return parts

    def all_reduce(self, x: Tensor, add_terms: Callable[[Tensor], Tensor]) -> Tensor:
        """The exact form adds in rank order. A library's changes its order with the size of `x`."""
        if self.size == 1:
            return x
        if self.size == 2 or not self.is_exact:  # two terms have only one sum
            self.backend.allreduce([x]).wait()
            return x
        if x.nbytes <= LARGEST_GATHERED_BYTES:
            return add_terms(self._all_gather(x))
        # Each rank adds up a share of the tokens.
        sent = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % self.size))
        terms = torch.empty_like(sent)
        self.backend.alltoall_base(terms, sent, [], [], AllToAllOptions()).wait()
        own = add_terms(terms.view(self.size, -1, x.shape[1]))
        return self._all_gather(own).flatten(0, 1)[: len(x)]

    def all_gather_columns(self, x: Tensor, total: int) -> Tensor:
        if self.size == 1:
            return x
        padded = torch.nn.functional.pad(x, (0, -(-total // self.size) - x.shape[1]))
        return torch.cat(self._all_gather(padded).unbind(), 1)[:, :total].contiguous()

    def minimum(self, value: int, device: torch.device) -> int:
        if self.size == 1:
            return value
        return min(map(int, self._all_gather(torch.tensor([value], device=device))))
