"""Run plans on a device. Owns the model, the KV pool and the staging copy."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rollout.engine.execution import sampler
from rollout.engine.execution.batch import BatchBuilder
from rollout.engine.execution.extras import gather_extras
from rollout.engine.execution.graphs import Graphs
from rollout.engine.execution.lora import Adapters
from rollout.engine.execution.processors import Processors
from rollout.engine.scheduling.plan import Chunk, Draw, Result
from rollout.engine.weights.staging import Staging
from rollout.errors import Conflict
from rollout.models.interface import Model
from rollout.protocol.commands import LoadAdapter
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.messages import MemoryTag
from rollout.runtime import cuda

if TYPE_CHECKING:
    from rollout.models.vision import Vision

SCORING_ROWS = 48  # prompt positions whose logits exist at once


@dataclass(slots=True)
class Launched:
    plan: list[Chunk]
    scores: list[list[sampler.Picks]]  # per chunk
    drawn: sampler.Picks | None  # a row for each draw
    wait: Callable[[], None]
    tapped: dict[int, dict[str, Tensor]]  # by chunk, more fields of its result


class Runner:
    def __init__(
        self,
        model: Model,
        staging: Staging,
        pages: int,
        graph_rows: int = 0,
        processors: Processors | None = None,
    ) -> None:
        """Steps of up to `graph_rows` tokens run as graphs."""
        self.model = model
        self.staging = staging
        self.pages = pages
        self._device = model.kernels.device
        self._processors = processors or Processors()
        self.vision: Vision | None = None
        self._adapters = Adapters(model.weights, model.kernels)
        self._graph_rows = graph_rows
        self._graphs: Graphs | None = None
        self._caches = model.new_caches(pages + 1)  # the last page takes writes that nobody reads
        self._batches = BatchBuilder(self._device, scratch_page=pages)
        self._released: set[MemoryTag] = set()
        self._last_draws: Tensor | None = None
        self._capture()

    def _capture(self) -> None:
        if not self._graph_rows or self._graphs is not None:
            return
        longest = min(-(-self.model.spec.context_length // PAGE_SIZE), self.pages)
        self._batches.reserve(self._graph_rows, longest)
        graphs = Graphs(self.model, self._caches, self._graph_rows)
        idle = Chunk([0], 0, slot=0, pages=[], shared=1)  # it writes only to the scratch page
        for size in reversed(graphs.sizes):  # the smaller ones reuse the largest one's memory
            graphs.forward(self._batches.build([idle], size=size))
        self._graphs = graphs

    def _forward(self, plan: list[Chunk]) -> Tensor:
        """The final hidden states, [tokens, hidden]."""
        extras = gather_extras(plan, self._device, self.vision)
        tokens = sum([len(chunk.tokens) for chunk in plan])
        size = self._graphs.size_for(tokens) if self._graphs and extras is None else 0
        batch = self._batches.build(plan, self._last_draws, size)
        lora = self._adapters.for_step(plan, size or tokens)
        if self._graphs and size:
            return self._graphs.forward(batch, lora)[:tokens]
        return self.model.forward(batch, self._caches, extras, lora)

    def launch(self, plan: list[Chunk]) -> Launched:
        """Queue a step. Nothing here waits for the device or reads a value from it."""
        hidden = self._forward(plan)
        scores, rows, draws, wanted, start = [], list[int](), list[Draw](), [], 0
        tapped = {}
        for index, chunk in enumerate(plan):
            if chunk.special:
                tapped[index] = self._tap(chunk, hidden[start : start + len(chunk.tokens)])
            scores.append(self._score(chunk, hidden, start))
            start += len(chunk.tokens)
            if chunk.draw:
                own = (chunk.draw, *chunk.checks)
                rows += range(start - len(own), start)
                draws += own
                wanted += [chunk.logprobs] * len(own)
        drawn = None
        if draws:
            if len(rows) < len(hidden):
                hidden = hidden.index_select(0, cuda.upload(rows, np.int64, self._device))
            drawn = sampler.sample(
                self.model.kernels, self.model.logits(hidden), draws, wanted, self._processors
            )
        self._last_draws = drawn.ids if drawn else None
        return Launched(plan, scores, drawn, cuda.fence(self._device), tapped)

    def _tap(self, chunk: Chunk, hidden: Tensor) -> dict[str, Tensor]:
        special, found = chunk.special, {}
        assert special is not None
        if special.hidden_from is not None:
            rows = hidden[special.hidden_from - chunk.start :]
            found["hidden"] = (self.model.pool(rows) if special.is_pooled else rows).float().clone()
        if special.routes_from is not None and self.model.routes is not None:
            positions = np.arange(special.routes_from, chunk.start + len(chunk.tokens))
            kv_indices = self._batches.kv_indices(chunk.slot, positions)
            found["routes"] = self.model.routes.index_select(
                0, cuda.upload(kv_indices, np.int64, self._device)
            )
        return {name: cuda.download(tensor) for name, tensor in found.items()}

    def _score(self, chunk: Chunk, hidden: Tensor, start: int) -> list[sampler.Picks]:
        if chunk.scoring is None:
            return []
        blocks, first = [], start + chunk.scoring.first
        for offset in range(0, len(chunk.scoring.targets), SCORING_ROWS):
            targets = chunk.scoring.targets[offset : offset + SCORING_ROWS]
            logits = self.model.logits(hidden[first + offset : first + offset + len(targets)])
            blocks.append(sampler.score(self.model.kernels, logits, targets, chunk.logprobs))
        return blocks

    def collect(self, launched: Launched) -> list[Result]:
        """Wait for that step and read its results, one per chunk."""
        launched.wait()
        drawn = iter(launched.drawn.tokens() if launched.drawn else ())
        results = [
            Result(
                scores=[token for block in blocks for token in block.tokens()],
                token=next(drawn) if chunk.draw else None,
                checked=tuple(itertools.islice(drawn, len(chunk.checks))),
            )
            for chunk, blocks in zip(launched.plan, launched.scores, strict=True)
        ]
        for index, tensors in launched.tapped.items():
            for name, tensor in tensors.items():
                setattr(results[index], name, tensor.numpy().tobytes())
        return results

    def switch_weights(self) -> None:
        self.staging.apply()
        if self.vision:
            self.vision.features.cache_clear()

    def load_adapter(self, command: LoadAdapter) -> None:
        """Unlike the other methods, this runs off the step loop."""
        self._adapters.load(command)

    def drop_adapter(self, key: int) -> None:
        self._adapters.drop(key)

    def set_released(self, tags: set[MemoryTag]) -> None:
        """Give back the memory of `tags`, and take all other memory again."""
        try:
            self._arrange(tags)
        except torch.OutOfMemoryError:
            if self.model.ranks.count > 1:
                raise  # the other ranks have gone on, so there is no way back
        else:
            self._released = tags
            return
        self._arrange(self._released)
        raise Conflict("there is not enough free memory to resume: free some, and call again")

    def _arrange(self, tags: set[MemoryTag]) -> None:
        if tags:
            self._graphs = None  # they hold the addresses of the weights and of the pool
        if "kv_cache" in tags:
            self._caches, self.model.routes = [], None
        self.model.weights.move(torch.device("cpu") if "weights" in tags else self._device)
        self.staging.reserve("weights" not in tags)
        if "kv_cache" not in tags and not self._caches:
            self._caches = self.model.new_caches(self.pages + 1)
        if not tags:
            self._capture()
        cuda.fence(self._device)()  # other threads read the weights on streams of their own
        cuda.return_unused_memory(self._device)
