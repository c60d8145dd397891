"""Small steps as CUDA graphs: one launch from Python instead of hundreds.

A graph replays fixed addresses and shapes. So a step's tokens are padded to the next size of a
ladder and copied into that graph's own inputs. Only their number matters: decodes, drafts and short
prefills replay the same graphs. Weights are updated in place and need no new graph.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rollout.engine import cuda
from rollout.engine.models import Model
from rollout.kernels.interface import Batch, LayerCache


def ladder(largest: int) -> list[int]:
    steps = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 64)]
    return [size for size in steps if size < largest] + [largest]


def _inputs(batch: Batch) -> list[Tensor]:
    return [batch.tokens, batch.positions, batch.slots, batch.kv_indices]


@dataclass(slots=True)
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], Tensor]


class Graphs:
    def __init__(self, model: Model, caches: list[LayerCache], largest: int) -> None:
        self.sizes = ladder(largest)
        self._model = model
        self._caches = caches
        self._recorder = cuda.Recorder(model.kernels.device)
        self._page_table: Tensor | None = None  # the one that the graphs read
        self._graphs: dict[int, _Graph] = {}

    def size_for(self, tokens: int) -> int:
        """The smallest graph that holds so many tokens, or 0 if none does."""
        index = bisect.bisect_left(self.sizes, tokens)
        return self.sizes[index] if index < len(self.sizes) else 0

    def forward(self, batch: Batch) -> Tensor:
        """As the model's, for a batch that was built for one of the sizes.

        A missing graph is captured first. The result lasts only until the next call.
        """
        if batch.page_table is not self._page_table:
            self._page_table = batch.page_table
            self._graphs.clear()
            self._recorder = cuda.Recorder(
                self._model.kernels.device
            )  # a pool ends with its graphs
        if graph := self._graphs.get(len(batch.tokens)):
            torch._foreach_copy_(graph.inputs, _inputs(batch))
        else:
            graph = self._graphs[len(batch.tokens)] = self._capture(batch)
        return graph.replay()

    def _capture(self, batch: Batch) -> _Graph:
        """The step runs twice, which does no harm: it writes the same keys and values again."""
        model, caches = self._model, self._caches  # a reference to `self` would make a cycle
        return _Graph(
            _inputs(batch), self._recorder.record(lambda: model.forward(replace(batch), caches))
        )
