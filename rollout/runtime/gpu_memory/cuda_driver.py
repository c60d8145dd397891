"""Calls into the CUDA driver, for what torch does not offer."""

import ctypes
import functools
from ctypes import byref, c_uint64, c_void_p

import torch
from torch import Tensor

_OUT_OF_MEMORY = 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(name: str, *arguments: object) -> None:
    if code := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(code, byref(text))
        kind = torch.OutOfMemoryError if code == _OUT_OF_MEMORY else OSError
        raise kind(f"{name} failed: {(text.value or b'%d' % code).decode()}")


@functools.cache
def _context(index: int) -> c_void_p:
    """The one that torch uses."""
    torch.cuda.init()
    device, context = ctypes.c_int(), c_void_p()
    _check("cuDeviceGet", byref(device), index)
    _check("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


def call(device: torch.device, name: str, *arguments: object) -> None:
    _check("cuCtxPushCurrent_v2", _context(device.index))
    try:
        _check(name, *arguments)
    finally:
        _check("cuCtxPopCurrent_v2", byref(c_void_p()))


class _Bytes:
    def __init__(self, address: c_uint64, size: int, owner: object) -> None:
        data, self._owner = (address.value, False), owner
        self.__cuda_array_interface__ = dict(shape=(size,), typestr="|u1", data=data, version=2)


def as_tensor(address: c_uint64, size: int, device: torch.device, owner: object = None) -> Tensor:
    """Bytes that torch did not allocate. `owner` lives for as long as any tensor views them."""
    return torch.as_tensor(_Bytes(address, size, owner), device=device)
