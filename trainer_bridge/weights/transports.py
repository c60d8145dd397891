"""The ways in which buckets reach the servers. A transport knows nothing of what they hold."""

import math
from collections.abc import Callable, Collection, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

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
from trainer_bridge.weights.folders import PushFolder
from trainer_bridge.weights.update_group import GROUP_NAME, UpdateGroup

HOST = torch.device("cpu")


Run = Callable[[Coroutine[Any, Any, Any]], Any]  # runs it on the client's loop, and waits
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Bucket:
    tensors: dict[str, Tensor]
    memory: Tensor  # the tensors are views into it, end to end

    @classmethod
    def over(cls, memory: Tensor, shapes: Shapes) -> Self:
        pieces = zip(shapes, memory.split(list(map(math.prod, shapes.values()))), strict=True)
        return cls({name: piece.view(shapes[name]) for name, piece in pieces}, memory)

    @classmethod
    def of(cls, tensors: dict[str, Tensor], device: torch.device) -> Self:
        memory = torch.cat([tensor.flatten() for tensor in tensors.values()]).to(device)
        return cls.over(memory, {name: tensor.shape for name, tensor in tensors.items()})


class Transport:
    """Rank 0 calls `open`, `send` for each bucket, `finish` before its commit, and `tidy`.

    Every rank calls `join` after `open`, `fill` before each `send`, and `leave` after the last.
    """

    is_reused = False  # it kept a connection from an earlier push, which may have gone stale

    def __init__(self, run: Run) -> None:
        self._run = run
        self.device = HOST  # of the buckets
        self.handles: list[BufferHandle] = []  # of all ranks' buffers, if those are shared
        self._is_filler = ranks.rank() == 0  # whether this rank has a buffer
        self._buffer = torch.empty(0)  # bytes
        self._shared: SharedBuffer | None = None  # the buffer's owner, in the shared transport

    def open(self, transaction: FleetTransaction, model_device: torch.device) -> None:
        pass

    def join(self, model_device: torch.device) -> None:
        pass

    def fill(self, shapes: Shapes, dtype: torch.dtype, values: Iterable[Tensor]) -> Bucket | None:
        """Collective: copy `values` into the buffer, on the ranks that have one."""
        filled: list[Bucket] = []

        def fill_own() -> BufferHandle | None:
            if self._is_filler:
                filled.append(self._packed(shapes, dtype, values))
                cuda.fence(self.device)()  # another stream or process reads it next
            return self._shared.handle if self._shared else None

        self.handles = list(filter(None, ranks.on_each(fill_own)))
        return filled[0] if filled else None

    def _packed(self, shapes: Shapes, dtype: torch.dtype, values: Iterable[Tensor]) -> Bucket:
        size = sum(map(math.prod, shapes.values())) * dtype.itemsize
        if len(self._buffer) < size:
            self._free()  # before the larger buffer takes its memory
            self._buffer = self._allocate(size)
        bucket = Bucket.over(self._buffer[:size].view(dtype), shapes)
        for target, value in zip(bucket.tensors.values(), values, strict=True):
            target.copy_(value)
        return bucket

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def _free(self) -> None:
        self._buffer, self._shared = torch.empty(0), None

    def leave(self) -> None:
        self._free()

    def send(self, transaction: FleetTransaction, bucket: Bucket) -> None:
        raise NotImplementedError

    def finish(self, transaction: FleetTransaction) -> None:
        pass

    def tidy(self) -> None:
        """Clean up after a push, whether it worked or not."""

    def close(self) -> None:
        """Drop what is kept from push to push."""
        self._free()


class UploadTransport(Transport):
    def send(self, transaction: FleetTransaction, bucket: Bucket) -> None:
        self._run(transaction.stage(safetensors.torch.save(bucket.tensors)))


class SharedTransport(Transport):
    """If each GPU of the servers has a rank of the trainer, that rank fills a buffer on it.
    Otherwise each host's first rank fills one in host memory.
    """

    _servers_gpus: Sequence[str] = ()  # none if some server is on a CPU

    def open(self, transaction: FleetTransaction, model_device: torch.device) -> None:
        infos = transaction.servers.values()
        are_on_gpus = all(info["device"] == "cuda" for info in infos)
        self._servers_gpus = [gpu for info in infos for gpu in info["gpus"]] if are_on_gpus else []

    def join(self, model_device: torch.device) -> None:
        wanted = ranks.on_rank_zero(lambda: self._servers_gpus)
        places = ranks.all_gather((this_host(), gpu_uuid(model_device)))
        uses_gpus, fillers = choose_fillers(places, wanted)
        self.device, self._is_filler = model_device if uses_gpus else HOST, ranks.rank() in fillers
        if not self._is_filler or self._buffer.device != self.device:
            self._free()

    def _allocate(self, size: int) -> Tensor:
        self._shared = SharedBuffer(size, self.device)
        return self._shared.memory

    def leave(self) -> None:
        """Host memory stays for the next push, since new pages cost more than the copy."""
        if self.device != HOST:
            self._free()

    def send(self, transaction: FleetTransaction, bucket: Bucket) -> None:
        shapes = {name: list(tensor.shape) for name, tensor in bucket.tensors.items()}
        body = {"buffers": self.handles, "dtype": str(bucket.memory.dtype), "shapes": shapes}
        self._run(transaction.stage(body))


def choose_fillers(
    places: list[tuple[str, str | None]], servers_gpus: Sequence[str]
) -> tuple[bool, set[int]]:
    """Given each rank's (host, GPU), return whether buffers are on GPUs, and the ranks with one.

    Rank 0 always has one, for the checksum. A server's name for a GPU ends with its UUID.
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
    def __init__(self, run: Run, root: str | None) -> None:
        super().__init__(run)
        self._root = root
        self._folder: PushFolder | None = None
        self._files = 0

    def open(self, transaction: FleetTransaction, model_device: torch.device) -> None:
        self._folder = PushFolder(self._root)

    def send(self, transaction: FleetTransaction, bucket: Bucket) -> None:
        assert self._folder is not None
        self._files += 1
        path = self._folder.path / f"{self._files:06}.safetensors"
        safetensors.torch.save_file(bucket.tensors, path)

    def finish(self, transaction: FleetTransaction) -> None:
        assert self._folder is not None
        self._run(transaction.stage({"model_path": str(self._folder.path)}))

    def tidy(self) -> None:
        if self._folder:
            self._folder.remove()
        self._folder, self._files = None, 0


def _suits_nccl(device: torch.device, infos: Collection[dict[str, Any]]) -> bool:
    """NCCL needs a GPU for each rank. Otherwise gloo carries the weights, through host memory."""
    if device.type != "cuda" or any(info["device"] != "cuda" for info in infos):
        return False
    gpus = [gpu_identity(device.index), *(gpu for info in infos for gpu in set(info["gpus"]))]
    return len(set(gpus)) == len(gpus)


class BroadcastTransport(Transport):
    def __init__(self, loop: LoopThread, address: str | None) -> None:
        super().__init__(loop.run)
        self._loop = loop
        self.group: UpdateGroup | None = None
        self._address = address
        self._members: list[str] = []  # the ids of the servers in the group

    def open(self, transaction: FleetTransaction, model_device: torch.device) -> None:
        if transaction.server_ids != self._members:
            self.close()
        self._members = transaction.server_ids
        self.is_reused = self.group is not None
        uses_nccl = _suits_nccl(model_device, transaction.servers.values())
        sizes = {server: info["num_gpus"] for server, info in transaction.servers.items()}
        backend = "nccl" if uses_nccl else "gloo"
        self.group = self.group or UpdateGroup(self._loop, sizes, backend, self._address)
        self.device = model_device if uses_nccl else HOST

    def send(self, transaction: FleetTransaction, bucket: Bucket) -> None:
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
