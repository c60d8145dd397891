"""All that the engine does differently on a GPU. On any other device, each is the plain thing."""

from collections.abc import Callable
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


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. It may be read once a later `fence` has been awaited."""
    return tensor.to("cpu", non_blocking=True) if tensor.is_cuda else tensor


def fence(device: torch.device) -> Callable[[], None]:
    """Returns a wait for the work queued so far, and for none that is queued later."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event()
    event.record()
    return event.synchronize


def use_side_stream(device: torch.device) -> None:
    """Let this thread's copies and collectives run beside the steps."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))


def return_unused_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()


def room_beside(work: Callable[[], object], device: torch.device, fraction: float) -> float | None:
    """The bytes of a GPU's `fraction` that are still free at the peak of `work`."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    work()
    torch.cuda.empty_cache()
    peak = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    free, total = torch.cuda.mem_get_info(device)
    return free - peak - total * (1 - fraction)


class Recorder:
    """Makes graphs that share one pool of memory, so only one of them may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        if self._pool is None:
            return work
        work()  # nothing may be compiled during a capture
        graph = torch.cuda.CUDAGraph()
        # Other threads may be receiving weights meanwhile.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            work()
        return graph.replay
