"""Model architectures: our own decoder, and an adapter over transformers for the rest."""

from typing import Protocol

from torch import Tensor

from rollout.engine.execution.extras import Extras
from rollout.kernels.interface import Batch, Kernels, LayerCache, LoraBatch
from rollout.models.shards import Ranks
from rollout.models.spec import ModelSpec
from rollout.models.weights import LiveWeights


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
