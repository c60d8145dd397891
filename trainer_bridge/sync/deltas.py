"""The weights last pushed, in host memory, and each bucket's difference from them."""

import torch
from torch import Tensor

from rollout.checkpoint.delta import SUFFIX, encode_delta
from trainer_bridge.sync.transports import PackedBucket


def _packed(tensors: dict[str, Tensor], device: torch.device) -> PackedBucket:
    memory = torch.cat([each.flatten() for each in tensors.values()]).to(device)
    parts = zip(tensors.items(), memory.split([x.numel() for x in tensors.values()]), strict=True)
    return PackedBucket({name: part.view(own.shape) for (name, own), part in parts}, memory)


class DeltaBase:
    def __init__(self) -> None:
        self.checksum: str | None = None  # None while a push changes it, or after one has failed
        self._tensors: dict[str, Tensor] = {}  # by the servers' names
        self._changed = self._compared = 0

    def begin(self) -> None:
        self.checksum = None
        self._changed = self._compared = 0

    @property
    def changed_share(self) -> float | None:
        return self._changed / self._compared if self._compared else None

    def keep(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self._tensors[name] = tensor.to("cpu", copy=True)

    def buckets_for(self, tensors: dict[str, Tensor], device: torch.device) -> list[PackedBucket]:
        """One of deltas and one of whole tensors, if they have any. These become the base."""
        deltas, whole = {}, {}
        for name, tensor in tensors.items():
            new, delta, changed = tensor.cpu(), None, tensor.numel()
            if (old := self._tensors.get(name)) is not None and old.shape == new.shape:
                delta, changed = encode_delta(old, new)
                old.copy_(new)
            else:
                self.keep({name: new})
            self._changed += changed
            self._compared += new.numel()
            if delta is None:
                whole[name] = tensor
            else:
                deltas[name + SUFFIX] = delta
        return [_packed(each, device) for each in (deltas, whole) if each]
