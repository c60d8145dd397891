"""Give a GPU's memory back while a trainer uses it, and take it again without new graphs.

The first release moves the weights and the KV pool from torch's allocator into stable ranges of
addresses. From then on a release only unmaps those. The weights keep a copy in pinned host memory,
which follows each switch in the background. So a release copies nothing, and a resume that has had
no successful push finds the last whole version there.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from rollout.kernels.memory import pinned_zeros
from rollout.runtime import cuda
from rollout.runtime.gpu_memory.stable_ranges import stable_range

ALIGNMENT = 256  # bytes, as of torch's allocator


class StableTensors:
    """Tensors that lie end to end in one stable range."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self._tensors = tensors
        self._shapes = [tensor.shape for tensor in tensors]
        sizes = (x.nbytes + -x.nbytes % ALIGNMENT for x in tensors)
        *self._starts, self.size = itertools.accumulate(sizes, initial=0)
        self._range = stable_range(self.size, device)
        self.free = self._range.free

    def views_into(self, memory: Tensor) -> list[Tensor]:
        return [
            memory[start : start + shape.numel() * tensor.itemsize].view(tensor.dtype).view(shape)
            for tensor, start, shape in zip(self._tensors, self._starts, self._shapes, strict=True)
        ]

    def point_into(self, memory: Tensor) -> None:
        for tensor, view in zip(self._tensors, self.views_into(memory), strict=True):
            tensor.data = view

    def take(self) -> Tensor:
        """Map the range, and return its bytes, which are not set."""
        self.point_into(memory := self._range.take()[: self.size])
        return memory


class MovableWeights:
    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        """Copies the weights to the host, and leaves them released."""
        self._device = device
        self._stable = StableTensors(tensors, device)
        self.size = self._stable.size
        self._on_host = pinned_zeros((self.size,), torch.uint8, device)
        self._on_device: Tensor | None = None
        self._await_copy: Callable[[], None] = lambda: None
        for view, tensor in zip(self._stable.views_into(self._on_host), tensors, strict=True):
            view.copy_(tensor)
        self._stable.point_into(self._on_host)

    @property
    def is_on_device(self) -> bool:
        return self._on_device is not None

    def release(self) -> None:
        if self.is_on_device:
            self._await_copy()
            self._stable.point_into(self._on_host)
            self._stable.free()
            self._on_device = None

    def restore(self, will_be_overwritten: bool = False) -> None:
        if not self.is_on_device:
            self._on_device = memory = self._stable.take()
            if will_be_overwritten:
                memory.zero_()  # no write reaches the padding
            else:
                memory.copy_(self._on_host, non_blocking=True)

    def note_switch(self) -> None:
        if self._on_device is not None:
            self._await_copy = cuda.copy_in_background(self._on_host, self._on_device)
