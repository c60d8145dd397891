"""Turn a plan into the index tensors that the kernels read."""

import numpy as np
import torch
from torch import Tensor

from rollout.constants import PAGE_SIZE
from rollout.engine import cuda
from rollout.engine.plan import Chunk
from rollout.kernels.interface import Batch


def build_batch(
    plan: list[Chunk], scratch_page: int, device: torch.device, last_draws: Tensor | None = None
) -> Batch:
    """Keys and values that a shared page holds already are written to `scratch_page` instead."""
    lengths = np.array([len(chunk.tokens) for chunk in plan])
    starts = np.concatenate([[0], lengths.cumsum()])
    owners = np.repeat(np.arange(len(plan)), lengths)  # [tokens], each token's chunk
    offsets = np.array([chunk.start for chunk in plan]) - starts[:-1]
    positions = np.arange(starts[-1]) + offsets[owners]

    page_table = np.zeros((len(plan), max(len(chunk.pages) for chunk in plan)), np.int64)
    for row, chunk in zip(page_table, plan, strict=True):
        row[: len(chunk.pages)] = chunk.pages
    is_shared = positions < np.array([chunk.shared for chunk in plan])[owners]
    pages = np.where(is_shared, scratch_page, page_table[owners, positions // PAGE_SIZE])

    tokens = np.array([token for chunk in plan for token in chunk.tokens])
    arrays = (tokens, positions, pages * PAGE_SIZE + positions % PAGE_SIZE, starts, page_table)
    batch = Batch(*(cuda.upload(array, np.int64, device) for array in arrays))
    if last_draws is not None and tokens.min() < 0:
        drawn = last_draws.index_select(0, (~batch.tokens).clamp(min=0))
        batch.tokens = torch.where(batch.tokens < 0, drawn, batch.tokens)
    return batch
