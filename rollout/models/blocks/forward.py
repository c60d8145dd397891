"""What all layers of one forward pass have in common."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from rollout.kernels.interface import Adapt, ForwardBatch, Kernels, LoraBatch, Projection
from rollout.models.shards import TensorParallel
from rollout.protocol.model_spec import Activation

_SIGMOID = Activation("sigmoid")


@dataclass(slots=True)
class ForwardPass:
    kernels: Kernels
    parallel: TensorParallel
    batch: ForwardBatch
    lora: LoraBatch | None
    may_leave_terms: bool  # a block may return a split-K GEMM's terms: not before a sum over ranks
    # With images, each RoPE feature of a token has a position of its own: [tokens, rotated]
    rope_positions: Tensor | None = None
    layer: int = 0  # the index of the one that is running
    routes: dict[int, Tensor] = field(default_factory=dict)  # by layer: each token's experts

    def all_reduce(self, x: Tensor) -> Tensor:
        return self.parallel.all_reduce(x, self.kernels.add_terms)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The RMSNorm of [rows, width], or of its terms."""
        zeros = x.new_zeros(x.shape[-2:], dtype=self.kernels.activation_dtype)
        return self.kernels.add_norm(x.contiguous(), zeros, weight, eps)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation = _SIGMOID) -> Tensor:
        """`x * activation(gates)`, by our kernel: on a CPU, torch's bits depend on the batch."""
        return self.kernels.activate(torch.cat([gates.expand_as(x), x], 1), activation)

    def adapters(self, x: Tensor, projection: Projection) -> Adapt | None:
        """None if no adapter of this step has the projection."""
        if (lora := self.lora) is None or not lora.ranks[projection.index]:
            return None
        return lambda out: self.kernels.add_lora(out, x, lora, projection.index)

    def project(self, x: Tensor, projection: Projection, as_terms: bool = False) -> Tensor:
        adapt = self.adapters(x, projection)
        out = self.kernels.linear(x, projection.matrix, projection.bias, as_terms and not adapt)
        if adapt:
            adapt(out)
        return out
