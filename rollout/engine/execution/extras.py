"""Inputs that take the place of some tokens' embeddings: given embeddings, and pictures."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rollout.engine.scheduling.plan import Chunk
from rollout.protocol.messages import Picture
from rollout.runtime import cuda

if TYPE_CHECKING:
    from rollout.models.vision import Vision


@dataclass
class Extras:
    replaced: list[tuple[Tensor, Tensor]] = field(
        default_factory=list
    )  # rows, and their embeddings
    positions: Tensor | None = None  # [3, tokens]: time, height and width, for Qwen's pictures

    def embed(self, x: Tensor) -> Tensor:
        for rows, values in self.replaced:
            x = x.index_copy(0, rows, values.to(x.dtype))
        return x


def _grid_positions(pictures: list[Picture], places: np.ndarray) -> np.ndarray:
    """A picture's tokens lie on a grid, and the text after it goes on from its longer side."""
    positions, saved = np.tile(places, (3, 1)), 0
    for picture in (each for each in pictures if each.columns):
        first, count = picture.places[0], len(picture.places)
        inside = (places >= first) & (places < first + count)
        rows, columns = np.divmod(places[inside] - first, picture.columns)
        positions[:, inside] = first - saved + np.stack([rows * 0, rows, columns])
        saved += count - max(picture.columns, count // picture.columns)
        positions[:, places >= first + count] = places[places >= first + count] - saved
    return positions


def gather_extras(
    plan: list[Chunk], device: torch.device, vision: "Vision | None"
) -> Extras | None:
    if not any(c.special and (c.special.embeds or c.special.pictures) for c in plan):
        return None
    extras = Extras()
    positions = []
    start = 0
    has_grid = any(p.columns for chunk in plan if chunk.special for p in chunk.special.pictures)
    for chunk in plan:
        count, special = len(chunk.tokens), chunk.special
        rows, start = np.arange(start, start + count), start + count
        if has_grid:
            positions.append(
                _grid_positions(special.pictures if special else [], chunk.start + np.arange(count))
            )
        if special is None:
            continue
        if special.embeds:
            values = np.frombuffer(special.embeds, "<f4").reshape(special.embedded, -1).copy()
            extras.replaced.append(
                (
                    cuda.upload(rows[: len(values)], np.int64, device),
                    cuda.upload(values, np.float32, device),
                )
            )
        for picture in (each for each in special.pictures if each.places[-1] >= chunk.start):
            places = np.array(picture.places) - chunk.start
            if vision and len(own := np.flatnonzero((places >= 0) & (places < count))):
                features = vision.features(picture.data)[own[0] : own[-1] + 1]
                extras.replaced.append((cuda.upload(rows[places[own]], np.int64, device), features))
    if has_grid:
        extras.positions = cuda.upload(np.concatenate(positions, 1), np.int64, device)
    return extras
