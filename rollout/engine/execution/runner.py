"""Run plans on a device, with graphs where it has them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rollout.checkpoint.tensors import NamedTensors
from rollout.engine.execution import sampler
from rollout.engine.execution.batch import BatchBuilder
from rollout.engine.execution.graphs import Graphs
from rollout.engine.execution.input_embeddings import gather_inputs
from rollout.engine.execution.lora import LoraPool
from rollout.engine.execution.pending_tokens import PendingTokens
from rollout.engine.execution.processors import Processors
from rollout.engine.execution.rank_memory import NO_ROOM, RankMemory
from rollout.engine.scheduling.plan import Chunk, ChunkResult, SamplingTask
from rollout.engine.weights.staging import Staging
from rollout.errors import Conflict
from rollout.kernels.logits import ban_placeholders
from rollout.models.interface import Model
from rollout.protocol.commands import AdapterChanges
from rollout.protocol.constants import PAGE_SIZE, SCORING_ROWS
from rollout.protocol.messages import Logprobs, MemoryTag
from rollout.protocol.weight_commands import LoadAdapter
from rollout.runtime import cuda
from rollout.runtime.gpu_memory.plan import PoolRules, Pools

if TYPE_CHECKING:
    from rollout.models.vision import Vision


@dataclass(slots=True)
class LaunchedStep:
    """A step's results on their way to the host. The dicts are by the chunk's index."""

    plan: list[Chunk]
    sampled: PendingTokens | None = None  # a row for each token, in the order of the chunks
    scores: dict[int, list[PendingTokens]] = field(default_factory=dict)
    hidden_states: dict[int, Tensor] = field(default_factory=dict)
    routes: dict[int, Tensor] = field(default_factory=dict)
    wait: Callable[[], None] = lambda: None


class Runner:
    """`launch` queues a step on the device, and `collect` waits for its results."""

    def __init__(
        self,
        model: Model,
        staging: Staging,
        pages: int,
        graph_rows: int = 0,
        processors: Processors | None = None,
        side_rows: int = 0,
        rules: PoolRules | None = None,
    ) -> None:
        """Steps of up to `graph_rows` tokens run as graphs."""
        self.model = model
        self.staging = staging
        self.rules = rules
        self.memory = RankMemory(model, staging, Pools(pages, side_rows), rules)
        self._device = model.kernels.device
        self._sampler = sampler.TokenSampler(model.kernels, processors or Processors())
        self.vision: Vision | None = None
        self._adapters = LoraPool(model.weights, model.kernels)
        self._graph_rows = graph_rows
        self._graphs: Graphs | None = None
        self._last_sampled: Tensor | None = None
        self._prepare()

    def _prepare(self) -> None:
        """Build what depends on the pools' sizes and on the addresses of the weights."""
        self._prepared_at, (pages, side_rows) = self.memory.moves, self.memory.pools
        self._graphs = None
        self._batches = BatchBuilder(self._device, pages, self.model.spec, side_rows)
        if not self._graph_rows:
            return
        longest = min(-(-self.model.spec.context_length // PAGE_SIZE), pages)
        self._batches.reserve(self._graph_rows, longest)
        graphs = Graphs(self.model, self.memory.caches, self._graph_rows)
        idle = Chunk([0], 0, slot=0, pages=[], shared=1)  # it writes only to the scratch page
        for size in reversed(graphs.sizes):  # the smaller ones reuse the largest one's memory
            graphs.forward(self._batches.build([idle], size=size))
        self._graphs = graphs

    def _forward(self, plan: list[Chunk]) -> Tensor:
        """The final hidden states, [tokens, hidden]."""
        inputs = gather_inputs(plan, self.model.spec.hidden_size, self._device, self.vision)
        tokens = sum([len(chunk.tokens) for chunk in plan])
        size = self._graphs.size_for(tokens) if self._graphs and inputs is None else 0
        batch = self._batches.build(plan, self._last_sampled, size)
        lora = self._adapters.for_step(plan, size or tokens)
        if self._graphs and size:
            return self._graphs.forward(batch, lora)[:tokens]
        return self.model.forward(batch, self.memory.caches, inputs, lora)

    def _copy_pages(self, plan: list[Chunk]) -> None:
        copying = [chunk for chunk in plan if chunk.copy_of is not None]
        if not copying:
            return
        pairs = [(x.copy_of, x.pages[x.start // PAGE_SIZE - x.first_page]) for x in copying]
        sources, targets = cuda.upload(np.array(pairs).T.copy(), np.int64, self._device)
        stores = [each for cache in self.memory.caches for each in (cache.keys, cache.values)]
        for store in stores if self.model.routes is None else (*stores, self.model.routes):
            pages = store.view(self.memory.pools.pages + 1, -1)
            pages.index_copy_(0, targets, pages.index_select(0, sources))

    def launch(self, plan: list[Chunk]) -> LaunchedStep:
        """Queue a step. Nothing here waits for the device or reads a value from it."""
        self._copy_pages(plan)
        hidden = self._forward(plan)
        step = LaunchedStep(plan)
        ends = list(itertools.accumulate([len(chunk.tokens) for chunk in plan]))
        for index, (chunk, end) in enumerate(zip(plan, ends, strict=True)):
            if scoring := chunk.scoring:
                own = hidden[end - len(chunk.tokens) + scoring.first : end]
                step.scores[index] = self._score(own, scoring.targets, chunk.logprobs)
            if wanted := chunk.hidden_states:
                own = hidden[end - len(chunk.tokens) + wanted.start - chunk.start : end]
                own = self.model.pool(own[:1]) if wanted.is_pooled else own
                step.hidden_states[index] = cuda.download(own.float().clone())
            if chunk.routes_from is not None:
                step.routes[index] = self._read_routes(chunk, chunk.routes_from)
        step.sampled = self._sample(plan, ends, hidden)
        self._last_sampled = step.sampled.ids if step.sampled else None
        step.wait = cuda.fence(self._device)
        return step

    def _sample(self, plan: list[Chunk], ends: list[int], hidden: Tensor) -> PendingTokens | None:
        """`ends` says where each chunk's rows of `hidden` end."""
        rows = list[int]()
        positions = list[int]()
        tasks = list[SamplingTask]()
        wanted = []
        for chunk, end in zip(plan, ends, strict=True):
            if task := chunk.sampling:
                for before_end in range(chunk.drafts, -1, -1):
                    rows.append(end - 1 - before_end)
                    positions.append(chunk.start + len(chunk.tokens) - before_end)
                    tasks.append(task)
                    wanted.append(chunk.logprobs)
        if not rows:
            return None
        if len(rows) < len(hidden):
            hidden = hidden.index_select(0, cuda.upload(rows, np.int64, self._device))
        logits = self.model.logits(hidden)
        ban_placeholders(logits, self.model.spec.placeholder_ids)
        return self._sampler.sample(logits, tasks, positions, wanted)

    def _score(self, hidden: Tensor, targets: list[int], wanted: Logprobs) -> list[PendingTokens]:
        blocks = []
        for start in range(0, len(targets), SCORING_ROWS):
            own = cuda.upload(targets[start : start + SCORING_ROWS], np.int64, self._device)
            logits = self.model.logits(hidden[start : start + len(own)])
            ban_placeholders(logits, self.model.spec.placeholder_ids, own)
            blocks.append(sampler.score(self.model.kernels, logits, own, wanted))
        return blocks

    def _read_routes(self, chunk: Chunk, start: int) -> Tensor:
        assert self.model.routes is not None, "the front end refuses this for a dense model"
        positions = np.arange(start, chunk.start + len(chunk.tokens))
        kv_indices = self._batches.kv_indices(chunk.slot, positions)
        return cuda.download(
            self.model.routes.index_select(0, cuda.upload(kv_indices, np.int64, self._device))
        )

    def collect(self, step: LaunchedStep) -> list[ChunkResult]:
        """Wait for that step and read its results, one per chunk."""
        step.wait()
        tokens = step.sampled.tokens() if step.sampled else []
        results = []
        start = 0
        for chunk in step.plan:
            end = start + 1 + chunk.drafts if chunk.sampling else start
            results.append(ChunkResult(tokens[start:end]))
            start = end
        for index, blocks in step.scores.items():
            results[index].scores = [token for block in blocks for token in block.tokens()]
        for index, rows in step.hidden_states.items():
            results[index].hidden_states = rows.numpy().tobytes()
        for index, routes in step.routes.items():
            results[index].routes = routes.numpy().tobytes()
        return results

    def switch_weights(self, adapters: AdapterChanges) -> None:
        self.memory.switch_weights()
        self._adapters.apply(adapters)
        if self.vision:
            self.vision.features.cache_clear()

    def load_adapter(self, command: LoadAdapter, tensors: NamedTensors) -> None:
        """Unlike the other methods, this runs off the step loop."""
        self._adapters.load(command, tensors)

    def drop_adapter(self, key: int) -> None:
        self._adapters.drop(key)

    def set_released(self, tags: set[MemoryTag]) -> Pools | None:
        """Give back the memory of `tags`, and take all other memory again.

        Returns the pools' sizes if they have come back, which may be smaller.
        """
        if "cuda_graph" in tags:
            self._graphs = None
        released = self.memory.released
        self.memory.set_released(tags)
        has_moved = self._prepared_at != self.memory.moves
        if not tags and (has_moved or (self._graph_rows and not self._graphs)):
            try:
                self._prepare()
            except torch.OutOfMemoryError:
                if self.model.parallel.size > 1:
                    raise  # the other ranks have gone on, so there is no way back
                self.memory.set_released(released)
                raise Conflict(NO_ROOM) from None
        return None if "kv_cache" in tags or "kv_cache" not in released else self.memory.pools

    def resize(self, pools: Pools) -> Pools:
        self._graphs = None
        self.memory.resize(pools)
        self._prepare()
        return self.memory.pools
