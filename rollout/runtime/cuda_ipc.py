"""GPU memory that another process can map, through the CUDA driver.

torch's own sharing is not used: it exposes a whole block of its allocator, and keeps reference
counts in files that outlive a killed process.
"""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_uint64, c_void_p

import torch
from torch import Tensor

_LAZY_PEER_ACCESS = 1  # the only flag that opening a handle takes


class _Handle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


class _Allocation:
    """torch keeps this object alive for as long as any tensor views it."""

    def __init__(self, address: c_uint64, size: int) -> None:
        data = (address.value, False)
        self.__cuda_array_interface__ = dict(shape=(size,), typestr="|u1", data=data, version=2)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(name: str, *arguments: object) -> None:
    if code := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(code, byref(text))
        raise OSError(f"{name} failed: {(text.value or b'%d' % code).decode()}")


@functools.cache
def _context(index: int) -> c_void_p:
    """The one that torch uses."""
    torch.cuda.init()
    device, context = ctypes.c_int(), c_void_p()
    _check("cuDeviceGet", byref(device), index)
    _check("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


def _call(device: torch.device, name: str, *arguments: object) -> None:
    _check("cuCtxPushCurrent_v2", _context(device.index))
    try:
        _check(name, *arguments)
    finally:
        _check("cuCtxPopCurrent_v2", byref(c_void_p()))


def gpu_uuid(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def allocate_shared(size: int, device: torch.device) -> tuple[Tensor, bytes]:
    """So many bytes, which are freed with the tensor, and the handle that `mapped` takes."""
    address, handle = c_uint64(), _Handle()
    _call(device, "cuMemAlloc_v2", byref(address), c_size_t(size))
    allocation = _Allocation(address, size)
    weakref.finalize(allocation, _call, device, "cuMemFree_v2", address).atexit = False
    _call(device, "cuIpcGetMemHandle", byref(handle), address)
    return torch.as_tensor(allocation, device=device), bytes(handle)


@contextlib.contextmanager
def mapped(handle: bytes, device: torch.device) -> Iterator[Tensor]:
    """Another process's bytes. No view of them may be used after the block."""
    address, size, opaque = c_uint64(), c_size_t(), _Handle.from_buffer_copy(handle)
    _call(device, "cuIpcOpenMemHandle_v2", byref(address), opaque, _LAZY_PEER_ACCESS)
    try:
        _call(device, "cuMemGetAddressRange_v2", None, byref(size), address)
        yield torch.as_tensor(_Allocation(address, size.value), device=device)
    finally:
        torch.cuda.current_stream(device).synchronize()
        _call(device, "cuIpcCloseMemHandle", address)
