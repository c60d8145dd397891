"""The feed-forward blocks: a gated MLP, and a mixture of such MLPs as experts.

Each rank has a shard of every MLP's intermediate size, and returns a partial sum.
"""

from torch import Tensor

from rollout.kernels.interface import ExpertWeights
from rollout.models.blocks.forward import ForwardPass
from rollout.models.shards import Shard, TensorParallel, whole
from rollout.models.weights import LiveWeights
from rollout.protocol.model_spec import DenseSpec, ExpertsSpec


class Dense:
    def __init__(
        self,
        spec: DenseSpec,
        hidden: Shard,
        weights: LiveWeights,
        parallel: TensorParallel,
        prefix: str,
    ) -> None:
        inner = parallel.shard(spec.intermediate_size)
        gate_up = {"gate_proj": inner, "up_proj": inner}
        self.gate_up = weights.linear(prefix, gate_up, hidden, spec.bias)
        self.down = weights.linear(prefix, {"down_proj": hidden}, inner, spec.bias)

    def forward(self, x: Tensor, layer: int, step: ForwardPass) -> Tensor:
        if step.is_adapted(self.gate_up):  # the adapter's term comes before the activation
            x = step.kernels.gated_silu(step.project(x, self.gate_up))
        else:
            x = step.kernels.gated_linear(x, self.gate_up.matrix, self.gate_up.bias)
        return step.project(x, self.down, step.may_leave_terms)


class Experts:
    def __init__(
        self,
        spec: ExpertsSpec,
        hidden: Shard,
        weights: LiveWeights,
        parallel: TensorParallel,
        prefix: str,
    ) -> None:
        self._spec = spec
        inner = parallel.shard(spec.intermediate_size)
        names = [f"{prefix}.experts.{expert}" for expert in range(spec.count)]
        self._router = weights.matrix({f"{prefix}.gate.weight": whole(spec.count)}, hidden)
        gate_up = [
            {f"{name}.gate_proj.weight": inner, f"{name}.up_proj.weight": inner} for name in names
        ]
        down = [{f"{name}.down_proj.weight": hidden} for name in names]
        self._weights = ExpertWeights(
            spec.count, inner.size, weights.grouped(gate_up, hidden), weights.grouped(down, inner)
        )

    def forward(self, x: Tensor, layer: int, step: ForwardPass) -> Tensor:
        routing = step.kernels.route(x, self._router, self._spec.per_token, self._spec.normalises)
        step.routes[layer] = routing.experts
        return step.kernels.mix_experts(x, self._weights, routing, step.may_leave_terms)
