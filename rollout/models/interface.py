"""What the engine asks of a model. `decoder.py` and `transformers_backend.py` implement it."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from rollout.kernels.interface import ForwardBatch, Kernels, LoraBatch
from rollout.models.shards import TensorParallel
from rollout.models.weights import LiveWeights
from rollout.protocol.messages import Image
from rollout.protocol.model_spec import ModelSpec


@dataclass(slots=True)
class InputEmbeddings:
    """What takes the place of some tokens' embeddings: an image's features, or a caller's own."""

    # Rows of the batch, and their [rows, depth, hidden] values. The first are the embeddings.
    # Qwen3-VL has more, which are added to the results of the first layers.
    replacements: list[tuple[Tensor, Tensor]]
    positions: Tensor | None  # [3, tokens]: time, height and width, where images lie on a grid

    def replace_rows(self, x: Tensor) -> Tensor:
        for rows, values in self.replacements:
            x = x.index_copy(0, rows, values[:, 0].to(x.dtype))
        return x

    def add_after_layer(self, layer: int, residual: Tensor) -> None:
        for rows, values in self.replacements:
            if layer + 1 < values.shape[1]:
                residual.index_add_(0, rows, values[:, layer + 1].to(residual.dtype))


def grid_positions(images: list[Image], positions: np.ndarray) -> np.ndarray:
    """[3, positions]: time, height and width.

    An image's tokens lie on a grid, and the text after it goes on from the grid's longer side.
    """
    grid = np.tile(positions, (3, 1))
    saved = 0  # positions that the images so far have not used
    for image in (each for each in images if each.columns):
        first = image.positions[0]
        count = len(image.positions)
        is_inside = (positions >= first) & (positions < first + count)
        rows, columns = np.divmod(positions[is_inside] - first, image.columns)
        grid[:, is_inside] = first - saved + np.stack([rows * 0, rows, columns])
        saved += image.positions_saved
        is_after = positions >= first + count
        grid[:, is_after] = positions[is_after] - saved
    return grid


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

    @property
    def side_row_bytes(self) -> int:
        """Of one recurrent state, or of a page of the windowed layers, which tokens count too."""

    def new_caches(self, pages: int, side_rows: int = 0) -> list[Any]:
        """Each layer's. Without `side_rows`, windowed layers have `pages` as the others do."""

    def forward(
        self,
        batch: ForwardBatch,
        caches: list[Any],
        inputs: InputEmbeddings | None = None,
        lora: LoraBatch | None = None,
    ) -> Tensor:
        """Store the batch's keys and values, and return its final hidden states."""

    def logits(self, hidden: Tensor) -> Tensor: ...

    def pool(self, hidden: Tensor) -> Tensor:
        """A classifier's scores. Any other model returns the hidden states as they are."""
