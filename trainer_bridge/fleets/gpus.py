"""Which of a node's GPUs a fleet's servers take, numbered as the visible ones are."""

import os
import subprocess
from dataclasses import dataclass

import torch

from rollout.errors import InvalidInput
from rollout.runtime.cuda_ipc import gpu_uuid

BUSY_MIB = 1024  # in use, above which a GPU is another program's


@dataclass(frozen=True)
class GpuChoice:
    by_server: list[list[int]]
    is_shared: bool  # with the trainer, or with another program


def visible_uuids() -> list[str | None]:
    return [gpu_uuid(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]


def trainer_uuid() -> str | None:
    """That of the GPU which this rank trains on, or will once it has called `set_device`."""
    if not torch.cuda.is_available():
        return None
    index = torch.cuda.current_device() or int(os.environ.get("LOCAL_RANK", 0))
    return visible_uuids()[index % torch.cuda.device_count()]


def busy_uuids() -> set[str]:
    """Asking through torch would put a context of ours on every GPU."""
    query = ["nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
    fields = (line.split(", ") for line in lines)
    return {
        uuid.removeprefix("GPU-")
        for uuid, used in fields
        if used.isdigit() and int(used) > BUSY_MIB
    }


def choose_gpus(
    servers: int, each: int, count: int, trainers: list[int], busy: set[int], shares: bool | None
) -> GpuChoice:
    """Each server needs `each` of the `count` GPUs. `trainers` are those of this node's ranks.

    It takes free GPUs if there are enough, and else the trainer's. `shares` forces either.
    """
    free = [gpu for gpu in range(count) if gpu not in trainers and gpu not in busy]
    if (needed := servers * each) > count:
        raise InvalidInput(
            f"{servers} servers of {each} GPUs need {needed}, but {count} are visible"
        )
    if shares is False and len(free) < needed:
        raise InvalidInput(
            f"the servers need {needed} GPUs of their own, but {len(free)} of the {count} visible "
            f"ones are free: the trainer has {trainers}, "
            f"and {sorted(busy - set(trainers))} are in use"
        )
    is_shared = bool(shares) or len(free) < needed
    order = list(dict.fromkeys([*trainers, *free, *range(count)])) if is_shared else free
    return GpuChoice([order[k * each : (k + 1) * each] for k in range(servers)], is_shared)


def visibility_of(own: list[int], count: int) -> dict[str, str]:
    """A server sees its own GPUs first. It sees the others too, so that NCCL can reach them."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = given.split(",") if given else list(map(str, range(count)))
    order = dict.fromkeys([*own, *range(count)])
    return {"CUDA_VISIBLE_DEVICES": ",".join(names[gpu].strip() for gpu in order)}
