"""Our own decoder: an embedding, the layers of a spec, and a head."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from rollout.kernels.interface import ForwardBatch, FusedLayers, Kernels, LoraBatch
from rollout.models.blocks.forward import ForwardPass
from rollout.models.blocks.layer import Layer
from rollout.models.blocks.parts import ModelParts
from rollout.models.interface import InputEmbeddings
from rollout.models.names import DROPPED_TOWER, HEAD, HEADLESS, NESTED_HEAD, TEXT_PREFIX
from rollout.models.shards import TensorParallel, whole
from rollout.models.weights import LiveWeights
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import DecoderSpec, ModelSpec


class RunsAsLayer(Protocol):
    def forward(self, x: Tensor, residual: Tensor, cache: Any, step: ForwardPass) -> Tensor: ...


class Backbone:
    """The way from embeddings to final hidden states: the loop over layers, and the last norm.

    The caller owns the layers. `Decoder` holds them all, and the trainer's `Policy` loads each
    one's weights as the loop asks for it.
    """

    def __init__(self, parts: ModelParts, prefix: str) -> None:
        network, kernels = parts.network, parts.kernels
        self._eps = network.rms_norm_eps
        self._norm = parts.norm(f"{prefix}norm", parts.hidden.size)
        # transformers rounds the scale to the dtype of the embeddings.
        self._scale = torch.tensor(network.embedding_scale, dtype=kernels.activation_dtype).item()
        axes = network.tower.rotary_axes if network.tower else []
        self._rope_axes = torch.tensor(2 * axes, dtype=torch.int64, device=kernels.device)

    def forward(
        self,
        embeddings: Tensor,
        layers: Iterable[RunsAsLayer],
        caches: list[Any],
        step: ForwardPass,
        inputs: InputEmbeddings | None = None,
        fused: FusedLayers | None = None,
    ) -> Tensor:
        """`fused` runs all layers in one call, where there are no adapters and no `inputs`."""
        x = embeddings if self._scale == 1 else embeddings * self._scale
        x = inputs.replace_rows(x) if inputs else x
        residual = torch.zeros_like(x)
        if inputs and inputs.positions is not None:
            step.rope_positions = inputs.positions[self._rope_axes].T.contiguous()
            step.batch = replace(step.batch, angle_rows=torch.arange(len(x), device=x.device))
        if fused and step.lora is None and inputs is None:
            fused(x, residual, caches, step.batch)
        else:
            for step.layer, (layer, cache) in enumerate(zip(layers, caches, strict=True)):
                x = layer.forward(x, residual, cache, step)
                if inputs:
                    inputs.add_after_layer(step.layer, residual)
        return step.kernels.add_norm(x, residual, self._norm, self._eps)


class Decoder:
    def __init__(
        self, spec: ModelSpec, kernels: Kernels, parallel: TensorParallel | None = None
    ) -> None:
        network, prefix = spec.network, spec.naming.text_prefix
        assert isinstance(network, DecoderSpec) and prefix
        self.spec = spec
        self.kernels = kernels
        self.parallel = parallel = parallel or TensorParallel()
        self.weights = weights = LiveWeights(kernels, getattr(torch, spec.dtype), parallel.rank)
        self.routes: Tensor | None = None
        self._vocabulary = parallel.shard(spec.vocab_size)

        parts = ModelParts(spec, network, kernels, weights, parallel)
        embedding = f"{prefix}embed_tokens.weight"
        self._embedding = weights.matrix({embedding: self._vocabulary}, parts.hidden)
        self._layers = [
            Layer(layer, parts, f"{prefix}layers.{index}")
            for index, layer in enumerate(spec.layers)
        ]
        self._backbone = Backbone(parts, prefix)
        self._score = None
        if spec.task == "classify":
            self._score = weights.matrix({"score.weight": whole(spec.num_labels)}, parts.hidden)
        weights.renames += [(HEADLESS[0], prefix), (TEXT_PREFIX, prefix), NESTED_HEAD]
        weights.ignored += [*network.unused_weights, DROPPED_TOWER]
        weights.keeps_experts_fused = spec.naming.keeps_experts_fused
        self._head = self._embedding
        if spec.task != "generate":
            weights.ignored.append(f"{HEAD}$")
        else:
            weights.tied[HEAD] = embedding
            if not network.tie_word_embeddings:
                self.untie(HEAD)

        dense = [found for layer in self._layers if (found := layer.as_dense())]
        can_fuse = parallel.size == 1 and len(dense) == len(self._layers)
        self._fused = kernels.fuse(dense) if can_fuse else None

    def untie(self, name: str) -> None:
        del self.weights.tied[name]  # only the head is ever tied
        self._head = self.weights.matrix({name: self._vocabulary}, whole(self.spec.hidden_size))

    @property
    def cache_bytes_per_token(self) -> int:
        routes = len(self._layers) * self.spec.experts.per_token if self.spec.experts else 0
        return sum(layer.mixer.token_bytes for layer in self._layers) + 4 * routes

    @property
    def side_row_bytes(self) -> int:
        return sum(layer.mixer.side_row_bytes for layer in self._layers)

    def new_caches(self, pages: int, side_rows: int = 0) -> list[Any]:
        if experts := self.spec.experts:
            shape = (pages * PAGE_SIZE, len(self._layers), experts.per_token)
            self.routes = None  # first, so that two never exist at once
            self.routes = torch.empty(shape, dtype=torch.int32, device=self.kernels.device)
        return [layer.mixer.new_cache(pages, side_rows) for layer in self._layers]

    def _embed(self, tokens: Tensor) -> Tensor:
        """Each rank looks up the tokens in its shard of the vocabulary. Others get zeros."""
        if self.parallel.size == 1:
            return self.kernels.take_rows(self._embedding, tokens)
        rows = tokens - self._vocabulary.start
        local = rows.clamp(0, self._vocabulary.size - 1)
        found = self.kernels.take_rows(self._embedding, local) * (local == rows)[:, None]
        return self.parallel.all_reduce(found, self.kernels.add_terms)

    def forward(
        self,
        batch: ForwardBatch,
        caches: list[Any],
        inputs: InputEmbeddings | None = None,
        lora: LoraBatch | None = None,
    ) -> Tensor:
        step = ForwardPass(self.kernels, self.parallel, batch, lora, self.parallel.size == 1)
        x = self._embed(batch.tokens)
        hidden = self._backbone.forward(x, self._layers, caches, step, inputs, self._fused)
        self._store_routes(step)
        return hidden

    def _store_routes(self, step: ForwardPass) -> None:
        """Cache each token's experts with its KV. A layer without experts gets zeros."""
        if self.routes is not None:
            dense = self.routes.new_zeros((len(step.batch.tokens), self.routes.shape[2]))
            by_layer = [step.routes.get(index, dense).T for index in range(len(self._layers))]
            stacked = torch.stack(by_layer).permute(2, 0, 1)  # [tokens, layers, experts per token]
            self.routes.index_copy_(0, step.batch.kv_indices, stacked)

    def logits(self, hidden: Tensor) -> Tensor:
        shard = self.kernels.logits(hidden, self._head)
        return self.parallel.all_gather_columns(shard, self.spec.vocab_size)

    def pool(self, hidden: Tensor) -> Tensor:
        return hidden if self._score is None else self.kernels.logits(hidden, self._score)
