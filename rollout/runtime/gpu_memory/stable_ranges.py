"""Memory that can be given back and taken again at the same addresses, so CUDA graphs outlast it.

On a GPU this is the driver's virtual memory: a range of addresses is reserved once, and physical
memory is mapped into it or not. Nothing may touch it while it is freed.
"""

import ctypes
import mmap
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch
from torch import Tensor

from rollout.runtime.gpu_memory import cuda_driver

_PINNED = _ON_A_DEVICE = 1
_READ_AND_WRITE = 3


class _Properties(ctypes.Structure):
    """CUmemAllocationProp"""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):
    """CUmemAccessDesc"""

    _fields_ = (("location_type", c_int), ("location_id", c_int), ("flags", c_int))


def _give_up(device: torch.device, address: c_uint64, size: c_size_t, mapped: list[bool]) -> None:
    if mapped:
        cuda_driver.call(device, "cuMemUnmap", address, size)
    cuda_driver.call(device, "cuMemAddressFree", address, size)


class GpuRange:
    def __init__(self, size: int, device: torch.device) -> None:
        self._device = device
        self._properties = _Properties(_PINNED, 0, _ON_A_DEVICE, device.index)
        unit, self._address = c_size_t(), c_uint64()
        self._call("cuMemGetAllocationGranularity", byref(unit), byref(self._properties), 0)
        self._size = c_size_t(size + -size % unit.value)
        anywhere = c_size_t(0), c_uint64(0), c_uint64(0)
        self._call("cuMemAddressReserve", byref(self._address), self._size, *anywhere)
        self._mapped: list[bool] = []  # a list, so that the finalizer sees it change
        parts = device, self._address, self._size, self._mapped
        weakref.finalize(self, _give_up, *parts).atexit = False

    def _call(self, name: str, *arguments: object) -> None:
        cuda_driver.call(self._device, name, *arguments)

    def take(self) -> Tensor:
        """Its bytes, which are not set. Raises `torch.OutOfMemoryError` if there is no room."""
        if not self._mapped:
            handle, access = c_uint64(), _Access(_ON_A_DEVICE, self._device.index, _READ_AND_WRITE)
            self._call(
                "cuMemCreate", byref(handle), self._size, byref(self._properties), c_uint64(0)
            )
            try:
                self._call("cuMemMap", self._address, self._size, c_size_t(0), handle, c_uint64(0))
            finally:
                self._call("cuMemRelease", handle)  # the mapping keeps the memory
            self._mapped.append(True)
            self._call("cuMemSetAccess", self._address, self._size, byref(access), c_size_t(1))
        return cuda_driver.as_tensor(self._address, self._size.value, self._device, owner=self)

    def free(self) -> None:
        if self._mapped:
            self._call("cuCtxSynchronize")
            self._call("cuMemUnmap", self._address, self._size)
            self._mapped.clear()


class HostRange:
    """The same in host memory, where the GPU's path is tested."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def take(self) -> Tensor:
        return torch.frombuffer(self._memory, dtype=torch.uint8)

    def free(self) -> None:
        self._memory.madvise(mmap.MADV_DONTNEED)


def stable_range(size: int, device: torch.device) -> GpuRange | HostRange:
    return GpuRange(size, device) if device.type == "cuda" else HostRange(size)
