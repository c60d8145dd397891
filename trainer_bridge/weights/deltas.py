"""The weights last pushed, in host memory, and each bucket's difference from them."""

import torch
from torch import Tensor

from rollout.checkpoint.delta import SUFFIX, encode_delta
from rollout.kernels.memory import pinned_zeros
from rollout.runtime import cuda
from trainer_bridge.weights.transports import Bucket


def _layout(tensor: Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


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

    def keep(self, tensors: dict[str, Tensor], model_device: torch.device) -> None:
        for name, tensor in tensors.items():
            if name not in self._tensors or _layout(self._tensors[name]) != _layout(tensor):
                self._tensors[name] = pinned_zeros(tensor.shape, tensor.dtype, model_device)
            self._tensors[name].copy_(tensor, non_blocking=True)
        cuda.fence(model_device)()

    def buckets_for(
        self, tensors: dict[str, Tensor], model_device: torch.device, device: torch.device
    ) -> list[Bucket]:
        """Encode the tensors as deltas where that is smaller, and keep them as the next base.

        They are compared on the model's device. The buckets are on `device`.
        """
        deltas, whole = {}, {}
        for name, tensor in tensors.items():
            delta, changed = None, tensor.numel()
            if (old := self._tensors.get(name)) is not None and _layout(old) == _layout(tensor):
                both = (each.to(model_device, non_blocking=True) for each in (old, tensor))
                delta, changed = encode_delta(*both)
            self._changed += changed
            self._compared += tensor.numel()
            if delta is None:
                whole[name] = tensor
            else:
                deltas[name + SUFFIX] = delta
        self.keep(tensors, model_device)
        return [Bucket.of(each, device) for each in (deltas, whole) if each]
