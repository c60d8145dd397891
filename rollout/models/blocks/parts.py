"""What every block is built from."""

from dataclasses import dataclass

from torch import Tensor

from rollout.kernels.interface import Kernels
from rollout.models.blocks.rotary import rotary_table
from rollout.models.shards import Shard, TensorParallel, whole
from rollout.models.weights import LiveWeights
from rollout.protocol.model_spec import DecoderSpec, ModelSpec, Rotary


@dataclass(frozen=True)
class ModelParts:
    model: ModelSpec
    network: DecoderSpec
    kernels: Kernels
    weights: LiveWeights
    parallel: TensorParallel

    @property
    def hidden(self) -> Shard:
        return whole(self.model.hidden_size)

    def norm(self, name: str, size: int, factor: float = 1.0) -> Tensor:
        """An RMSNorm's weight. With an offset or a factor it is float32, or bits would be lost."""
        offset = self.network.norm_offset
        if not offset and factor == 1:
            return self.weights.vector(f"{name}.weight", size)
        return self.weights.floats(f"{name}.weight", whole(size), lambda w: (w + offset) * factor)

    def rope_table(self, rotary: Rotary, head_size: int) -> Tensor:
        rotated = int(head_size * rotary.partial_rotary_factor)
        return rotary_table(rotary, rotated, self.model.context_length, self.kernels.device)
