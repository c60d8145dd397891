"""Decode steps as CUDA graphs: one launch from Python instead of hundreds.

A graph replays fixed addresses. So a batch is copied into static buffers and padded to the next
size of a ladder, with rows that read and write only the scratch page. Weights are updated in
place and need no new graph; the KV pool's release does.
"""

import bisect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rollout.constants import PAGE_SIZE
from rollout.engine import cuda
from rollout.engine.models import Model
from rollout.kernels.interface import Batch, LayerCache


def ladder(largest: int) -> list[int]:
    steps = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 64)]
    return [size for size in steps if size < largest] + [largest]


class DecodeGraphs:
    def __init__(
        self, model: Model, caches: list[LayerCache], scratch_page: int, largest: int
    ) -> None:
        device, width = model.kernels.device, -(-model.spec.context_length // PAGE_SIZE)
        self._scratch_page = scratch_page
        self._sizes = ladder(largest)
        tokens, positions, slots = (
            torch.zeros(largest, dtype=torch.int64, device=device) for _ in range(3)
        )
        starts = torch.arange(largest + 1, device=device)
        page_table = tokens.new_zeros(largest, width)
        self._static = Batch(tokens, positions, slots, starts, page_table)
        dtype = model.kernels.activation_dtype
        hidden = self._hidden = torch.zeros(
            largest, model.spec.hidden_size, dtype=dtype, device=device
        )
        self._pad(0, largest)

        def forward(batch: Batch) -> None:
            hidden[: len(batch.tokens)] = model.forward(batch, caches)

        recorder = cuda.Recorder(device)
        self._replays: dict[int, Callable[[], object]] = {
            size: recorder.record(partial(forward, self._first(size)))
            for size in reversed(self._sizes)  # the smaller ones reuse the largest one's memory
        }

    def _first(self, size: int) -> Batch:
        static = self._static
        per_token = (static.tokens[:size], static.positions[:size], static.slots[:size])
        return Batch(*per_token, static.starts[: size + 1], static.page_table[:size])

    def _pad(self, start: int, end: int) -> None:
        self._static.positions[start:end].fill_(0)
        self._static.slots[start:end].fill_(self._scratch_page * PAGE_SIZE)
        self._static.page_table[start:end, 0].fill_(self._scratch_page)

    def fits(self, batch: Batch) -> bool:
        return len(batch.tokens) == len(batch.page_table) <= self._sizes[-1]

    def forward(self, batch: Batch) -> Tensor:
        """As the model's, but the result lasts only until the next call."""
        (count, width), static = batch.page_table.shape, self._static
        size = self._sizes[bisect.bisect_left(self._sizes, count)]
        static.tokens[:count] = batch.tokens
        static.positions[:count] = batch.positions
        static.slots[:count] = batch.slots
        static.page_table[:count, :width] = batch.page_table
        self._pad(count, size)
        self._replays[size]()
        return self._hidden[:count]
