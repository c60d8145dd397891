"""How a trainer's tensors are laid out over its ranks. No other module knows this.

A tensor is plain (also under DDP and ZeRO 1 and 2), a ZeRO-3 parameter, which is empty between
gathers, or a DTensor (FSDP2, HSDP, tensor parallelism).
"""

import contextlib
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from rollout.errors import InvalidInput


def _is_zero3(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def is_dtensor(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def is_sharded(tensor: Tensor) -> bool:
    return _is_zero3(tensor) or is_dtensor(tensor)


def full_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.ds_shape if _is_zero3(tensor) else tensor.shape)


def local_shard(tensor: Any) -> Tensor:
    if isinstance(tensor, DTensor):
        return tensor.to_local().detach()
    return (tensor.ds_tensor if _is_zero3(tensor) else tensor).detach()


def memory_key(tensor: Tensor) -> Hashable:
    """A key that is equal for views that start at the same element, on every rank alike."""
    if _is_zero3(tensor):
        return id(tensor)
    shard = local_shard(tensor)
    return shard.untyped_storage(), shard.storage_offset()


def compute_device(tensor: Tensor) -> torch.device:
    """The device of the gathered tensor. FSDP2 may offload a GPU's shards to the host."""
    if isinstance(tensor, DTensor) and tensor.device.type != tensor.device_mesh.device_type:
        return torch.device(
            tensor.device_mesh.device_type, torch.accelerator.current_device_index()
        )
    return tensor.device


def expose_shards(model: nn.Module) -> None:
    """Make FSDP2's modules hold the parameters that the optimiser updates.

    After a forward pass they may hold unsharded copies, in the dtype of mixed precision.
    """
    for module in model.modules():
        if isinstance(module, FullyShardedDataParallel):
            raise InvalidInput("FSDP1 is not supported: shard the model with FSDP2's fully_shard")
        if isinstance(module, FSDPModule):
            module.reshard()


def zero3_gathered(tensors: Iterable[Tensor]) -> contextlib.AbstractContextManager[None]:
    """Collective. ZeRO-3 fills its parameters in place, and frees them when the block ends."""
    if sharded := {id(tensor): tensor for tensor in tensors if _is_zero3(tensor)}:
        import deepspeed

        return deepspeed.zero.GatheredParameters(list(sharded.values()))
    return contextlib.nullcontext()


def unsharded(tensor: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Collective for a DTensor, which is cast to `dtype` first so that fewer bytes travel."""
    if isinstance(tensor, DTensor):
        shard: Any = tensor.detach().to(compute_device(tensor), dtype)
        return shard.full_tensor()
    return tensor.detach()
