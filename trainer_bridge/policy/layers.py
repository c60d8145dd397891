"""A layer of the engine's decoder over a prefix tree, as all ranks of a server compute it.

Under tensor parallelism each rank rounds its partial sum, and those are added in rank order. So one
process gets a server's bits by running each rank's shard in turn.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.interface import ForwardBatch, Lora, LoraBatch
from rollout.kernels.pieces import cut_into_pieces
from rollout.models.adapters import by_projection, on_device
from rollout.models.blocks.forward import ForwardPass
from rollout.models.blocks.layer import Layer
from rollout.models.blocks.parts import ModelParts
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import LayerSpec
from trainer_bridge.policy.tree import PrefixTree, Segment

CHUNK_TOKENS = {"cpu": 2048, "cuda": 16384}  # which bounds the kernels' working memory


@dataclass(frozen=True)
class TreePrefill:
    """The tree as a chunked prefill. Each segment is a sequence that shares its parent's pages."""

    chunks: list[tuple[slice, ForwardBatch]]  # of the packed tokens
    pages: int


def _state_before(segment: Segment, chunk_start: int) -> int:
    """A segment's recurrent state is the cache row with the segment's index."""
    if segment.start < chunk_start:
        return segment.path[-1]
    return segment.path[-2] if segment.path[1:] else -1


def as_prefill(tree: PrefixTree, is_recurrent: bool) -> TreePrefill:
    """A recurrence needs its parent's state, so for such a model no chunk spans two depths."""
    tables, pages = list[list[int]](), 0
    for segment in tree.segments:
        inherited = tables[segment.path[-2]] if segment.path[1:] else []
        own = range(pages, pages := pages + -(-segment.length // PAGE_SIZE))
        tables.append([*inherited, *own])
    device, width, count = tree.tokens.device, max(map(len, tables)), len(tree.tokens)
    table = torch.tensor([own + [0] * (width - len(own)) for own in tables], device=device)
    slots = (
        torch.arange(len(tables))
        .repeat_interleave(torch.tensor([x.length for x in tree.segments]))
        .to(device)
    )
    kv_indices = table[slots, tree.positions // PAGE_SIZE] * PAGE_SIZE + tree.positions % PAGE_SIZE

    cuts = {*range(0, count, CHUNK_TOKENS[device.type]), count}
    if is_recurrent:
        depths = itertools.groupby(tree.segments, lambda segment: len(segment.path))
        cuts |= {next(own).start for _, own in depths}
    chunks, host_positions = [], tree.positions.cpu().numpy()
    for first, end in itertools.pairwise(sorted(cuts)):
        inside = [x for x in tree.segments if first - x.length < x.start < end]
        bounds = np.array([max(x.start - first, 0) for x in inside] + [end - first])
        reads = np.array([_state_before(x, first) for x in inside])
        writes = np.full(end - first, -1)
        writes[bounds[1:] - 1] = [x.path[-1] for x in inside]
        runs = cut_into_pieces(bounds, host_positions[first + bounds[:-1]], reads, writes, device)
        # Copies, since Triton compiles a kernel anew for a tensor that is not aligned.
        tokens, positions, own_slots, own_indices = (
            x[first:end].clone() for x in (tree.tokens, tree.positions, slots, kv_indices)
        )
        starts = torch.tensor(bounds, device=device)
        batch = ForwardBatch(table, 0, tokens, positions, own_slots, own_indices, starts, runs=runs)
        chunks.append((slice(first, end), batch))
    return TreePrefill(chunks, pages)


def _summed(partials: list[Tensor], step: ForwardPass) -> Tensor:
    return step.kernels.add_terms(torch.stack(partials)) if partials[1:] else partials[0]


class AllRanksLayer(Layer):
    """Its caller loads one layer's weights after another into `weights`."""

    def __init__(self, spec: LayerSpec, ranks: list[ModelParts]) -> None:
        super().__init__(spec, ranks[0], "layer")
        self.weights = [parts.weights for parts in ranks]
        self._kernels = ranks[0].kernels
        others = [Layer(spec, parts, "layer") for parts in ranks[1:]]
        self._mixers = [self.mixer, *(each.mixer for each in others)]
        self._blocks = [self.block, *(each.block for each in others)]
        self._adapters: list[Lora] = []  # for each rank, or empty

    def new_caches(self, pages: int, states: int) -> list[Any]:
        return [mixer.new_cache(pages, states) for mixer in self._mixers]

    def set_adapter(self, modules: list[tuple[str, Tensor, Tensor]]) -> None:
        """Each module has its name, its A and its scaled B."""
        dtype = self._kernels.activation_dtype
        self._adapters = [
            on_device(by_projection(modules, own, dtype), self._kernels)
            for own in (self.weights if modules else ())
        ]

    def _steps(self, step: ForwardPass) -> Iterable[ForwardPass]:
        if not self._adapters:
            return [step] * len(self.weights)
        tokens = step.batch.tokens
        return (
            replace(step, lora=LoraBatch(torch.full_like(tokens, x.handle), x.ranks, {x.handle: x}))
            for x in self._adapters
        )

    def mix(self, x: Tensor, cache: Any, step: ForwardPass) -> Tensor:
        ranks = zip(self._mixers, cache, self._steps(step), strict=True)
        return _summed([mixer.forward(x, *own) for mixer, *own in ranks], step)

    def feed_forward(self, x: Tensor, step: ForwardPass) -> Tensor:
        ranks = zip(self._blocks, self._steps(step), strict=True)
        return _summed([block.forward(x, own) for block, own in ranks], step)


class ChunkedLayer:
    """Takes a layer through the chunks of a prefill. `Backbone` calls it as it would the layer."""

    def __init__(
        self, layer: Layer, prefill: TreePrefill, outputs: dict[int, Tensor] | None
    ) -> None:
        """`outputs` receives the residual stream after the layer, under the layer's index."""
        self._layer, self._prefill, self._outputs = layer, prefill, outputs

    def forward(self, x: Tensor, residual: Tensor, cache: Any, step: ForwardPass) -> Tensor:
        results, routes = list[Tensor](), list[Tensor]()
        for tokens, batch in self._prefill.chunks:
            # A new batch drops the attention plan, whose size is quadratic over all chunks.
            own = replace(step, batch=replace(batch), routes={})
            if step.rope_positions is not None and step.batch.angle_rows is not None:
                own.rope_positions = step.rope_positions[tokens]
                own.batch.angle_rows = step.batch.angle_rows[: len(batch.tokens)]
            results.append(self._layer.forward(x[tokens], residual[tokens], cache, own))
            routes += own.routes.values()
        x = torch.cat(results) if results[1:] else results[0]
        if routes:
            step.routes[step.layer] = torch.cat(routes)
        if self._outputs is not None:
            self._outputs[step.layer] = x + residual
        return x
