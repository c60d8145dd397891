"""What all layers of one forward pass have in common."""

from dataclasses import dataclass, field

from torch import Tensor

from rollout.kernels.interface import ForwardBatch, Kernels, LoraBatch, Projection
from rollout.models.shards import TensorParallel


@dataclass(slots=True)
class ForwardPass:
    kernels: Kernels
    parallel: TensorParallel
    batch: ForwardBatch
    lora: LoraBatch | None
    routes: dict[int, Tensor] = field(default_factory=dict)  # by layer: each token's experts

    @property
    def may_leave_terms(self) -> bool:
        """Whether a block's result may stay a sum of terms. An all-reduce needs it whole."""
        return self.parallel.size == 1

    def is_adapted(self, projection: Projection) -> bool:
        return self.lora is not None and self.lora.ranks[projection.index] > 0

    def project(self, x: Tensor, projection: Projection, as_terms: bool = False) -> Tensor:
        if self.lora is None or not self.is_adapted(projection):
            return self.kernels.linear(x, projection.matrix, projection.bias, as_terms)
        out = self.kernels.linear(x, projection.matrix, projection.bias)
        self.kernels.add_lora(out, x, self.lora, projection.index)
        return out
