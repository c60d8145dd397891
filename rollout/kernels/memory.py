"""Large host tensors, taken straight from the system."""

import contextlib
import math
import mmap
import weakref

import torch


def mapped_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Zeros that cost memory only once written, and give it back to the system when dropped.

    They lie in huge pages, which stream faster, and of which one write claims 2 MB.
    """
    size = math.prod(shape) * dtype.itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _unpin(address: int, memory: torch.Tensor) -> None:
    """`memory` keeps the mapping until the driver has let go of it."""
    torch.cuda.cudart().cudaHostUnregister(address)


def pinned_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory that `device` copies to and from at full speed, for as long as this tensor lives.

    torch's own pinned memory would round the size up to a power of two.
    """
    memory = mapped_zeros(shape, dtype)
    if device.type == "cuda":
        torch.cuda.check_error(
            torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)
        )
        weakref.finalize(memory, _unpin, memory.data_ptr(), memory.detach()).atexit = False
    return memory
