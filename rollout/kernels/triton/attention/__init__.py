"""Paged attention, whose order of additions depends on a key's position alone.

A context is cut into splits at fixed positions. Each split is an online softmax of its own over
blocks of keys, and the splits are folded from left to right. `decode.py` gives every split a
program, which fills a GPU even with one sequence, and `prefill.py` takes them one after the other.
Both use the steps in `softmax.py`, so a token has the same bits whichever computes it, and
whatever else shares its tile.
"""

import torch
from torch import Tensor

from rollout.kernels.interface import ForwardBatch, LayerCache
from rollout.kernels.triton import tiles
from rollout.kernels.triton.attention import decode, prefill
from rollout.kernels.triton.attention.softmax import Problem


def attend(
    queries: Tensor,
    cache: LayerCache,
    batch: ForwardBatch,
    window: int,
    softcap: float,
    is_exact: bool,
) -> Tensor:
    out = torch.empty_like(queries)
    problem = Problem(queries, cache, batch, window, softcap, out)
    tilings = tiles.for_attention(problem.padded_size * queries.element_size())
    if batch.decodes:
        decode.attend(problem, tilings.decode)
    if batch.decodes < len(queries):
        prefill.attend(problem, tilings.exact_prefill if is_exact else tilings.prefill, is_exact)
    return out
