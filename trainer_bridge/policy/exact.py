"""A prefix tree through the engine's own blocks and kernels, without gradients.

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
from rollout.models.names import HEAD, TEXT_PREFIX
from rollout.models.shards import TensorParallel, whole
from rollout.models.weights import LiveWeights
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import DecoderSpec, DeltaSpec, LayerSpec, ModelSpec
from trainer_bridge.policy.tree import PrefixTree
from trainer_bridge.sync.parameters import Weight, gathered

LOGITS_AT_ONCE = 2**23  # numbers
_EMBEDDING, _NORM = "embed_tokens.weight", "norm.weight"


@dataclass(frozen=True)
class ExactValues:
    hidden: Tensor  # [packed, hidden], after the last norm
    routes: dict[int, Tensor]  # by layer: [packed, experts per token]
    logprobs: Tensor  # [targets]
    entropy: Tensor | None


def rows_at_once(vocabulary: int, device: torch.device) -> int:
    return max(LOGITS_AT_ONCE * (1 if device.type == "cpu" else 8) // vocabulary, 1)


def _as_batch(tree: PrefixTree) -> tuple[ForwardBatch, int]:
    """Each segment is a sequence, whose page table begins with its parent's. Also the pages."""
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
    # A segment's recurrent state is the row of its own number.
    parents = [x.path[-2] if x.path[1:] else -1 for x in tree.segments]
    writes = torch.full_like(slots, -1).index_copy_(0, starts[1:] - 1, slots[starts[:-1]])
    runs = StateRuns(starts, torch.tensor(parents, device=device), writes)
    return ForwardBatch(
        table, 0, tree.tokens, tree.positions, slots, kv_indices, starts, runs=runs
    ), pages


class _DepthByDepth:
    """The kernels, except that a recurrence waits for the state that its parent leaves."""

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


def _by_part(weights: list[Weight]) -> dict[str, list[Weight]]:
    """Each layer's under `layers.N`, and the others each under its name without a prefix."""
    parts = defaultdict(list)
    for weight in weights:
        name = re.sub(TEXT_PREFIX, "", weight.name)
        layer = re.match(r"layers\.\d+", name)
        own = f"layer{name[layer.end() :]}" if layer else name
        parts[layer[0] if layer else name].append(replace(weight, name=own))
    return parts


class ExactPass:
    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        self._spec = spec
        self._kernels = kernels
        self._dtype = getattr(torch, spec.dtype)
        self._layers: dict[LayerSpec, tuple[Layer, LiveWeights]] = {}  # one for each kind
        for kind in dict.fromkeys(spec.layers):
            parts = self._new_parts()
            self._layers[kind] = Layer(kind, parts, "layer", 0), parts.weights

    def _new_parts(self) -> ModelParts:
        network = self._spec.network
        assert isinstance(network, DecoderSpec)
        weights = LiveWeights(self._kernels, self._dtype)
        weights.keeps_experts_fused = self._spec.naming.keeps_experts_fused
        return ModelParts(self._spec, network, self._kernels, weights, TensorParallel())

    def _load(self, live: LiveWeights, weights: list[Weight]) -> None:
        """Collective under ZeRO-3. The values are rounded as a push rounds them."""
        written = set()
        with gathered(weights):
            for weight in weights:
                for name, piece in live.translate(weight.name, weight.value()):
                    if name not in live.blocks or piece.shape != live.blocks[name].full_shape:
                        raise InvalidInput(f"the model's {name} does not follow from its config")
                    live.write(name, piece.to(live.dtype_of(name)))
                    written.add(name)
        if missing := [name for name in live.blocks if name not in written]:
            raise InvalidInput(f"the model lacks {name_some(missing)}")

    def _embed(self, weight: Weight, tokens: Tensor, scale: float) -> Tensor:
        dtype = self._kernels.activation_dtype
        with gathered([weight]):
            rows = weight.value()[tokens].to(self._dtype).to(dtype)
        return rows * torch.tensor(scale, dtype=dtype).item()

    @torch.no_grad()
    def run(
        self,
        weights: list[Weight],
        tree: PrefixTree,
        targets: tuple[Tensor, Tensor],
        temperature: float,
        wants_entropy: bool,
    ) -> ExactValues:
        """`targets` are packed places, and the token that follows each."""
        by_part, ends = _by_part(weights), self._new_parts()
        batch, pages = _as_batch(tree)
        kernels: Any = _DepthByDepth(self._kernels, tree)
        step = ForwardPass(kernels, ends.parallel, batch, None)
        caches = {
            kind: layer.mixer.new_cache(
                pages, len(tree.segments) * isinstance(kind.mixer, DeltaSpec)
            )
            for kind, (layer, _) in self._layers.items()
        }
        x = self._embed(by_part[_EMBEDDING][0], tree.tokens, ends.network.embedding_scale)
        residual, routes = torch.zeros_like(x), {}
        for index, kind in enumerate(self._spec.layers):
            layer, live = self._layers[kind]
            self._load(live, by_part[f"layers.{index}"])
            x = layer.forward(x, residual, caches[kind], step)
            if step.routes:
                routes[index] = step.routes.pop(0)

        norm = ends.norm("norm", self._spec.hidden_size)
        head = ends.weights.matrix({HEAD: whole(self._spec.vocab_size)}, ends.hidden)
        stored = (by_part[HEAD] or by_part[_EMBEDDING])[0]
        self._load(ends.weights, [*by_part[_NORM], replace(stored, name=HEAD)])
        hidden = kernels.add_norm(x, residual, norm, ends.network.rms_norm_eps)

        def tables() -> Iterator[tuple[Tensor, Tensor]]:
            size = rows_at_once(head.rows, x.device)
            for places, ids in zip(*(each.split(size) for each in targets), strict=True):
                logits = kernels.logits(hidden[places], head)
                yield kernels.log_softmax(logits, logits.new_full([len(ids)], temperature)), ids

        logprobs, entropies = [], []
        for table, ids in tables():
            logprobs.append(table.gather(1, ids[:, None])[:, 0])
            entropies += [torch.special.entr(table.exp_()).sum(1)] if wants_entropy else []
        entropy = torch.cat(entropies) if wants_entropy else None
        return ExactValues(hidden, routes, torch.cat(logprobs), entropy)
