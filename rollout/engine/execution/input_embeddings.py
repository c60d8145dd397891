"""Gather what takes the place of a step's token embeddings: images' features, and given rows."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rollout.engine.scheduling.plan import Chunk
from rollout.models.interface import InputEmbeddings
from rollout.protocol.messages import Image
from rollout.runtime.cuda import upload

if TYPE_CHECKING:
    from rollout.models.vision import Vision  # importing it takes seconds


def _grid_positions(images: list[Image], positions: np.ndarray) -> np.ndarray:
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


def _replacements(
    chunk: Chunk, width: int, device: torch.device, vision: "Vision | None"
) -> list[tuple[np.ndarray, Tensor]]:
    """Return offsets within the chunk, and the embeddings that go there."""
    found = []
    if chunk.embeddings:
        rows = np.frombuffer(chunk.embeddings, "<f4").reshape(-1, 1, width).copy()
        found.append((np.arange(len(rows)), upload(rows, np.float32, device)))
    for image in chunk.images or ():
        if vision and image.positions[-1] >= chunk.start:
            offsets = np.array(image.positions) - chunk.start
            if len(own := np.flatnonzero((offsets >= 0) & (offsets < len(chunk.tokens)))):
                found.append((offsets[own], vision.features(image.data)[own[0] : own[-1] + 1]))
    return found


def gather_inputs(
    plan: list[Chunk], width: int, device: torch.device, vision: "Vision | None"
) -> InputEmbeddings | None:
    if not any([chunk.embeddings or chunk.images for chunk in plan]):
        return None
    inputs = InputEmbeddings([], None)
    first_row = 0
    for chunk in plan:
        for offsets, rows in _replacements(chunk, width, device, vision):
            inputs.replacements.append((upload(first_row + offsets, np.int64, device), rows))
        first_row += len(chunk.tokens)
    if any(image.columns for chunk in plan for image in chunk.images or ()):
        grids = [
            _grid_positions(
                chunk.images or [], chunk.start - chunk.rope_shift + np.arange(len(chunk.tokens))
            )
            for chunk in plan
        ]
        inputs.positions = upload(np.concatenate(grids, 1), np.int64, device)
    return inputs
