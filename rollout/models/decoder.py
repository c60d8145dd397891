"""The decoder of the Llama, Mistral, Qwen2 and Qwen3 families, with or without experts."""

import torch
from torch import Tensor

from rollout.engine.execution.extras import Extras
from rollout.kernels.interface import Batch, HeadNorm, Kernels, LayerCache, LoraBatch, Projection
from rollout.models.experts import Experts
from rollout.models.names import HEAD, HEADLESS
from rollout.models.rotary import rotary_table
from rollout.models.shards import Ranks, whole
from rollout.models.spec import ModelSpec
from rollout.models.weights import LiveWeights
from rollout.protocol.constants import PAGE_SIZE


class Layer:
    """Each rank has some heads and some of the MLP, and so computes partial sums of both."""

    def __init__(self, spec: ModelSpec, weights: LiveWeights, ranks: Ranks, index: int) -> None:
        hidden, inner = whole(spec.hidden_size), ranks.part(spec.intermediate_size)
        q_size = ranks.part(spec.num_attention_heads, spec.head_dim)
        kv_size = ranks.part(spec.num_key_value_heads, spec.head_dim)
        prefix = f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"

        self.window = spec.sliding_window[index] or spec.context_length
        self.attention_norm = weights.vector(f"{prefix}.input_layernorm.weight", hidden.size)
        qkv = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        self.qkv = weights.linear(attention, qkv, hidden, spec.qkv_bias)
        self.head_norm = None
        if spec.head_norm:
            self.head_norm = HeadNorm(
                weights.vector(f"{attention}.q_norm.weight", spec.head_dim),
                weights.vector(f"{attention}.k_norm.weight", spec.head_dim),
                spec.rms_norm_eps,
            )
        self.output = weights.linear(attention, {"o_proj": hidden}, q_size, spec.output_bias)
        self.mlp_norm = weights.vector(f"{prefix}.post_attention_layernorm.weight", hidden.size)
        self.experts = None
        if spec.experts and index in spec.experts.layers:
            self.experts = Experts(spec.experts, spec.hidden_size, weights, ranks, mlp)
            return
        gate_up = {"gate_proj": inner, "up_proj": inner}
        self.gate_up = weights.linear(mlp, gate_up, hidden, spec.mlp_bias)
        self.down = weights.linear(mlp, {"down_proj": hidden}, inner, spec.mlp_bias)


class Decoder:
    def __init__(self, spec: ModelSpec, kernels: Kernels, ranks: Ranks | None = None) -> None:
        self.spec = spec
        self.kernels = kernels
        self.ranks = ranks = ranks or Ranks()
        self.weights = weights = LiveWeights(kernels, getattr(torch, spec.dtype), ranks.rank)
        self._kv_heads = ranks.part(spec.num_key_value_heads).size
        self._vocabulary, hidden = ranks.part(spec.vocab_size), whole(spec.hidden_size)

        embedding, head = "model.embed_tokens.weight", HEAD
        self._embedding = weights.matrix({embedding: self._vocabulary}, hidden)
        self._layers = [Layer(spec, weights, ranks, i) for i in range(len(spec.sliding_window))]
        self._norm = weights.vector("model.norm.weight", spec.hidden_size)
        self._score = None
        if spec.task == "classify":
            self._score = weights.matrix({"score.weight": whole(spec.num_labels)}, hidden)
        self.routes: Tensor | None = None
        weights.renames.append(HEADLESS)
        if spec.task != "generate":
            self._head = self._embedding  # never used, and not asked of a checkpoint
            weights.ignored.add(head)
        elif spec.tie_word_embeddings:
            self._head = self._embedding
            weights.tied[head] = embedding
        else:
            self._head = weights.matrix({head: self._vocabulary}, hidden)
        table = rotary_table(spec.rope_parameters, spec.head_dim, spec.context_length)
        self._angles = table.to(kernels.device)
        self._fused = None
        if ranks.count == 1 and not spec.experts:
            self._fused = kernels.fuse(self._layers, self._angles, spec.rms_norm_eps)

    @property
    def cache_bytes_per_token(self) -> int:
        values = len(self._layers) * 2 * self._kv_heads * self.spec.head_dim
        routes = len(self._layers) * self.spec.experts.per_token if self.spec.experts else 0
        return values * self.kernels.activation_dtype.itemsize + 4 * routes

    def new_caches(self, pages: int) -> list[LayerCache]:
        if experts := self.spec.experts:
            shape = (pages * PAGE_SIZE, len(self._layers), experts.per_token)
            self.routes = None  # first, so that two never exist at once
            self.routes = torch.empty(shape, dtype=torch.int32, device=self.kernels.device)
        heads, size = self._kv_heads, self.spec.head_dim
        return [self.kernels.new_cache(pages, heads, size) for _ in self._layers]

    def _embed(self, tokens: Tensor) -> Tensor:
        if self.ranks.count == 1:
            return self.kernels.take_rows(self._embedding, tokens)
        rows = tokens - self._vocabulary.start
        own = rows.clamp(0, self._vocabulary.size - 1)
        return self.ranks.add(self.kernels.take_rows(self._embedding, own) * (own == rows)[:, None])

    def _project(
        self, x: Tensor, projection: Projection, lora: LoraBatch | None, as_terms: bool
    ) -> Tensor:
        if lora is None or not lora.ranks[projection.index]:
            return self.kernels.linear(x, projection.matrix, projection.bias, as_terms)
        out = self.kernels.linear(x, projection.matrix, projection.bias)
        self.kernels.add_lora(out, x, lora, projection.index)
        return out

    def _gate(self, x: Tensor, gate_up: Projection, lora: LoraBatch | None) -> Tensor:
        if lora is None or not lora.ranks[gate_up.index]:
            return self.kernels.gated_linear(x, gate_up.matrix, gate_up.bias)
        return self.kernels.gated_silu(self._project(x, gate_up, lora, as_terms=False))

    def forward(
        self,
        batch: Batch,
        caches: list[LayerCache],
        extras: Extras | None = None,
        lora: LoraBatch | None = None,
    ) -> Tensor:
        """The final hidden states, [tokens, hidden]. Stores the batch's keys and values."""
        x = extras.embed(self._embed(batch.tokens)) if extras else self._embed(batch.tokens)
        residual = torch.zeros_like(x)
        if self._fused and lora is None:
            self._fused(x, residual, caches, batch)
        else:
            x = self._run_layers(x, residual, caches, batch, lora)
        return self.kernels.add_norm(x, residual, self._norm, self.spec.rms_norm_eps)

    def _run_layers(
        self,
        x: Tensor,
        residual: Tensor,
        caches: list[LayerCache],
        batch: Batch,
        lora: LoraBatch | None,
    ) -> Tensor:
        """`kernels/cpu/layer.py` has the dense case too, and must change with this."""
        kernels, eps = self.kernels, self.spec.rms_norm_eps
        is_alone = self.ranks.count == 1  # an all-reduce needs whole products, not their terms
        routes: dict[int, Tensor] = {}  # by layer
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            x = kernels.add_norm(x, residual, layer.attention_norm, eps)
            qkv = self._project(x, layer.qkv, lora, as_terms=True)
            qkv = qkv.view(*qkv.shape[:-1], -1, self.spec.head_dim)
            queries = kernels.rotate_and_cache(qkv, self._angles, layer.head_norm, cache, batch)
            x = kernels.attend(queries, cache, batch, layer.window).flatten(1)
            x = self.ranks.add(self._project(x, layer.output, lora, as_terms=is_alone))

            x = kernels.add_norm(x, residual, layer.mlp_norm, eps)
            if layer.experts:
                x, routes[index] = layer.experts.forward(kernels, x, as_terms=is_alone)
            else:
                x = self._gate(x, layer.gate_up, lora)
                x = self._project(x, layer.down, lora, as_terms=is_alone)
            x = self.ranks.add(x)
        if self.routes is not None:
            dense = self.routes.new_zeros((len(residual), self.routes.shape[2]))
            by_layer = [routes.get(index, dense).T for index in range(len(caches))]
            self.routes.index_copy_(0, batch.kv_indices, torch.stack(by_layer).permute(2, 0, 1))
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ranks.join(self.kernels.logits(hidden, self._head), self.spec.vocab_size)

    def pool(self, hidden: Tensor) -> Tensor:
        return hidden if self._score is None else self.kernels.logits(hidden, self._score)
