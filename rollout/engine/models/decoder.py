"""The decoder of the Llama, Mistral, Qwen2 and Qwen3 families."""

import torch
from torch import Tensor

from rollout.engine.models.rotary import rotary_table
from rollout.engine.weights.live import LiveWeights
from rollout.kernels.interface import Batch, HeadNorm, Kernels, LayerCache
from rollout.model_spec import ModelSpec


class Layer:
    def __init__(self, spec: ModelSpec, weights: LiveWeights, index: int) -> None:
        hidden, inner = spec.hidden_size, spec.intermediate_size
        q_size = spec.num_attention_heads * spec.head_dim
        kv_size = spec.num_key_value_heads * spec.head_dim
        prefix = f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"

        self.window = spec.sliding_window[index] or spec.context_length
        self.attention_norm = weights.vector(f"{prefix}.input_layernorm.weight", hidden)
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
        self.mlp_norm = weights.vector(f"{prefix}.post_attention_layernorm.weight", hidden)
        gate_up = {"gate_proj": inner, "up_proj": inner}
        self.gate_up = weights.linear(mlp, gate_up, hidden, spec.mlp_bias)
        self.down = weights.linear(mlp, {"down_proj": hidden}, inner, spec.mlp_bias)


class Decoder:
    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        self.spec = spec
        self.kernels = kernels
        self.weights = weights = LiveWeights(kernels, getattr(torch, spec.dtype))

        embedding, head = "model.embed_tokens.weight", "lm_head.weight"
        self._embedding = weights.matrix({embedding: spec.vocab_size}, spec.hidden_size)
        self._layers = [Layer(spec, weights, index) for index in range(len(spec.sliding_window))]
        self._norm = weights.vector("model.norm.weight", spec.hidden_size)
        if spec.tie_word_embeddings:
            self._head = self._embedding
            weights.tied[head] = embedding
        else:
            self._head = weights.matrix({head: spec.vocab_size}, spec.hidden_size)
        table = rotary_table(spec.rope_parameters, spec.head_dim, spec.context_length)
        self._angles = table.to(kernels.device)

    @property
    def cache_bytes_per_token(self) -> int:
        values = len(self._layers) * 2 * self.spec.num_key_value_heads * self.spec.head_dim
        return values * self.kernels.activation_dtype.itemsize

    def new_caches(self, pages: int) -> list[LayerCache]:
        heads, size = self.spec.num_key_value_heads, self.spec.head_dim
        return [self.kernels.new_cache(pages, heads, size) for _ in self._layers]

    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        """The final hidden states, [tokens, hidden]. Stores the batch's keys and values."""
        kernels, eps, tokens = self.kernels, self.spec.rms_norm_eps, len(batch.tokens)
        x = kernels.take_rows(self._embedding, batch.tokens)
        residual = torch.zeros_like(x)
        for layer, cache in zip(self._layers, caches, strict=True):
            x = kernels.add_norm(x, residual, layer.attention_norm, eps)
            qkv = kernels.linear(x, *layer.qkv).view(tokens, -1, self.spec.head_dim)
            queries = kernels.rotate_and_cache(qkv, self._angles, layer.head_norm, cache, batch)
            x = kernels.attend(queries, cache, batch, layer.window)
            x = kernels.linear(x.view(tokens, -1), *layer.output)

            x = kernels.add_norm(x, residual, layer.mlp_norm, eps)
            x = kernels.linear(kernels.gated_silu(kernels.linear(x, *layer.gate_up)), *layer.down)
        return kernels.add_norm(x, residual, self._norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.logits(hidden, self._head)
