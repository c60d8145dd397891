"""A prefix tree through the engine's own layer loop and kernels, without gradients.

The trainer's weights are packed for the kernels one layer at a time, in every call. So no copy can
be stale, and none is the size of the model.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rollout.errors import InvalidInput, name_some
from rollout.kernels.interface import DeltaRule, ForwardBatch, Kernels, StateCache, StateRuns
from rollout.models.blocks.forward import ForwardPass
from rollout.models.blocks.layer import Layer
from rollout.models.blocks.parts import ModelParts
from rollout.models.decoder import Backbone
from rollout.models.names import HEAD, served_name
from rollout.models.shards import TensorParallel, whole
from rollout.models.weights import LiveWeights
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import DecoderSpec, DeltaSpec, LayerSpec, ModelSpec, Naming
from trainer_bridge.policy.tree import PrefixTree
from trainer_bridge.weights.source import Weight, gathered

LOGITS_AT_ONCE = 2**23  # elements
_EMBEDDING, _NORM = "embed_tokens.weight", "norm.weight"


@dataclass(frozen=True)
class Targets:
    """The tokens to score."""

    ids: Tensor  # [targets]
    places: Tensor  # [targets]: the packed token that predicts each
    temperature: float


@dataclass(frozen=True)
class ExactValues:
    routes: dict[int, Tensor]  # by layer: [packed, experts per token]
    values: Tensor  # [1 or 2, targets]: the log-probabilities, and the entropies if wanted


def rows_at_once(vocabulary: int, device: torch.device) -> int:
    return max(LOGITS_AT_ONCE * (1 if device.type == "cpu" else 8) // vocabulary, 1)


def _as_batch(tree: PrefixTree) -> tuple[ForwardBatch, int]:
    """Make each segment a sequence that shares its parent's pages. Also returns the page count."""
    tables, pages = list[list[int]](), 0
    for segment in tree.segments:
        inherited = tables[segment.path[-2]] if segment.path[1:] else []
        own = range(pages, pages := pages + -(-segment.length // PAGE_SIZE))
        tables.append([*inherited, *own])
    device, width = tree.tokens.device, max(map(len, tables))
    table = torch.tensor([own + [0] * (width - len(own)) for own in tables], device=device)
    starts = torch.tensor([x.start for x in tree.segments] + [len(tree.tokens)], device=device)
    slots = torch.arange(len(tables), device=device).repeat_interleave(starts.diff())
    kv_indices = table[slots, tree.positions // PAGE_SIZE] * PAGE_SIZE + tree.positions % PAGE_SIZE
    # A segment's recurrent state is the cache row with the segment's index.
    parents = [x.path[-2] if x.path[1:] else -1 for x in tree.segments]
    writes = torch.full_like(slots, -1).index_copy_(0, starts[1:] - 1, slots[starts[:-1]])
    runs = StateRuns(starts, torch.tensor(parents, device=device), writes)
    return ForwardBatch(
        table, 0, tree.tokens, tree.positions, slots, kv_indices, starts, runs=runs
    ), pages


class _DepthByDepth:
    """The kernels, with recurrences run depth by depth, so each segment has its parent's state."""

    def __init__(self, kernels: Kernels, tree: PrefixTree) -> None:
        self._kernels = kernels
        levels = itertools.groupby(tree.segments, lambda segment: len(segment.path))
        self._levels = [list(own) for _, own in levels]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def gated_delta(self, x: Tensor, rule: DeltaRule, cache: StateCache, runs: StateRuns) -> Tensor:
        results = []
        for level in self._levels:
            first, last = level[0].path[-1], level[-1].path[-1] + 1
            tokens = slice(level[0].start, level[-1].start + level[-1].length)
            starts = runs.starts[first : last + 1] - tokens.start
            own = StateRuns(starts, runs.reads[first:last], runs.writes[tokens])
            results.append(self._kernels.gated_delta(x[tokens].clone(), rule, cache, own))
        return torch.cat(results)


def _by_module(weights: list[Weight]) -> dict[str, list[Weight]]:
    """Group by `layers.N`, with names that leave out N. Any other weight is a group of its own."""
    groups = defaultdict(list)
    for weight in weights:
        name = served_name(weight.name, Naming(text_prefix="")) or weight.name
        layer = re.match(r"layers\.\d+", name)
        own = f"layer{name[layer.end() :]}" if layer else name
        groups[layer[0] if layer else name].append(replace(weight, name=own))
    return groups


class ExactPass:
    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        self._spec = spec
        self._kernels = kernels
        self._dtype = getattr(torch, spec.dtype)
        self._layers: dict[LayerSpec, tuple[Layer, LiveWeights]] = {}  # one for each kind
        for kind in dict.fromkeys(spec.layers):
            parts = self._new_parts()
            self._layers[kind] = Layer(kind, parts, "layer"), parts.weights

    def _new_parts(self) -> ModelParts:
        network = self._spec.network
        assert isinstance(network, DecoderSpec)
        weights = LiveWeights(self._kernels, self._dtype)
        weights.keeps_experts_fused = self._spec.naming.keeps_experts_fused
        return ModelParts(self._spec, network, self._kernels, weights, TensorParallel())

    def _load(self, live: LiveWeights, weights: list[Weight]) -> None:
        """Collective for a sharded model. The values are rounded as a push rounds them."""
        written = set()
        with gathered(weights, self._dtype) as whole_weights:
            for weight in whole_weights:
                for name, piece in live.translate(weight.name, weight.merged()):
                    if name not in live.blocks or piece.shape != live.blocks[name].full_shape:
                        raise InvalidInput(f"the model's {name} does not follow from its config")
                    live.write(name, piece.to(live.dtype_of(name)))
                    written.add(name)
        if missing := [name for name in live.blocks if name not in written]:
            raise InvalidInput(f"the model lacks {name_some(missing)}")

    def _hidden_states(
        self, modules: dict[str, list[Weight]], tree: PrefixTree
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """[packed, hidden], and each layer's routes."""

        def loaded_layers() -> Iterator[Layer]:
            for index, kind in enumerate(self._spec.layers):
                layer, live = self._layers[kind]
                self._load(live, modules[f"layers.{index}"])
                yield layer

        parts, (batch, pages) = self._new_parts(), _as_batch(tree)
        backbone = Backbone(parts, "")
        self._load(parts.weights, modules[_NORM])
        with gathered(modules[_EMBEDDING], self._dtype) as embedding:
            x = embedding[0].merged()[tree.tokens].to(self._dtype)
        # Layers of one kind share a cache, since no later step reads it.
        states = len(tree.segments)
        by_kind = {
            kind: layer.mixer.new_cache(pages, states if isinstance(kind.mixer, DeltaSpec) else 0)
            for kind, (layer, _) in self._layers.items()
        }
        caches = [by_kind[kind] for kind in self._spec.layers]
        kernels: Any = _DepthByDepth(self._kernels, tree)
        step = ForwardPass(kernels, parts.parallel, batch, None)
        x = x.to(kernels.activation_dtype)
        return backbone.forward(x, loaded_layers(), caches, step), step.routes

    @torch.no_grad()
    def run(
        self, weights: list[Weight], tree: PrefixTree, targets: Targets, wants_entropy: bool
    ) -> ExactValues:
        modules, parts, kernels = _by_module(weights), self._new_parts(), self._kernels
        hidden, routes = self._hidden_states(modules, tree)
        head = parts.weights.matrix({HEAD: whole(self._spec.vocab_size)}, parts.hidden)
        self._load(parts.weights, [replace((modules[HEAD] or modules[_EMBEDDING])[0], name=HEAD)])
        chunks, size = [], rows_at_once(head.rows, hidden.device)
        for places, ids in zip(targets.places.split(size), targets.ids.split(size), strict=True):
            logits = kernels.logits(hidden[places], head)
            table = kernels.log_softmax(logits, logits.new_full([len(ids)], targets.temperature))
            values = [table.gather(1, ids[:, None])[:, 0]]
            if wants_entropy:
                values.append(torch.special.entr(table.exp_()).sum(1))
            chunks.append(torch.stack(values))
        return ExactValues(routes, torch.cat(chunks, 1))
