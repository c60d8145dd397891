"""What the engine asks of a model. `decoder.py` and `transformers_backend.py` implement it."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from rollout.kernels.interface import ForwardBatch, Kernels, LayerCache, LoraBatch
from rollout.models.shards import TensorParallel
from rollout.models.weights import LiveWeights
from rollout.protocol.model_spec import ModelSpec


@dataclass(slots=True)
class InputEmbeddings:
    """What takes the place of some tokens' embeddings: an image's features, or a caller's own."""

    replacements: list[tuple[Tensor, Tensor]]  # rows of the batch, and their [rows, hidden] values
    positions: Tensor | None  # [3, tokens]: time, height and width, where images lie on a grid

    def replace_rows(self, x: Tensor) -> Tensor:
        for rows, values in self.replacements:
            x = x.index_copy(0, rows, values.to(x.dtype))
        return x


class Model(Protocol):
    spec: ModelSpec
    kernels: Kernels
    parallel: TensorParallel
    weights: LiveWeights
    routes: Tensor | None  # [KV indices, layers, experts per token]: they are cached with the KV

    def untie(self, name: str) -> None:
        """Give a name in `weights.tied` a parameter of its own, before any weights are loaded."""

    @property
    def cache_bytes_per_token(self) -> int: ...

    def new_caches(self, pages: int) -> list[LayerCache]: ...

    def forward(
        self,
        batch: ForwardBatch,
        caches: list[LayerCache],
        inputs: InputEmbeddings | None = None,
        lora: LoraBatch | None = None,
    ) -> Tensor:
        """Store the batch's keys and values, and return its final hidden states."""

    def logits(self, hidden: Tensor) -> Tensor: ...

    def pool(self, hidden: Tensor) -> Tensor:
        """A classifier's scores. Any other model returns the hidden states as they are."""
