"""The ways in which a push's buckets reach the servers."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rollout.checkpoint.shared_memory import SharedBuffer, this_host
from rollout.client.transaction import FleetTransaction
from rollout.protocol.weight_commands import BufferHandle
from rollout.runtime import cuda
from rollout.runtime.cuda_ipc import gpu_uuid
from rollout.runtime.loop_thread import LoopThread
from rollout.runtime.process_groups import gpu_identity
from trainer_bridge import ranks
from trainer_bridge.sync.folders import PushFolder
from trainer_bridge.sync.update_group import GROUP_NAME, UpdateGroup

HOST = torch.device("cpu")


@dataclass(frozen=True)
class PackedBucket:
    tensors: dict[str, Tensor]
    memory: Tensor  # that all of them are views into, end to end


class Transport:
    """A push calls `open`, `send` for each bucket, `finish` before its commit, and `tidy`.

    Those run on rank 0. Every rank calls `join` after `open`, `fill` before `send`, and `leave`.
    """

    is_reused = False  # it kept a connection from an earlier push, which may have gone stale

    def __init__(self, loop: LoopThread) -> None:
        self._loop = loop

    def open(self, transaction: FleetTransaction, model_device: torch.device) -> torch.device:
        """Returns the device that buckets must be on."""
        return HOST

    def join(self, model_device: torch.device) -> None:
        pass

    def allocate(self, size: int, device: torch.device) -> Tensor:
        """So many bytes for buckets."""
        return torch.empty(size, dtype=torch.uint8, device=device)

    def fill(self, take: Callable[[], None]) -> None:
        """Call `take` on the ranks that need a copy of the gathered bucket."""
        ranks.on_rank_zero(take)

    def leave(self) -> None:
        pass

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
    """If each GPU of the servers has a rank of the trainer, that rank fills a buffer on it.
    Otherwise each host's first rank fills one in host memory.
    """

    def __init__(self, loop: LoopThread) -> None:
        super().__init__(loop)
        self._servers_gpus: list[str] = []  # none if some server is on a CPU
        self._device: torch.device | None = None  # of this rank's buffer, if it fills one
        self._buffer: SharedBuffer | None = None
        self._handles: list[BufferHandle] = []  # of all ranks' buffers

    def open(self, transaction: FleetTransaction, model_device: torch.device) -> torch.device:
        infos = transaction.servers.values()
        are_on_gpus = all(info["device"] == "cuda" for info in infos)
        self._servers_gpus = [gpu for info in infos for gpu in info["gpus"]] if are_on_gpus else []
        return HOST  # `join` decides

    def join(self, model_device: torch.device) -> None:
        wanted = ranks.on_rank_zero(lambda: self._servers_gpus)
        places = ranks.all_gather((this_host(), gpu_uuid(model_device)))
        uses_gpus, fillers = choose_fillers(places, wanted)
        self._device = (model_device if uses_gpus else HOST) if ranks.rank() in fillers else None
        if self._buffer and self._buffer.memory.device != self._device:
            self._buffer = None

    def allocate(self, size: int, device: torch.device) -> Tensor:
        assert self._device is not None
        if self._buffer is None or len(self._buffer.memory) < size:
            self._buffer = None  # before the larger one takes its memory
            self._buffer = SharedBuffer(size, self._device)
        return self._buffer.memory[:size]

    def fill(self, take: Callable[[], None]) -> None:
        def fill_own() -> BufferHandle | None:
            if self._device is None:
                return None
            take()
            cuda.fence(self._device)()  # another process reads it next
            return self._buffer.handle if self._buffer else None

        self._handles = list(filter(None, ranks.on_each(fill_own)))

    def send(self, transaction: FleetTransaction, bucket: PackedBucket) -> None:
        shapes = {name: list(tensor.shape) for name, tensor in bucket.tensors.items()}
        body = {"buffers": self._handles, "dtype": str(bucket.memory.dtype), "shapes": shapes}
        self._loop.run(transaction.stage(body))

    def leave(self) -> None:
        """Host memory stays for the next push, since new pages cost more than the copy."""
        if self._device != HOST:
            self._buffer = None

    def close(self) -> None:
        self._buffer = None


def choose_fillers(
    places: list[tuple[str, str | None]], servers_gpus: list[str]
) -> tuple[bool, set[int]]:
    """From each rank's (host, GPU): whether buffers are on GPUs, and the ranks that fill one.

    Rank 0 always does, for the checksum. A server's name for a GPU ends with its UUID.
    """
    on_gpus = [
        next((rank for rank, (_, own) in enumerate(places) if own and gpu.endswith(own)), None)
        for gpu in servers_gpus
    ]
    if on_gpus and None not in on_gpus:
        return True, {0, *filter(None, on_gpus)}
    hosts = [host for host, _ in places]
    return False, {hosts.index(host) for host in hosts}


class DiskTransport(Transport):
    def __init__(self, loop: LoopThread, root: str | None) -> None:
        super().__init__(loop)
        self._root = root
        self._folder: PushFolder | None = None
        self._files = 0

    def open(self, transaction: FleetTransaction, model_device: torch.device) -> torch.device:
        self._folder = PushFolder(self._root)
        return HOST

    def send(self, transaction: FleetTransaction, bucket: PackedBucket) -> None:
        assert self._folder is not None
        self._files += 1
        path = self._folder.path / f"{self._files:06}.safetensors"
        safetensors.torch.save_file(bucket.tensors, path)

    def finish(self, transaction: FleetTransaction) -> None:
        assert self._folder is not None
        self._loop.run(transaction.stage({"model_path": str(self._folder.path)}))

    def tidy(self) -> None:
        if self._folder:
            self._folder.remove()
        self._folder, self._files = None, 0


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
        sizes = {server: info["num_gpus"] for server, info in transaction.servers.items()}
        backend = "nccl" if uses_nccl else "gloo"
        self.group = self.group or UpdateGroup(self._loop, sizes, backend, self._address)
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
