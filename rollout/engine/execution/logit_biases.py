"""The logit biases of running sequences. Each is uploaded once, and equal ones share tensors."""

from collections import defaultdict
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from rollout.engine.scheduling.plan import SlotBias
from rollout.runtime.cuda import upload


class _UploadedBias:
    def __init__(self, packed: bytes, device: torch.device) -> None:
        ids, values = np.frombuffer(packed, np.int32).reshape(2, -1).copy()
        self.ids = upload(ids, np.int64, device)
        self.values = upload(values.view(np.float32), np.float32, device)


class LogitBiases:
    def __init__(self) -> None:
        self._by_slot: dict[int, _UploadedBias] = {}  # each stays until its slot gets another
        self._by_content = WeakValueDictionary[bytes, _UploadedBias]()

    def apply(self, logits: Tensor, biases: dict[int, SlotBias]) -> None:
        """`biases` are by row. Each distinct one takes one operation."""
        rows_of = defaultdict[_UploadedBias, list[int]](list)
        for row, bias in biases.items():
            if packed := bias.packed:
                uploaded = self._by_content.get(packed) or _UploadedBias(packed, logits.device)
                self._by_slot[bias.slot] = self._by_content[packed] = uploaded
            rows_of[self._by_slot[bias.slot]].append(row)
        for own, rows in rows_of.items():
            starts = upload(rows, np.int64, logits.device)[:, None] * logits.shape[1]
            logits.view(-1).scatter_add_(
                0, (starts + own.ids).flatten(), own.values.repeat(len(rows))
            )
