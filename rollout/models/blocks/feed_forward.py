"""The feed-forward blocks: a gated MLP, and a mixture of such MLPs as experts.

Each rank has a shard of every MLP's intermediate size, and returns a partial sum.
"""

import torch
from torch import Tensor

from rollout.kernels.interface import ExpertWeights, RouterWeights
from rollout.models.blocks.forward import ForwardPass
from rollout.models.blocks.parts import ModelParts
from rollout.models.names import ROUTER_BIAS
from rollout.models.shards import whole
from rollout.protocol.model_spec import SILU, DenseSpec, ExpertsSpec


class Dense:
    def __init__(self, spec: DenseSpec, parts: ModelParts, prefix: str) -> None:
        inner = parts.parallel.shard(spec.intermediate_size)
        gate_up = {"gate_proj": inner, "up_proj": inner}
        self.gate_up = parts.weights.linear(prefix, gate_up, parts.hidden, spec.bias)
        self.down = parts.weights.linear(prefix, {"down_proj": parts.hidden}, inner, spec.bias)
        self._activation = spec.activation
        self.is_plain = spec.activation == SILU

    def apply(self, x: Tensor, step: ForwardPass, as_terms: bool = False) -> Tensor:
        if self.is_plain:
            adapt = step.adapters(x, self.gate_up)
            x = step.kernels.gated_linear(x, self.gate_up.matrix, self.gate_up.bias, adapt)
        else:
            x = step.kernels.activate(step.project(x, self.gate_up), self._activation)
        return step.project(x, self.down, as_terms)

    def forward(self, x: Tensor, step: ForwardPass) -> Tensor:
        return self.apply(x, step, step.may_leave_terms)


def _plain_experts(spec: ExpertsSpec, parts: ModelParts, prefix: str) -> ExpertWeights:
    inner, hidden = parts.parallel.shard(spec.intermediate_size), parts.hidden
    names = [f"{prefix}.{expert}" for expert in range(spec.count)]
    gate_up = [{f"{x}.gate_proj.weight": inner, f"{x}.up_proj.weight": inner} for x in names]
    down = [{f"{name}.down_proj.weight": hidden} for name in names]
    matrices = parts.weights.grouped(gate_up, hidden), parts.weights.grouped(down, inner)
    return ExpertWeights(spec.count, inner.size, *matrices, spec.activation)


def _biased_experts(spec: ExpertsSpec, parts: ModelParts, prefix: str) -> ExpertWeights:
    """gpt-oss stores [inputs, outputs], and interleaves the gate and up projections."""
    weights, hidden, count = parts.weights, parts.hidden, whole(spec.count)
    inner, both = (parts.parallel.shard(spec.intermediate_size, width) for width in (1, 2))
    gates_first = torch.arange(both.size).view(-1, 2).T.flatten()
    names = [f"{prefix}.{expert}" for expert in range(spec.count)]
    gate_up = weights.grouped([{f"{name}.gate_up_proj": both} for name in names], hidden)
    down = weights.grouped([{f"{name}.down_proj": hidden} for name in names], inner)
    for name in names:
        weights.transpose(f"{name}.gate_up_proj", gates_first)
        weights.transpose(f"{name}.down_proj", torch.arange(hidden.size))

    first, second = (weights.derived(spec.count, shard.size) for shard in (both, hidden))
    weights.source(
        f"{prefix}.gate_up_proj_bias", count, both, derive=lambda b: first.copy_(b[:, gates_first])
    )
    share = float(not inner.start)  # partial sums get their bias once
    weights.source(
        f"{prefix}.down_proj_bias", count, hidden, derive=lambda b: second.copy_(b * share)
    )
    return ExpertWeights(spec.count, inner.size, gate_up, down, spec.activation, (first, second))


class Experts:
    is_plain = False

    def __init__(self, spec: ExpertsSpec, parts: ModelParts, prefix: str) -> None:
        weights, count = parts.weights, whole(spec.count)
        name = f"{prefix}.router" if spec.is_biased else f"{prefix}.gate"
        self._router = RouterWeights(
            spec,
            weights.matrix({f"{name}.weight": count}, parts.hidden),
            weights.vector(f"{name}.bias", spec.count) if spec.is_biased else None,
            weights.floats(f"{name}.{ROUTER_BIAS}", count) if spec.sigmoid else None,
        )
        declare = _biased_experts if spec.is_biased else _plain_experts
        self._weights = declare(spec, parts, f"{prefix}.experts")
        self._shared = self._shared_gate = None
        if shared := spec.shared:
            size = shared.intermediate_size
            self._shared = Dense(DenseSpec(size), parts, f"{prefix}.{shared.name}")
            if shared.is_gated:
                gate = {f"{shared.name}_gate": whole(1)}
                self._shared_gate = weights.linear(prefix, gate, parts.hidden, False)

    def forward(self, x: Tensor, step: ForwardPass) -> Tensor:
        routing = step.kernels.route(x, self._router)
        step.routes[step.layer] = routing.experts
        if self._shared is None:
            return step.kernels.mix_experts(x, self._weights, routing, step.may_leave_terms)
        shared = self._shared.apply(x, step)
        if self._shared_gate:
            shared = step.gate(shared, step.project(x, self._shared_gate))
        return shared.add_(step.kernels.mix_experts(x, self._weights, routing))
