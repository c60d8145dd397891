"""DeepSeek's latent attention (MLA), which caches only a token's latent and its one RoPE key.

A head's key and value are linear in the latent. So its query is carried into the latent's space,
attention runs there, and the result is carried back. A prefill does the same, though expanding its
keys would take less arithmetic, because it must give a decode's bits.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.kernels.interface import GROUP_ROWS, LayerCache, Matrix
from rollout.models.blocks.forward import ForwardPass
from rollout.models.blocks.parts import ModelParts
from rollout.models.shards import whole
from rollout.protocol.model_spec import LatentSpec

_EPS = 1e-6  # of the two inner norms, whatever the config says, as in transformers


def _padded(rows: int) -> int:
    return rows + -rows % GROUP_ROWS


def _pairs_apart(width: int, rotated: int) -> Tensor:
    """The row order that turns interleaved RoPE pairs, in the last features, into two halves."""
    features = torch.arange(width)
    return torch.cat([features[:-rotated], features[-rotated::2], features[1 - rotated :: 2]])


class LatentAttention:
    side_row_bytes = 0

    def __init__(self, spec: LatentSpec, parts: ModelParts, layer: str) -> None:
        weights, parallel, prefix = parts.weights, parts.parallel, f"{layer}.self_attn"
        count, rank, rotated = spec.num_attention_heads, spec.kv_lora_rank, spec.qk_rope_head_dim
        size = spec.qk_nope_head_dim + rotated
        self._spec = spec
        self._kernels = parts.kernels
        self._heads = heads = parallel.shard(count).size
        self.token_bytes = (rank + rotated) * parts.kernels.cache_dtype.itemsize
        self._rope_table = parts.rope_table(spec.rope_parameters, rotated)

        self._query_latents = None
        name, inputs = "q_proj", parts.hidden
        if spec.q_lora_rank:
            name, inputs = "q_b_proj", whole(spec.q_lora_rank)
            self._query_latents = weights.linear(
                prefix, {"q_a_proj": inputs}, parts.hidden, spec.bias
            )
            self._query_norm = parts.norm(f"{prefix}.q_a_layernorm", spec.q_lora_rank)
        self._queries = weights.linear(prefix, {name: parallel.shard(count, size)}, inputs, False)
        latents = {"kv_a_proj_with_mqa": whole(rank + rotated)}
        self._latents = weights.linear(prefix, latents, parts.hidden, spec.bias)
        self._latent_norm = parts.norm(f"{prefix}.kv_a_layernorm", rank)
        if spec.rope_interleave:
            order = torch.arange(heads)[:, None] * size + _pairs_apart(size, rotated)
            weights.arrange(f"{prefix}.{name}.weight", order.flatten())
            for kind in ("weight", "bias"):
                order = _pairs_apart(rank + rotated, rotated)
                weights.arrange(f"{prefix}.kv_a_proj_with_mqa.{kind}", order)

        self._into = weights.derived_matrix(heads * _padded(rank), spec.qk_nope_head_dim)
        self._out_of = weights.derived_matrix(heads * _padded(spec.v_head_dim), rank)
        expanded = parallel.shard(count, spec.qk_nope_head_dim + spec.v_head_dim)
        weights.source(f"{prefix}.kv_b_proj.weight", expanded, whole(rank), derive=self._split)
        values = parallel.shard(count, spec.v_head_dim)
        self._output = weights.linear(prefix, {"o_proj": parts.hidden}, values, spec.bias)

    def _split(self, expansion: Tensor) -> None:
        def write(matrix: Matrix, by_head: Tensor) -> None:
            padded = F.pad(by_head, (0, 0, 0, -by_head.shape[1] % GROUP_ROWS))
            self._kernels.write_rows(matrix, 0, padded.flatten(0, 1))

        sizes = [self._spec.qk_nope_head_dim, self._spec.v_head_dim]
        to_keys, to_values = expansion.view(self._heads, sum(sizes), -1).split(sizes, 1)
        write(self._into, to_keys.mT)
        write(self._out_of, to_values)

    def new_cache(self, pages: int, side_rows: int) -> LayerCache:
        spec = self._spec
        return self._kernels.new_latent_cache(pages, spec.kv_lora_rank, spec.qk_rope_head_dim)

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        """Apply RoPE. These elementwise operations each round once, so the batch changes no bit."""
        cos, sin = self._rope_table.index_select(0, positions)[:, None].chunk(2, -1)
        low, high = heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(heads.dtype)

    def forward(self, x: Tensor, cache: LayerCache, step: ForwardPass) -> Tensor:
        spec, kernels = self._spec, step.kernels
        rank, unrotated = spec.kv_lora_rank, spec.qk_nope_head_dim
        latents = step.project(x, self._latents)
        if self._query_latents:
            x = step.norm(step.project(x, self._query_latents, True), self._query_norm, _EPS)
        queries = step.project(x, self._queries).view(len(x), self._heads, -1)

        rotated = torch.cat([queries[..., unrotated:], latents[:, None, rank:]], 1)
        rotated = self._rotate(rotated, step.batch.positions)  # [tokens, heads + 1, rotated]
        normed = step.norm(latents[:, :rank], self._latent_norm, _EPS)
        absorbed = kernels.linear_by_head(queries[..., :unrotated], self._into, rank)
        mixed = kernels.attend_to_latents(
            torch.cat([absorbed, rotated[:, :-1]], -1),
            (normed, rotated[:, -1]),
            cache,
            step.batch,
            spec.scale,
        )
        values = kernels.linear_by_head(mixed, self._out_of, spec.v_head_dim)
        return step.project(values.flatten(1), self._output, step.may_leave_terms)
