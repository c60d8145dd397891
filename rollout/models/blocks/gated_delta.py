"""The gated delta rule mixer. Each rank has some of the heads, and returns a partial sum.

A head's state is a matrix from keys to values. Each token lets it decay, moves what it holds for
the token's key towards the token's value, and reads it with the query. The exact kernels take
tokens in chunks at fixed positions, and a decode computes one row of its chunk. So no split of a
prompt changes a bit.
"""

import torch
from torch import Tensor

from rollout.kernels.interface import DeltaRule, Projection, StateCache
from rollout.models.blocks.forward import ForwardPass
from rollout.models.blocks.parts import ModelParts
from rollout.models.shards import Shard, end_to_end, whole
from rollout.protocol.model_spec import CONVOLUTION_TAPS, SILU, DeltaSpec


def _by_kind(heads: int, *sizes: int) -> Tensor:
    """The row order that regroups a projection from head by head to kind by kind (q, k, v, z)."""
    parts = torch.arange(heads * sum(sizes)).view(heads, -1).split(list(sizes), 1)
    return torch.cat([part.flatten() for part in parts])


def _inputs(spec: DeltaSpec, parts: ModelParts, prefix: str, channels: Shard) -> Projection:
    """Gives the queries, keys and values, the output's gates, the strengths and the time steps."""
    weights, shard = parts.weights, parts.parallel.shard
    keys, values = spec.linear_num_key_heads, spec.linear_num_value_heads
    if not spec.is_fused:
        stack = {"in_proj_qkv": channels, "in_proj_z": shard(values, spec.linear_value_head_dim)}
        stack |= dict.fromkeys(("in_proj_b", "in_proj_a"), shard(values))
        return weights.linear(prefix, stack, parts.hidden, False)
    group = values // keys
    sizes = {
        "in_proj_qkvz": [spec.linear_key_head_dim] * 2 + [group * spec.linear_value_head_dim] * 2,
        "in_proj_ba": [group] * 2,
    }
    stack = {name: shard(keys, sum(own)) for name, own in sizes.items()}
    projection = weights.linear(prefix, stack, parts.hidden, False)
    for name, own in sizes.items():
        weights.arrange(f"{prefix}.{name}.weight", _by_kind(shard(keys).size, *own))
    return projection


class GatedDelta:
    token_bytes = 0

    def __init__(self, spec: DeltaSpec, parts: ModelParts, layer: str) -> None:
        weights, shard, prefix = parts.weights, parts.parallel.shard, f"{layer}.linear_attn"
        heads = shard(spec.linear_num_value_heads)
        keys = shard(spec.linear_num_key_heads, spec.linear_key_head_dim)
        values = shard(spec.linear_num_value_heads, spec.linear_value_head_dim)
        channels = end_to_end(keys, keys, values)
        self._kernels = parts.kernels
        self._eps = parts.network.rms_norm_eps
        self._gates = slice(channels.size, channels.size + values.size)
        self._inputs = _inputs(spec, parts, prefix, channels)

        taps, width = weights.derived(CONVOLUTION_TAPS, channels.size), spec.linear_conv_kernel_dim
        weights.source(
            f"{prefix}.conv1d.weight",
            *(channels, whole(1), whole(width)),
            derive=lambda stored: taps[-width:].copy_(stored[:, 0].T),
        )
        self._rule = DeltaRule(
            shard(spec.linear_num_key_heads).size,
            spec.linear_key_head_dim,
            heads.size,
            spec.linear_value_head_dim,
            taps,
            weights.floats(f"{prefix}.A_log", heads),
            weights.floats(f"{prefix}.dt_bias", heads),
        )
        self._norm = weights.vector(f"{prefix}.norm.weight", spec.linear_value_head_dim)
        self._output = weights.linear(prefix, {"out_proj": parts.hidden}, values, False)
        self.side_row_bytes = self._rule.state_bytes(parts.kernels.activation_dtype)

    def new_cache(self, pages: int, side_rows: int) -> StateCache:
        return self._kernels.new_states(max(side_rows, 1), self._rule)

    def forward(self, x: Tensor, cache: StateCache, step: ForwardPass) -> Tensor:
        assert step.batch.runs is not None
        projected = step.project(x, self._inputs)
        mixed = step.kernels.gated_delta(projected, self._rule, cache, step.batch.runs)
        normed = step.norm(mixed.flatten(0, 1), self._norm, self._eps).view(len(x), -1)
        gated = step.gate(normed, projected[:, self._gates], SILU)
        return step.project(gated, self._output, step.may_leave_terms)
