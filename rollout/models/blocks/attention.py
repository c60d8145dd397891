"""The attention mixer. Each rank has some of the heads, and returns a partial sum."""

import torch
from torch import Tensor

from rollout.kernels.interface import HeadNorm, LayerCache
from rollout.models.blocks.forward import ForwardPass
from rollout.models.blocks.parts import ModelParts
from rollout.models.blocks.rotary import query_scales
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import AttentionSpec


class Attention:
    def __init__(self, spec: AttentionSpec, parts: ModelParts, layer: str) -> None:
        weights, parallel, prefix = parts.weights, parts.parallel, f"{layer}.self_attn"
        size = spec.head_dim
        queries = parallel.shard(spec.num_attention_heads, size)
        keys = parallel.shard(spec.num_key_value_heads, size)
        self._kernels = parts.kernels
        self._head_dim = size
        self._kv_heads = keys.size // size
        self.window = spec.sliding_window or parts.model.context_length
        self.is_windowed = self.window < parts.model.context_length
        self.token_bytes = 2 * keys.size * parts.kernels.cache_dtype.itemsize
        self.side_row_bytes = self.token_bytes * PAGE_SIZE * self.is_windowed
        self.rope_table = parts.rope_table(spec.rope_parameters, size)

        self._gates = queries.size * spec.is_gated  # the columns before the queries
        with_gates = parallel.shard(spec.num_attention_heads, size * (1 + spec.is_gated))
        qkv = {"q_proj": with_gates, "k_proj": keys, "v_proj": keys}
        self.qkv = weights.linear(prefix, qkv, parts.hidden, spec.qkv_bias)
        if spec.is_gated:  # a checkpoint has each head's query and then its gate
            order = torch.arange(with_gates.size).view(-1, 2, size).transpose(0, 1).flip(0)
            for kind in ("weight", "bias"):
                weights.arrange(f"{prefix}.q_proj.{kind}", order.flatten())
        self.head_norm = None
        if spec.head_norm:
            self.head_norm = HeadNorm(
                parts.norm(f"{prefix}.q_norm", size, spec.score_factor),
                parts.norm(f"{prefix}.k_norm", size),
                parts.network.rms_norm_eps,
            )
        self._sinks = None
        if spec.has_sinks:
            self._sinks = weights.floats(
                f"{prefix}.sinks", parallel.shard(spec.num_attention_heads)
            )
        self.output = weights.linear(prefix, {"o_proj": parts.hidden}, queries, spec.output_bias)
        self._query_scales = None  # [context]
        if growth := spec.query_growth:
            self._query_scales = query_scales(growth, parts.model.context_length, weights.device)
        self.is_plain = not (spec.is_gated or spec.has_sinks or growth)

    def new_cache(self, pages: int, side_rows: int) -> LayerCache:
        # The window's own pool also has a last page for the writes that nobody reads.
        pages = side_rows + 1 if self.is_windowed and side_rows else pages
        return self._kernels.new_cache(pages, self._kv_heads, self._head_dim)

    def forward(self, x: Tensor, cache: LayerCache, step: ForwardPass) -> Tensor:
        batch = step.batch.windowed() if self.is_windowed else step.batch
        projected = step.project(x, self.qkv, as_terms=not self._gates)
        qkv = projected[:, self._gates :].contiguous() if self._gates else projected
        qkv = qkv.view(*qkv.shape[:-1], -1, self._head_dim)
        rope = self.rope_table
        if step.rope_positions is not None:
            rope = rope.gather(0, step.rope_positions)
        queries = step.kernels.rotate_and_cache(qkv, rope, self.head_norm, cache, batch)
        if self._query_scales is not None:  # which rounds once, so the batch changes no bit
            queries.mul_(self._query_scales.index_select(0, batch.positions)[:, None, None])
        mixed = step.kernels.attend(queries, cache, batch, self.window, sinks=self._sinks)
        mixed = mixed.flatten(1)
        if self._gates:
            mixed = step.gate(mixed, projected[:, : self._gates])
        return step.project(mixed, self.output, step.may_leave_terms)
