"""Hand a bucket to a process on the same host, in memory that has no name in any file system.

So nothing outlives the processes. The reader opens the writer's descriptor through /proc, and only
if it is a sealed buffer with the handle's secret in its name: a handle can name nothing else.
For a bucket on a GPU, that buffer holds its CUDA IPC handle, which so never crosses a socket.
"""

import contextlib
import fcntl
import math
import mmap
import os
import secrets
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from rollout.errors import InvalidInput
from rollout.protocol.weight_commands import BufferHandle, SharedBucket
from rollout.runtime import cuda_ipc

_DTYPES = {str(x): x for x in (torch.bfloat16, torch.float16, torch.float32)}


def this_host() -> str:
    """Alike for processes that can see each other's descriptors."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')}"


def _name(secret: str, gpu: str | None) -> str:
    return f"rollout-bucket-{gpu or 'host'}-{secret}"


def _mapped(descriptor: int, access: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0, access=access), dtype=torch.uint8)


class SharedBuffer:
    def __init__(self, size: int, device: torch.device) -> None:
        secret = secrets.token_hex(16)
        gpu = cuda_ipc.gpu_uuid(device)
        descriptor = os.memfd_create(_name(secret, gpu), os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, descriptor)
        if gpu:
            self.memory, cuda_handle = cuda_ipc.allocate_shared(size, device)
            os.write(descriptor, cuda_handle)
        else:
            os.ftruncate(descriptor, size)
            self.memory = _mapped(descriptor, mmap.ACCESS_WRITE)
        # A buffer that shrank would kill its reader with SIGBUS.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.handle = BufferHandle(this_host(), os.getpid(), descriptor, secret, gpu)


def _opened(handle: BufferHandle) -> Tensor:
    # With O_PATH, whatever else it may be is not really opened, so it cannot block.
    found = os.open(f"/proc/{handle.pid}/fd/{handle.descriptor}", os.O_PATH)
    try:
        own = f"/proc/self/fd/{found}"
        if os.readlink(own) != f"/memfd:{_name(handle.secret, handle.gpu)} (deleted)":
            raise ValueError("it is no buffer for weights")
        with open(own, "rb") as file:
            if not fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
                raise ValueError("it is not sealed")
            return _mapped(file.fileno(), mmap.ACCESS_COPY)
    finally:
        os.close(found)


def read_shared(bucket: SharedBucket, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """For a rank on `device`. The tensors are views, which last until the last has been taken."""
    places = [(this_host(), cuda_ipc.gpu_uuid(device)), (this_host(), None)]
    if (handle := next((x for x in bucket.buffers if (x.host, x.gpu) in places), None)) is None:
        raise InvalidInput(
            "the shared transport needs a rank of the trainer on this server's host, in the same "
            "container: use distributed, tensor or disk"
        )
    if (dtype := _DTYPES.get(bucket.dtype)) is None:
        raise InvalidInput(f"dtype must be one of {', '.join(_DTYPES)}")
    with contextlib.ExitStack() as stack:
        try:
            memory = _opened(handle)
            if handle.gpu:
                memory = stack.enter_context(cuda_ipc.mapped(memory.numpy().tobytes(), device))
        except (OSError, ValueError) as error:
            raise InvalidInput(f"buffers: cannot open the shared buffer: {error}") from None
        start = 0
        for name, shape in bucket.shapes.items():
            if (end := start + math.prod(shape) * dtype.itemsize) > len(memory):
                raise InvalidInput(f"shapes: {name!r} reaches past the end of the shared buffer")
            yield name, memory[start:end].view(dtype).view(shape)
            start = end
