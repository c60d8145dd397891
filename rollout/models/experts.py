"""The mixture of experts of Qwen3-MoE and Mixtral. Each rank has a part of every expert."""

from torch import Tensor

from rollout.kernels.interface import ExpertWeights, Kernels
from rollout.models.shards import Ranks, whole
from rollout.models.spec import ExpertSpec
from rollout.models.weights import LiveWeights


class Experts:
    def __init__(
        self, spec: ExpertSpec, hidden_size: int, weights: LiveWeights, ranks: Ranks, prefix: str
    ) -> None:
        self._spec = spec
        hidden, inner = whole(hidden_size), ranks.part(spec.intermediate_size)
        names = [f"{prefix}.experts.{expert}" for expert in range(spec.count)]
        self._router = weights.matrix({f"{prefix}.gate.weight": whole(spec.count)}, hidden)
        gate_up = [
            {f"{name}.gate_proj.weight": inner, f"{name}.up_proj.weight": inner} for name in names
        ]
        down = [{f"{name}.down_proj.weight": hidden} for name in names]
        self._weights = ExpertWeights(
            spec.count, inner.size, weights.grouped(gate_up, hidden), weights.grouped(down, inner)
        )

    def forward(self, kernels: Kernels, x: Tensor, as_terms: bool) -> tuple[Tensor, Tensor]:
        """This rank's partial sums, and each token's experts, the best first."""
        routing = kernels.route(x, self._router, self._spec.per_token, self._spec.normalises)
        return kernels.mix_experts(x, self._weights, routing, as_terms), routing.experts
