"""The mixture of experts of Qwen3-MoE and Mixtral. Each rank has a part of every expert."""

import torch
from torch import Tensor

from rollout.engine.parallel import Ranks, whole
from rollout.engine.weights.live import LiveWeights
from rollout.kernels.interface import Kernels
from rollout.model_spec import ExpertSpec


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
        self._gate_up = weights.grouped(gate_up, hidden)
        self._down = weights.grouped(
            [{f"{name}.down_proj.weight": hidden} for name in names], inner
        )
        self._inner_size = inner.size

    def forward(self, kernels: Kernels, x: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's partial sums, and each token's experts, the best first."""
        spec, (tokens, hidden) = self._spec, x.shape
        ones = x.new_ones(tokens, dtype=torch.float32)
        ranked = kernels.log_softmax(kernels.logits(x, self._router), ones).sort(
            dim=1, descending=True, stable=True
        )
        best, chosen = (each[:, : spec.per_token].contiguous() for each in ranked)
        shares = (
            (kernels.log_softmax(best, ones) if spec.normalises else best).double().exp().float()
        )

        # Each expert's tokens side by side, without reading a count back to the host.
        experts, order = chosen.flatten().sort(stable=True)
        starts = torch.searchsorted(experts, torch.arange(spec.count + 1, device=x.device))
        y = kernels.grouped_linear(
            x.index_select(0, order // spec.per_token), self._gate_up, starts, 2 * self._inner_size
        )
        y = kernels.grouped_linear(kernels.gated_silu(y), self._down, starts, hidden)
        y = (
            torch.empty_like(y).index_copy_(0, order, y).view(tokens, -1, hidden)
            * shares[..., None]
        )
        first, *rest = y.unbind(1)  # added one by one, so that the order never varies
        return sum(rest, first).to(x.dtype).contiguous(), chosen
