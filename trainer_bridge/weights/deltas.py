"""The weights last pushed, in host memory, and each bucket's difference from them."""

import torch
from torch import Tensor

from rollout.checkpoint.delta import SUFFIX, encode_delta
from trainer_bridge.weights.transports import Bucket


class DeltaBase:
    def __init__(self) -> None:
        self._checksum: str | None = None  # None during a push, and after one that has failed
        self._tensors: dict[str, Tensor] = {}  # by the servers' names
        self._changed = self._compared = 0

    def begin(self) -> str | None:
        """Start a push, and return the checksum of the weights that deltas can build on."""
        checksum, self._checksum = self._checksum, None
        self._changed = self._compared = 0
        return checksum

    def committed(self, checksum: str) -> float | None:
        """End a push, and return the share of the elements that it changed."""
        self._checksum = checksum
        return self._changed / self._compared if self._compared else None

    def keep(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self._tensors[name] = tensor.to("cpu", copy=True)

    def buckets_for(self, tensors: dict[str, Tensor], device: torch.device) -> list[Bucket]:
        """Encode the tensors as deltas where that is smaller, and keep them as the next base."""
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
        return [Bucket.of(each, device) for each in (deltas, whole) if each]
