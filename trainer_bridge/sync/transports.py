"""The ways in which a push's buckets reach the servers."""

import os
import shutil
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rollout.checkpoint.shared_memory import SharedBuffer
from rollout.client.transaction import FleetTransaction
from rollout.protocol.weight_commands import BufferHandle
from rollout.runtime.loop_thread import LoopThread
from rollout.runtime.process_groups import gpu_identity
from trainer_bridge.sync.update_group import GROUP_NAME, UpdateGroup

HOST = torch.device("cpu")


@dataclass(frozen=True)
class PackedBucket:
    tensors: dict[str, Tensor]
    memory: Tensor  # that all of them are views into, end to end


class Transport:
    """A push calls `open`, `send` for each bucket, `finish` before its commit, and `tidy`."""

    is_reused = False  # it kept a connection from an earlier push, which may have gone stale

    def __init__(self, loop: LoopThread) -> None:
        self._loop = loop

    def open(self, transaction: FleetTransaction, model_device: torch.device) -> torch.device:
        """Returns the device that buckets must be on."""
        return HOST

    def allocate(self, size: int, device: torch.device) -> Tensor:
        """So many bytes for buckets."""
        return torch.empty(size, dtype=torch.uint8, device=device)

    def send(self, transaction: FleetTransaction, bucket: PackedBucket) -> None:
        raise NotImplementedError

    def finish(self, transaction: FleetTransaction) -> None:
        pass

    def tidy(self) -> None:
        """After a push, whether it worked or not."""

    def close(self) -> None:
        """Also drop what is kept from push to push."""


class UploadTransport(Transport):
    def send(self, transaction: FleetTransaction, bucket: PackedBucket) -> None:
        self._loop.run(transaction.stage(safetensors.torch.save(bucket.tensors)))


class SharedTransport(Transport):
    """The buffer stays from push to push, since new pages cost more than the copy."""

    def __init__(self, loop: LoopThread) -> None:
        super().__init__(loop)
        self.buffer: SharedBuffer | None = None
        self.handles: list[BufferHandle] = []  # of all hosts' buffers

    def allocate(self, size: int, device: torch.device) -> Tensor:
        if self.buffer is None or len(self.buffer.memory) < size:
            self.buffer = SharedBuffer(size)
        return self.buffer.memory[:size]

    def send(self, transaction: FleetTransaction, bucket: PackedBucket) -> None:
        shapes = {name: list(tensor.shape) for name, tensor in bucket.tensors.items()}
        body = {"buffers": self.handles, "dtype": str(bucket.memory.dtype), "shapes": shapes}
        self._loop.run(transaction.stage(body))

    def close(self) -> None:
        self.buffer = None


class DiskTransport(Transport):
    def __init__(self, loop: LoopThread, root: str | None) -> None:
        super().__init__(loop)
        self._root = root
        self._folder = ""
        self._files = 0

    def open(self, transaction: FleetTransaction, model_device: torch.device) -> torch.device:
        if self._root:
            os.makedirs(self._root, exist_ok=True)
        self._folder = os.path.abspath(tempfile.mkdtemp(prefix="weights-", dir=self._root))
        return HOST

    def send(self, transaction: FleetTransaction, bucket: PackedBucket) -> None:
        self._files += 1
        path = os.path.join(self._folder, f"{self._files:06}.safetensors")
        safetensors.torch.save_file(bucket.tensors, path)

    def finish(self, transaction: FleetTransaction) -> None:
        self._loop.run(transaction.stage({"model_path": self._folder}))

    def tidy(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder, self._files = "", 0


def _suits_nccl(device: torch.device, infos: Collection[dict[str, Any]]) -> bool:
    """It needs a GPU for each rank. Otherwise gloo carries the weights, through host memory."""
    if device.type != "cuda" or any(info["device"] != "cuda" for info in infos):
        return False
    gpus = [gpu_identity(device.index), *(gpu for info in infos for gpu in set(info["gpus"]))]
    return len(set(gpus)) == len(gpus)


class BroadcastTransport(Transport):
    def __init__(self, loop: LoopThread, address: str | None) -> None:
        super().__init__(loop)
        self.group: UpdateGroup | None = None
        self._address = address
        self._members: list[str] = []  # the ids of the servers in the group

    def open(self, transaction: FleetTransaction, model_device: torch.device) -> torch.device:
        if transaction.server_ids != self._members:
            self.close()
        self._members = transaction.server_ids
        self.is_reused = self.group is not None
        uses_nccl = _suits_nccl(model_device, transaction.servers.values())
        ranks = {server: info["num_gpus"] for server, info in transaction.servers.items()}
        backend = "nccl" if uses_nccl else "gloo"
        self.group = self.group or UpdateGroup(self._loop, ranks, backend, self._address)
        return model_device if uses_nccl else HOST

    def send(self, transaction: FleetTransaction, bucket: PackedBucket) -> None:
        assert self.group is not None
        body = {
            "names": list(bucket.tensors),
            "dtypes": [str(tensor.dtype) for tensor in bucket.tensors.values()],
            "shapes": [list(tensor.shape) for tensor in bucket.tensors.values()],
            "group_name": GROUP_NAME,
            "load_format": "flattened_bucket",
        }
        staged = self._loop.start(transaction.stage(body))
        try:
            self.group.broadcast(bucket.memory.view(torch.uint8), staged)
            staged.result()
        except Exception:
            self.close()  # a stuck broadcast must end before the trainer's own group is used
            raise
        finally:
            staged.cancel()

    def tidy(self) -> None:
        self.is_reused = False

    def close(self) -> None:
        if self.group:
            self.group.close()
            self.group = None
