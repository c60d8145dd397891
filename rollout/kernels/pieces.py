"""Cut a step's tokens into the pieces that the delta rule's kernels take.

A run is the tokens of one sequence. A piece is the part of a run that lies in one chunk, and it
also ends where a state is written. Chunks lie at multiples of DELTA_CHUNK in the sequence, so no
split of a prompt moves them. The cut is made once on the host, for all layers.
"""

import numpy as np
import torch
from numpy import ndarray

from rollout.kernels.interface import DELTA_CHUNK, StateRuns
from rollout.runtime import cuda


def cut_into_pieces(
    starts: ndarray,  # [runs + 1], where each run's tokens begin
    positions: ndarray,  # [runs], of each run's first token in its sequence
    reads: ndarray,  # [runs], the row that it starts from, or -1 for zeros
    writes: ndarray,  # [tokens], the row that gets the state after this token, or -1
    device: torch.device,
    size: int = 0,
) -> StateRuns:
    """A graph has `size` runs and as many pieces, of which the spare ones are empty."""
    run_of = np.repeat(np.arange(len(reads)), np.diff(starts))
    earlier = np.arange(len(writes)) - starts[run_of]
    slots = (positions[run_of] + earlier) % DELTA_CHUNK
    is_first = (slots == 0) | (earlier == 0)
    is_first[1:] |= writes[:-1] >= 0
    firsts = np.flatnonzero(is_first)
    ends = np.append(firsts[1:], len(writes))
    columns = (firsts, ends - firsts, slots[firsts], earlier[firsts])
    pieces = np.zeros((size or len(firsts), 5), np.int64)
    pieces[: len(firsts)] = np.stack([*columns, reads[run_of[firsts]]], 1)
    targets = np.full(len(pieces), -1)
    targets[: len(firsts)] = writes[ends - 1]
    first_pieces = np.full((size or len(reads)) + 1, len(firsts))
    first_pieces[: len(starts)] = firsts.searchsorted(starts)
    uploaded = cuda.upload_all([first_pieces, pieces.ravel(), targets], device)
    return StateRuns(uploaded[0], uploaded[1].view(pieces.shape), uploaded[2])
