"""Tensor parallelism: which part of each dimension is this rank's, and joining the results."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Part:
    """A rank's range within a dimension of `total`."""

    total: int
    start: int
    size: int
    is_first_copy: bool = False  # of a range that is less than the whole

    @property
    def slice(self) -> slice:
        return slice(self.start, self.start + self.size)


def whole(total: int) -> Part:
    return Part(total, 0, total)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    backend: Any = None  # NCCL or gloo, if there are several
    is_exact: bool = True

    def part(self, units: int, unit: int = 1) -> Part:
        """Fewer units than ranks are copied, as KV heads are. The last part may be short."""
        copies, each = max(self.count // units, 1), -(-units // self.count)
        start = self.rank // copies * each
        size = min(each, units - start)
        return Part(units * unit, start * unit, size * unit, self.rank % copies == 0)

    def _gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.count)]
        self.backend.allgather([parts], [x]).wait()
        return parts

    def add(self, x: Tensor) -> Tensor:
        """The sum over ranks. A stock all-reduce changes its order with the size of `x`."""
        if self.count == 1:
            return x
        if not self.is_exact:
            self.backend.allreduce([x]).wait()
            return x
        first, *rest = self._gather(x)
        return sum(rest, first.float()).to(x.dtype)

    def join(self, x: Tensor, total: int) -> Tensor:
        """Put the ranks' columns side by side."""
        if self.count == 1:
            return x
        padded = torch.nn.functional.pad(x, (0, -(-total // self.count) - x.shape[1]))
        return torch.cat(self._gather(padded), 1)[:, :total].contiguous()

    def smallest(self, value: int, device: torch.device) -> int:
        if self.count == 1:
            return value
        return min(map(int, self._gather(torch.tensor([value], device=device))))
