"""All that the engine does differently on a GPU. On a CPU, most of it does nothing."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Any, dtype: type, device: torch.device) -> Tensor:
    """Through pinned memory: an ordinary copy would wait for the step that is running."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def upload_all(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Several vectors in one copy, since each copy costs the device as much as a small kernel."""
    tensors = [torch.from_numpy(array) for array in arrays]
    if device.type == "cpu":
        return tensors
    # Triton compiles a kernel anew for a tensor that does not begin at a multiple of 16 bytes.
    starts = [0, *itertools.accumulate(array.nbytes + -array.nbytes % 16 for array in arrays)]
    packed = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    memory = packed.numpy()
    for start, array in zip(starts, arrays, strict=False):
        memory[start : start + array.nbytes].view(array.dtype)[:] = array
    packed = packed.to(device, non_blocking=True)
    return [
        packed[start : start + tensor.nbytes].view(tensor.dtype)
        for start, tensor in zip(starts, tensors, strict=False)
    ]


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. It may be read once a later `fence` has been awaited."""
    return tensor.to("cpu", non_blocking=True) if tensor.is_cuda else tensor


def fence(device: torch.device) -> Callable[[], None]:
    """Returns a function that waits for the work queued so far, but not for later work."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event()
    event.record()
    return event.synchronize


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def copy_in_background(target: Tensor, source: Tensor) -> Callable[[], None]:
    """Copy beside later steps, once those queued so far have run. Returns a function that waits."""
    if not source.is_cuda:
        target.copy_(source)
        return lambda: None
    stream = _copy_stream(source.device)
    stream.wait_stream(torch.cuda.current_stream(source.device))
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
        return fence(source.device)


def use_side_stream(device: torch.device) -> None:
    """Let this thread's copies and collectives run beside the steps."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))


def return_unused_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()


def free_bytes(device: torch.device) -> int | None:
    """None on a CPU."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None


def capacity(device: torch.device, fraction: float) -> int:
    """What may yet be allocated before `fraction` of a GPU's memory is full."""
    free, total = torch.cuda.mem_get_info(device)
    return int(free - total * (1 - fraction))


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that `work` takes on a GPU, above what stays."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    work()
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class GraphRecorder:
    """Makes graphs that share one pool of memory, so only one of them may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """This runs `work` once. A replay's result lasts until the next replay of any graph."""
        if self._pool is None:
            return work
        work()  # nothing may be compiled during a capture
        graph = torch.cuda.CUDAGraph()
        # Other threads may be receiving weights meanwhile. `torch.cuda.graph` would wait for them.
        with torch.cuda.stream(_capture_stream(self._device)):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
