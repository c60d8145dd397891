"""Small steps as CUDA graphs: one launch from Python instead of hundreds.

A graph replays fixed addresses and shapes. So a step's tokens are padded to the next size of a
ladder and copied into that graph's own inputs. Only their number matters: decodes, drafts and short
prefills replay the same graphs. Weights are updated in place and need no new graph.

A step with adapters launches more kernels. Its graph is captured when it is first needed, and then
serves all adapters of the same ranks.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rollout.kernels.interface import ForwardBatch, LoraBatch
from rollout.models.interface import Model
from rollout.runtime import cuda

MOST_ADAPTER_GRAPHS = 128  # beyond this, the oldest is dropped


def ladder(largest: int) -> list[int]:
    steps = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 64)]
    return [size for size in steps if size < largest] + [largest]


def _inputs(batch: ForwardBatch, lora: LoraBatch | None) -> list[Tensor]:
    runs = (batch.runs.starts, batch.runs.pieces, batch.runs.writes) if batch.runs else ()
    optional = (batch.angle_rows, batch.window_indices, lora.handles if lora else None)
    inputs = (batch.tokens, batch.positions, batch.slots, batch.kv_indices, *runs, *optional)
    return [each for each in inputs if each is not None]


@dataclass(slots=True)
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], Tensor]


class Graphs:
    def __init__(self, model: Model, caches: list[Any], largest: int) -> None:
        self.sizes = ladder(largest)
        self._model = model
        self._caches = caches
        self._recorder = cuda.GraphRecorder(model.kernels.device)
        self._page_table: Tensor | None = None  # the one that the graphs read
        self._graphs: dict[tuple[int, tuple[int, ...]], _Graph] = {}  # by size and LoRA ranks

    def size_for(self, tokens: int) -> int:
        """The smallest graph that holds so many tokens, or 0 if none does."""
        index = bisect.bisect_left(self.sizes, tokens)
        return self.sizes[index] if index < len(self.sizes) else 0

    def forward(self, batch: ForwardBatch, lora: LoraBatch | None = None) -> Tensor:
        """Run the model's forward pass, on a batch padded to one of the graphs' sizes.

        A missing graph is captured first. The result lasts only until the next call.
        """
        if batch.page_table is not self._page_table:
            self._page_table = batch.page_table
            self._graphs.clear()
            # A memory pool cannot outlive its graphs, so the new ones need a new recorder.
            self._recorder = cuda.GraphRecorder(self._model.kernels.device)
        key = (len(batch.tokens), lora.ranks if lora else ())
        if graph := self._graphs.get(key):
            torch._foreach_copy_(graph.inputs, _inputs(batch, lora))
        else:
            graph = self._graphs[key] = self._capture(batch, lora)
            if len(adapted := [key for key in self._graphs if key[1]]) > MOST_ADAPTER_GRAPHS:
                del self._graphs[adapted[0]]
        return graph.replay()

    def _capture(self, batch: ForwardBatch, lora: LoraBatch | None) -> _Graph:
        """The step runs twice. Keys and values are written again, but states must advance once."""
        model, caches = self._model, self._caches  # a reference to `self` would make a cycle

        def step() -> Tensor:
            return model.forward(replace(batch), caches, lora=lora)  # a copy has no tiles yet

        writes = batch.runs.writes.clone() if batch.runs else None
        if batch.runs:
            batch.runs.writes.fill_(-1)
        replay = self._recorder.record(step)
        if batch.runs and writes is not None:
            batch.runs.writes.copy_(writes)
        return _Graph(_inputs(batch, lora), replay)
