"""Gather what takes the place of a step's token embeddings: images' features, and given rows."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rollout.engine.scheduling.plan import Chunk
from rollout.models.interface import InputEmbeddings, grid_positions
from rollout.runtime.cuda import upload

if TYPE_CHECKING:
    from rollout.models.vision import Vision  # importing it takes seconds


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
            grid_positions(
                chunk.images or [], chunk.start - chunk.rope_shift + np.arange(len(chunk.tokens))
            )
            for chunk in plan
        ]
        inputs.positions = upload(np.concatenate(grids, 1), np.int64, device)
    return inputs
