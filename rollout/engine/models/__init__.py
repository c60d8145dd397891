"""Model architectures: our own decoder, and an adapter over transformers for the rest."""

from typing import Protocol

from torch import Tensor

from rollout.engine.models.extras import Extras
from rollout.engine.parallel import Ranks
from rollout.engine.weights.live import LiveWeights
from rollout.kernels.interface import Batch, Kernels, LayerCache, LoraBatch
from rollout.model_spec import ModelSpec


class Model(Protocol):
    spec: ModelSpec
    kernels: Kernels
    ranks: Ranks
    weights: LiveWeights
    routes: Tensor | None  # [KV indices, layers, experts per token], kept beside the KV

    @property
    def cache_bytes_per_token(self) -> int: ...
    def new_caches(self, pages: int) -> list[LayerCache]: ...
    def forward(
        self,
        batch: Batch,
        caches: list[LayerCache],
        extras: Extras | None = None,
        lora: LoraBatch | None = None,
    ) -> Tensor: ...
    def logits(self, hidden: Tensor) -> Tensor: ...
    def pool(self, hidden: Tensor) -> Tensor: ...
