"""Our own decoder: an embedding, the layers of a spec, and a head."""

import torch
from torch import Tensor

from rollout.kernels.interface import DenseLayer, ForwardBatch, Kernels, LayerCache, LoraBatch
from rollout.models.blocks.attention import Attention
from rollout.models.blocks.feed_forward import Dense, Experts
from rollout.models.blocks.forward import ForwardPass
from rollout.models.interface import InputEmbeddings
from rollout.models.names import HEAD, HEADLESS
from rollout.models.shards import TensorParallel, whole
from rollout.models.weights import LiveWeights
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import DecoderSpec, DenseSpec, ModelSpec

EMBEDDING = "model.embed_tokens.weight"


class Layer:
    """A mixer and a feed-forward block, each behind a norm of the residual stream."""

    def __init__(
        self,
        model: ModelSpec,
        index: int,
        eps: float,
        weights: LiveWeights,
        parallel: TensorParallel,
    ) -> None:
        spec = model.layers[index]
        hidden = model.hidden_size
        prefix = f"model.layers.{index}"
        self._index = index
        self._eps = eps
        self._mixer_norm = weights.vector(f"{prefix}.input_layernorm.weight", hidden)
        self.mixer = Attention(spec.mixer, model, weights, parallel, f"{prefix}.self_attn", eps)
        self._block_norm = weights.vector(f"{prefix}.post_attention_layernorm.weight", hidden)
        block = spec.feed_forward
        parts = (whole(hidden), weights, parallel, f"{prefix}.mlp")
        self._block = (
            Dense(block, *parts) if isinstance(block, DenseSpec) else Experts(block, *parts)
        )

    def forward(self, x: Tensor, residual: Tensor, cache: LayerCache, step: ForwardPass) -> Tensor:
        """`x` is the last layer's result, which has yet to be added to `residual`."""
        x = step.kernels.add_norm(x, residual, self._mixer_norm, self._eps)
        x = step.parallel.all_reduce(self.mixer.forward(x, cache, step))
        x = step.kernels.add_norm(x, residual, self._block_norm, self._eps)
        return step.parallel.all_reduce(self._block.forward(x, self._index, step))

    def as_dense(self) -> DenseLayer | None:
        """For kernels that run such a layer in one call. They must give the bits of `forward`."""
        mixer, block = self.mixer, self._block
        if not isinstance(block, Dense):
            return None
        norms = (self._mixer_norm, self._block_norm, mixer.head_norm)
        projections = (mixer.qkv, mixer.output, block.gate_up, block.down)
        return DenseLayer(*norms, *projections, mixer.angles, mixer.window, self._eps)


class Decoder:
    def __init__(
        self, spec: ModelSpec, kernels: Kernels, parallel: TensorParallel | None = None
    ) -> None:
        assert isinstance(spec.network, DecoderSpec)
        self.spec = spec
        self.kernels = kernels
        self.parallel = parallel = parallel or TensorParallel()
        self.weights = weights = LiveWeights(kernels, getattr(torch, spec.dtype), parallel.rank)
        self.routes: Tensor | None = None
        self._eps = spec.network.rms_norm_eps
        self._vocabulary = parallel.shard(spec.vocab_size)

        hidden = whole(spec.hidden_size)
        self._embedding = weights.matrix({EMBEDDING: self._vocabulary}, hidden)
        self._layers = [
            Layer(spec, i, self._eps, weights, parallel) for i in range(len(spec.layers))
        ]
        self._norm = weights.vector("model.norm.weight", spec.hidden_size)
        self._score = None
        if spec.task == "classify":
            self._score = weights.matrix({"score.weight": whole(spec.num_labels)}, hidden)
        weights.renames.append(HEADLESS)
        self._head = self._embedding
        if spec.task != "generate":
            weights.ignored.append(f"^{HEAD}$")
        else:
            weights.tied[HEAD] = EMBEDDING
            if not spec.network.tie_word_embeddings:
                self.untie(HEAD)

        dense = [found for layer in self._layers if (found := layer.as_dense())]
        can_fuse = parallel.size == 1 and len(dense) == len(self._layers)
        self._fused = kernels.fuse(dense) if can_fuse else None

    def untie(self, name: str) -> None:
        del self.weights.tied[name]  # only the head is ever tied
        self._head = self.weights.matrix({name: self._vocabulary}, whole(self.spec.hidden_size))

    @property
    def cache_bytes_per_token(self) -> int:
        values = sum(layer.mixer.cached_values_per_token for layer in self._layers)
        routes = len(self._layers) * self.spec.experts.per_token if self.spec.experts else 0
        return values * self.kernels.cache_dtype.itemsize + 4 * routes

    def new_caches(self, pages: int) -> list[LayerCache]:
        if experts := self.spec.experts:
            shape = (pages * PAGE_SIZE, len(self._layers), experts.per_token)
            self.routes = None  # first, so that two never exist at once
            self.routes = torch.empty(shape, dtype=torch.int32, device=self.kernels.device)
        return [layer.mixer.new_cache(self.kernels, pages) for layer in self._layers]

    def _embed(self, tokens: Tensor) -> Tensor:
        """Each rank looks up the tokens in its shard of the vocabulary. Others get zeros."""
        if self.parallel.size == 1:
            return self.kernels.take_rows(self._embedding, tokens)
        rows = tokens - self._vocabulary.start
        own = rows.clamp(0, self._vocabulary.size - 1)
        found = self.kernels.take_rows(self._embedding, own) * (own == rows)[:, None]
        return self.parallel.all_reduce(found)

    def forward(
        self,
        batch: ForwardBatch,
        caches: list[LayerCache],
        inputs: InputEmbeddings | None = None,
        lora: LoraBatch | None = None,
    ) -> Tensor:
        x = self._embed(batch.tokens)
        x = inputs.replace_rows(x) if inputs else x
        residual = torch.zeros_like(x)
        if self._fused and lora is None:
            self._fused(x, residual, caches, batch)
        else:
            step = ForwardPass(self.kernels, self.parallel, batch, lora)
            for layer, cache in zip(self._layers, caches, strict=True):
                x = layer.forward(x, residual, cache, step)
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
