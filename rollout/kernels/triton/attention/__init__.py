"""Paged attention, whose order of additions depends on a key's position alone.

A context is cut into splits at fixed positions. Each split is an online softmax of its own over
blocks of keys, and the splits are folded from left to right. `decode.py` gives every split a
program, which fills a GPU even with one sequence, and `prefill.py` takes them one after the other.
Both use the steps in `softmax.py`, so a token has the same bits whichever computes it, and
whatever else shares its tile.
"""

from torch import Tensor

from rollout.kernels.triton import tiles
from rollout.kernels.triton.attention import decode, prefill
from rollout.kernels.triton.attention.softmax import Problem


def attend(problem: Problem, is_exact: bool) -> Tensor:
    tilings = tiles.for_attention(problem.padded_size * problem.queries.element_size())
    if problem.batch.decodes:
        decode.attend(problem, tilings.decode)
    if problem.batch.decodes < len(problem.queries):
        prefill.attend(problem, tilings.exact_prefill if is_exact else tilings.prefill, is_exact)
    return problem.out
