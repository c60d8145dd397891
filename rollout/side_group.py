"""The process group between a trainer and its servers, over NCCL or gloo.

The trainer is rank 0 and hosts the store. The backend is built straight on that store, under the
key prefixes that AReaL's, slime's and SGLang's helpers use, so no default group is needed.
"""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor


def build_backend(
    kind: str, store: dist.Store, name: str, rank: int, size: int, timeout: timedelta
) -> Any:
    """Over gloo, this returns once every rank has called it."""
    for prefix in (name, f"{name}/", "cuda/" if kind == "nccl" else "cpu/"):
        store = dist.PrefixStore(prefix, store)
    if kind == "gloo":
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    # By default NCCL's watchdog ends the process on a failure. Here it must end only the group.
    wanted = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2", "TORCH_NCCL_ENABLE_MONITORING": "0"}
    before = {key: os.environ[key] for key in wanted if key in os.environ}
    os.environ.update(wanted)
    try:
        return dist.ProcessGroupNCCL(store, rank, size, options)
    finally:
        for key in wanted:
            del os.environ[key]
        os.environ.update(before)


def start_broadcast(backend: Any, tensor: Tensor) -> Any:
    options = dist.BroadcastOptions()
    options.rootRank = 0
    return backend.broadcast([tensor], options)
