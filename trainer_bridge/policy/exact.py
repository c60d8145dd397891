"""A prefix tree through the engine's own layer loop and kernels, without gradients.

The trainer's weights are packed for the kernels one layer at a time, in every call. So no copy can
be stale, and none is the size of the model.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch
from msgspec import structs
from torch import Tensor

from rollout.errors import InvalidInput, name_some
from rollout.kernels import choose_kernels
from rollout.models.blocks.forward import ForwardPass
from rollout.models.blocks.parts import ModelParts
from rollout.models.decoder import Backbone
from rollout.models.interface import InputEmbeddings
from rollout.models.names import HEAD, TOWER, served_name
from rollout.models.shards import TensorParallel, whole
from rollout.models.weights import LiveWeights
from rollout.protocol.model_spec import DecoderSpec, DeltaSpec, ModelSpec, Naming
from rollout.runtime.system import usable_cores
from trainer_bridge.policy.images import TreeImages, exact_features
from trainer_bridge.policy.layers import AllRanksLayer, ChunkedLayer, as_prefill
from trainer_bridge.policy.targets import Targets
from trainer_bridge.policy.tree import PrefixTree
from trainer_bridge.weights.peft_layers import LowRank
from trainer_bridge.weights.source import Weight, gathered

_EMBEDDING, _NORM = "embed_tokens.weight", "norm.weight"


@dataclass(frozen=True)
class Arithmetic:
    """What `ExactPass` copies of a server."""

    kernels: str
    device: torch.device
    dtype: str
    context_length: int
    kv_cache_dtype: str | None = None  # default: the kernels' own
    tp_size: int = 1
    tower_threads: int = 0
    has_adapter: bool = False  # LoRA is applied beside the base, and not merged into it
    prefers_bfloat16: bool = False  # as under `--dtype bfloat16`


@dataclass(frozen=True)
class ExactValues:
    values: Tensor  # [1 or 2, targets]: the log-probabilities, and the entropies if wanted
    routes: dict[int, Tensor]  # by layer: [packed, experts per token]
    outputs: dict[int, Tensor]  # of the layers that were asked for: [packed, hidden]


def _by_module(weights: list[Weight]) -> dict[str, list[Weight]]:
    """Group by `layers.N`, with names that leave out N. Other weights are groups of their own."""
    groups = defaultdict(list)
    for weight in weights:
        name = served_name(weight.name, Naming(text_prefix="")) or weight.name
        if layer := re.match(r"layers\.\d+", name):
            groups[layer[0]].append(replace(weight, name=f"layer{name[layer.end() :]}"))
        else:
            groups[TOWER if name.startswith(TOWER) else name].append(replace(weight, name=name))
    return groups


class ExactPass:
    def __init__(self, spec: ModelSpec, arithmetic: Arithmetic) -> None:
        """It computes in the servers' dtype, so a trainer may keep its weights in a wider one."""
        self._arithmetic = arithmetic
        self._spec = structs.replace(
            spec, dtype=arithmetic.dtype, context_length=arithmetic.context_length
        )
        self._dtype = getattr(torch, arithmetic.dtype)
        self._kernels = choose_kernels(
            arithmetic.kernels,
            arithmetic.device,
            self._dtype,
            is_exact=True,
            threads=min(torch.get_num_threads(), usable_cores()),
            cache_dtype=getattr(torch, arithmetic.kv_cache_dtype or "", None),
            prefers_bfloat16=arithmetic.prefers_bfloat16,
        )
        ranks = [TensorParallel(rank, arithmetic.tp_size) for rank in range(arithmetic.tp_size)]
        self._layers = {  # one for each kind
            kind: AllRanksLayer(kind, list(map(self._new_parts, ranks)))
            for kind in dict.fromkeys(spec.layers)
        }

    def _new_parts(self, rank: TensorParallel | None = None) -> ModelParts:
        network = self._spec.network
        assert isinstance(network, DecoderSpec)
        weights = LiveWeights(self._kernels, self._dtype)
        weights.keeps_experts_fused = self._spec.naming.keeps_experts_fused
        return ModelParts(self._spec, network, self._kernels, weights, rank or TensorParallel())

    def _load(
        self, ranks: list[LiveWeights], weights: list[Weight], keeps_lora_apart: bool = False
    ) -> list[tuple[str, Tensor, Tensor]]:
        """Collective for a sharded model. The values are rounded as a push rounds them.

        Returns the LoRA that was kept apart, as `AllRanksLayer.set_adapter` takes it.
        """
        blocks, written, adapter = ranks[0].blocks, set(), []
        with gathered(weights, self._dtype) as whole_weights:
            for weight in whole_weights:
                match weight.changes:
                    case [LowRank([down, up], scale)] if keeps_lora_apart:
                        module = weight.name.removesuffix(".weight")
                        adapter.append((module, down.clone(), up.float() * scale))
                        tensor = weight.base
                    case _:
                        tensor = weight.merged()
                for name, piece in ranks[0].translate(weight.name, tensor):
                    if name not in blocks or piece.shape != blocks[name].full_shape:
                        raise InvalidInput(f"the model's {name} does not follow from its config")
                    for live in ranks:
                        shard = live.blocks[name].cut_from(piece) if ranks[1:] else piece
                        live.write(name, shard.to(live.dtype_of(name)))
                    written.add(name)
        if missing := [name for name in blocks if name not in written]:
            raise InvalidInput(f"the model lacks {name_some(missing)}")
        return adapter

    def _image_inputs(self, weights: list[Weight], images: TreeImages) -> InputEmbeddings:
        from rollout.models.vision import add_tower  # importing it takes seconds

        live = self._new_parts().weights
        encode = add_tower(self._spec, self._kernels, live)
        self._load([live], weights)
        features = exact_features(encode, images, self._arithmetic.tower_threads)
        return InputEmbeddings([(images.places, features[images.sources])], images.positions)

    def _hidden_states(
        self,
        modules: dict[str, list[Weight]],
        tree: PrefixTree,
        images: TreeImages | None,
        kept_layers: Collection[int],
    ) -> tuple[Tensor, dict[int, Tensor], dict[int, Tensor]]:
        """[packed, hidden], each layer's routes, and the kept layers' outputs."""
        prefill, outputs = as_prefill(tree, self._spec.has_recurrent_state), dict[int, Tensor]()

        def loaded_layers() -> Iterator[ChunkedLayer]:
            for index, kind in enumerate(self._spec.layers):
                layer, own = self._layers[kind], modules[f"layers.{index}"]
                layer.set_adapter(self._load(layer.weights, own, self._arithmetic.has_adapter))
                yield ChunkedLayer(layer, prefill, outputs if index in kept_layers else None)

        inputs = self._image_inputs(modules[TOWER], images) if images else None
        backbone = Backbone(parts := self._new_parts(), "")
        self._load([parts.weights], modules[_NORM])
        with gathered(modules[_EMBEDDING], self._dtype) as embedding:
            x = embedding[0].merged()[tree.tokens].to(self._dtype)
        # Layers of one kind share a cache, since no later step reads it.
        by_kind = {
            kind: layer.new_caches(
                prefill.pages, len(tree.segments) if isinstance(kind.mixer, DeltaSpec) else 0
            )
            for kind, layer in self._layers.items()
        }
        caches = [by_kind[kind] for kind in self._spec.layers]
        step = ForwardPass(self._kernels, parts.parallel, prefill.chunks[0][1], None, False)
        x = x.to(self._kernels.activation_dtype)
        return backbone.forward(x, loaded_layers(), caches, step, inputs), step.routes, outputs

    @torch.no_grad()
    def run(
        self,
        weights: list[Weight],
        tree: PrefixTree,
        images: TreeImages | None,
        targets: Targets,
        kept_layers: Collection[int] = (),
    ) -> ExactValues:
        modules, parts, kernels = _by_module(weights), self._new_parts(), self._kernels
        hidden, routes, outputs = self._hidden_states(modules, tree, images, kept_layers)
        # A logit is one sum, so it has the same bits in any rank's shard of the vocabulary.
        head = parts.weights.matrix({HEAD: whole(self._spec.vocab_size)}, parts.hidden)
        self._load([parts.weights], [replace((modules[HEAD] or modules[_EMBEDDING])[0], name=HEAD)])
        values = [
            targets.values(
                kernels.logits(hidden[targets.predictors[chunk]], head), chunk, kernels.log_softmax
            )
            for chunk in targets.chunks(head.rows)
        ]
        return ExactValues(torch.cat(values, 1), routes, outputs)
