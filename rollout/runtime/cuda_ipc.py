"""GPU memory that another process can map, through the CUDA driver.

torch's own sharing is not used: it exposes a whole block of its allocator, and keeps reference
counts in files that outlive a killed process.
"""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_uint64

import torch
from torch import Tensor

from rollout.runtime.gpu_memory.cuda_driver import as_tensor, call

_LAZY_PEER_ACCESS = 1  # the only flag that opening a handle takes


class _Handle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


class _Allocation:
    """It is freed with this object."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.address = c_uint64()
        call(device, "cuMemAlloc_v2", byref(self.address), c_size_t(size))
        weakref.finalize(self, call, device, "cuMemFree_v2", self.address).atexit = False


def gpu_uuid(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def allocate_shared(size: int, device: torch.device) -> tuple[Tensor, bytes]:
    """So many bytes, which are freed with the tensor, and the handle that `mapped` takes."""
    allocation, handle = _Allocation(size, device), _Handle()
    call(device, "cuIpcGetMemHandle", byref(handle), allocation.address)
    return as_tensor(allocation.address, size, device, allocation), bytes(handle)


@contextlib.contextmanager
def mapped(handle: bytes, device: torch.device) -> Iterator[Tensor]:
    """Another process's bytes. No view of them may be used after the block."""
    address, size, opaque = c_uint64(), c_size_t(), _Handle.from_buffer_copy(handle)
    call(device, "cuIpcOpenMemHandle_v2", byref(address), opaque, _LAZY_PEER_ACCESS)
    try:
        call(device, "cuMemGetAddressRange_v2", None, byref(size), address)
        yield as_tensor(address, size.value, device)
    finally:
        torch.cuda.current_stream(device).synchronize()
        call(device, "cuIpcCloseMemHandle", address)
