"""Penalties for all rows at once, from the replies' tokens, which stay on the device.

Each sampled token joins its reply there. So the host sends a reply only at an admission or after
forced tokens, and may plan the next step before it has seen this one's tokens.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.engine.scheduling.plan import SamplingTask
from rollout.kernels.logits import penalised, penalty_factors
from rollout.runtime.cuda import upload, upload_all


@dataclass(slots=True)
class PenalisedRows:
    """All are [penalised rows]."""

    rows: Tensor
    slots: Tensor
    lengths: Tensor  # of the replies, before this step's token


class Histories:
    def __init__(self, device: torch.device) -> None:
        self._tokens = torch.zeros((0, 0), dtype=torch.int32, device=device)  # [slots, longest]

    def _reserve(self, slots: int, length: int) -> None:
        sides = zip((slots, length), self._tokens.shape, strict=True)
        rows, columns = (max(new, 2 * old) - old if new > old else 0 for new, old in sides)
        if rows or columns:
            self._tokens = F.pad(self._tokens, (0, columns, 0, rows))

    def penalise(
        self, logits: Tensor, tasks: list[SamplingTask], positions: list[int]
    ) -> PenalisedRows | None:
        """Change `logits` in place, and return what `append` needs."""
        histories = {row: task.history for row, task in enumerate(tasks) if task.history}
        if not histories:
            return None
        slots = np.array([each.slot for each in histories.values()])
        lengths = np.array([positions[row] - each.start for row, each in histories.items()])
        longest, device = int(lengths.max()), logits.device
        self._reserve(int(slots.max()) + 1, longest + 1)
        for each in histories.values():
            if each.tokens:
                self._tokens[each.slot, : len(each.tokens)] = upload(each.tokens, np.int32, device)
        factors = penalty_factors([tasks[row].params for row in histories], device)
        own = PenalisedRows(*upload_all([np.array(list(histories)), slots, lengths], device))

        # [rows, longest]. A leftover past a reply's end is some token's id, and counts 0 times.
        places = self._tokens[:, :longest][own.slots] + own.rows[:, None] * logits.shape[1]
        is_token = torch.arange(longest, device=device) < own.lengths[:, None]
        flat = logits.view(-1)
        before = flat.take(places)
        # The logits serve as counters, so nothing here has the size of the vocabulary.
        flat.index_fill_(0, places.flatten(), 0)
        counts = flat.scatter_add_(0, places.flatten(), is_token.flatten().float()).take(places)
        flat.scatter_(0, places.flatten(), penalised(before, counts, factors).flatten())
        return own

    def append(self, own: PenalisedRows, sampled: Tensor) -> None:
        places = own.slots * self._tokens.shape[1] + own.lengths
        self._tokens.view(-1).scatter_(0, places, sampled.index_select(0, own.rows).int())
