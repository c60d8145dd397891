"""Our own decoder: an embedding, the layers of a spec, and a head."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rollout.kernels.interface import ForwardBatch, Kernels, LoraBatch
from rollout.models.blocks.forward import ForwardPass
from rollout.models.blocks.layer import Layer
from rollout.models.blocks.parts import ModelParts
from rollout.models.interface import InputEmbeddings
from rollout.models.names import HEAD, HEADLESS, TEXT_PREFIX
from rollout.models.shards import TensorParallel, whole
from rollout.models.weights import LiveWeights
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import DecoderSpec, ModelSpec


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
        self._eps = network.rms_norm_eps
        self._vocabulary = parallel.shard(spec.vocab_size)
        # transformers rounds it as it rounds the embeddings.
        scale = torch.tensor(network.embedding_scale, dtype=kernels.activation_dtype)
        self._embedding_scale = scale.item()
        axes = network.tower.rotary_axes if network.tower else []
        self._rotary_axes = torch.tensor(2 * axes, dtype=torch.int64, device=kernels.device)

        parts = ModelParts(spec, network, kernels, weights, parallel)
        embedding = f"{prefix}embed_tokens.weight"
        self._embedding = weights.matrix({embedding: self._vocabulary}, parts.hidden)
        self._layers = [
            Layer(layer, parts, f"{prefix}layers.{index}", index)
            for index, layer in enumerate(spec.layers)
        ]
        self._norm = parts.norm(f"{prefix}norm", spec.hidden_size)
        self._score = None
        if spec.task == "classify":
            self._score = weights.matrix({"score.weight": whole(spec.num_labels)}, parts.hidden)
        weights.renames += [(HEADLESS[0], prefix), (TEXT_PREFIX, prefix)]
        weights.ignored += network.unused_weights
        weights.keeps_experts_fused = spec.naming.keeps_experts_fused
        self._head = self._embedding
        if spec.task != "generate":
            weights.ignored.append(f"^{HEAD}$")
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
            found = self.kernels.take_rows(self._embedding, tokens)
        else:
            rows = tokens - self._vocabulary.start
            own = rows.clamp(0, self._vocabulary.size - 1)
            found = self.kernels.take_rows(self._embedding, own) * (own == rows)[:, None]
            found = self.parallel.all_reduce(found)
        return found if self._embedding_scale == 1 else found * self._embedding_scale

    def forward(
        self,
        batch: ForwardBatch,
        caches: list[Any],
        inputs: InputEmbeddings | None = None,
        lora: LoraBatch | None = None,
    ) -> Tensor:
        x = self._embed(batch.tokens)
        x = inputs.replace_rows(x) if inputs else x
        residual = torch.zeros_like(x)
        if self._fused and lora is None and inputs is None:
            self._fused(x, residual, caches, batch)
        else:
            step = ForwardPass(self.kernels, self.parallel, batch, lora)
            if inputs and inputs.positions is not None:
                step.angle_positions = inputs.positions[self._rotary_axes].T.contiguous()
                step.batch = replace(batch, angle_rows=torch.arange(len(x), device=x.device))
            for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
                x = layer.forward(x, residual, cache, step)
                if inputs:
                    inputs.add_after_layer(index, residual)
            self._store_routes(step)
        return self.kernels.add_norm(x, residual, self._norm, self._eps)

    def _store_routes(self, step: ForwardPass) -> None:
        """A layer without experts gets zeros."""
        if self.routes is not None:
            dense = self.routes.new_zeros((len(step.batch.tokens), self.routes.shape[2]))
            by_layer = [step.routes.get(index, dense).T for index in range(len(self._layers))]
            stacked = torch.stack(by_layer).permute(2, 0, 1)  # [tokens, layers, experts per token]
            self.routes.index_copy_(0, step.batch.kv_indices, stacked)

    def logits(self, hidden: Tensor) -> Tensor:
        own = self.kernels.logits(hidden, self._head)
        return self.parallel.all_gather_columns(own, self.spec.vocab_size)

    def pool(self, hidden: Tensor) -> Tensor:
        return hidden if self._score is None else self.kernels.logits(hidden, self._score)
