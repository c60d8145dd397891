"""The ways in which buckets reach the servers. A transport knows nothing of what they hold."""

import logging
import math
from collections.abc import Callable, Collection, Coroutine, Iterable, Sequence
from concurrent.futures import Future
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

log = logging.getLogger(__name__)

HOST = torch.device("cpu")


Run = Callable[[Coroutine[Any, Any, Any]], Any]  # runs it on the client's loop, and waits
Shapes = dict[str, tuple[int, ...]]
Copy = Callable[[str, Tensor, Tensor], None]  # takes a name, a target and its values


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


def _announce(text: str, is_fallback: bool) -> None:
    log.log(logging.WARNING if is_fallback else logging.INFO, text)


class Transport:
    """Rank 0 calls `open`, `send` for each bucket, `drain`, `finish` before its commit, and `tidy`.

    Every rank calls `join` after `open`, `fill` before each `send`, and `leave` after `drain`.
    `send` returns while the servers still work on its bucket, so the next is gathered meanwhile.
    """

    is_reused = False  # it kept a connection from an earlier push, which may have gone stale

    def __init__(self, loop: LoopThread) -> None:
        self._loop = loop
        self.device = self.model_device = HOST  # the first is that of the buckets
        self.handles: list[BufferHandle] = []  # of all ranks' buffers, if those are shared
        self._is_filler = ranks.rank() == 0  # whether this rank has a buffer
        self._buffer: Tensor | None = None  # bytes
        self._staged: Future[None] | None = None  # the servers' calls for the last bucket

    def open(self, transaction: FleetTransaction, model_device: torch.device) -> None:
        pass

    def join(self, model_device: torch.device) -> None:
        self.model_device = model_device

    def fill(
        self, shapes: Shapes, dtype: torch.dtype, values: Iterable[Tensor], copy: Copy
    ) -> Bucket | None:
        """Collective: `copy` the `values` into a buffer, on the ranks that have one."""
        filled: list[Bucket] = []

        def fill_own() -> BufferHandle | None:
            if not self._is_filler:
                return None
            memory, handle = self._memory(
                size := sum(map(math.prod, shapes.values())) * dtype.itemsize
            )
            filled.append(Bucket.over(memory[:size].view(dtype), shapes))
            for (name, target), value in zip(filled[0].tensors.items(), values, strict=True):
                copy(name, target, value)
            cuda.fence(self.model_device)()  # another stream or process reads it next
            return handle

        self.handles = list(filter(None, ranks.on_each(fill_own)))
        return filled[0] if filled else None

    def _memory(self, size: int) -> tuple[Tensor, BufferHandle | None]:
        """At least so many bytes for the next bucket, and their handle if they are shared."""
        if self._buffer is None or len(self._buffer) < size:
            self._buffer = None  # before the larger buffer takes its memory
            is_pinned = self.device == HOST and self.model_device.type == "cuda"
            self._buffer = torch.empty(
                size, dtype=torch.uint8, device=self.device, pin_memory=is_pinned
            )
        return self._buffer, None

    def _free(self) -> None:
        self._buffer = None

    def leave(self) -> None:
        self._free()

    def _stage(self, transaction: FleetTransaction, body: dict[str, Any] | bytes) -> Future[None]:
        self.drain()
        self._staged = self._loop.start(transaction.stage(body))
        return self._staged

    def send(self, transaction: FleetTransaction, bucket: Bucket) -> None:
        raise NotImplementedError

    def drain(self) -> None:
        """Wait until the servers have the last bucket, and raise if one has refused it."""
        if self._staged:
            self._staged.result()
            self._staged = None

    def finish(self, transaction: FleetTransaction) -> None:
        pass

    def tidy(self) -> None:
        """Clean up after a push, whether it worked or not."""
        if self._staged:
            self._staged.cancel()
        self._staged, self.is_reused = None, False

    def close(self) -> None:
        """Drop what is kept from push to push."""
        self._free()


class UploadTransport(Transport):
    def send(self, transaction: FleetTransaction, bucket: Bucket) -> None:
        self._stage(transaction, safetensors.torch.save(bucket.tensors))


class SharedTransport(Transport):
    """If each GPU of the servers has a rank of the trainer, that rank fills buffers on it.
    Otherwise each host's first rank fills them in host memory.

    Two buffers take turns: the servers read one while the other is filled.
    """

    def __init__(self, loop: LoopThread) -> None:
        super().__init__(loop)
        self._servers_gpus: Sequence[str] = ()  # none if some server is on a CPU
        self._buffers: list[SharedBuffer | None] = [None, None]  # the last one filled comes first
        self._has_logged = False

    def open(self, transaction: FleetTransaction, model_device: torch.device) -> None:
        infos = transaction.servers.values()
        are_on_gpus = all(info["device"] == "cuda" for info in infos)
        self._servers_gpus = [gpu for info in infos for gpu in info["gpus"]] if are_on_gpus else []

    def join(self, model_device: torch.device) -> None:
        super().join(model_device)
        wanted = ranks.on_rank_zero(lambda: self._servers_gpus)
        places = ranks.all_gather((this_host(), gpu_uuid(model_device)))
        uses_gpus, fillers = choose_fillers(places, wanted)
        device, self._is_filler = model_device if uses_gpus else HOST, ranks.rank() in fillers
        if not self._is_filler or self.device != device:
            self._free()
        if ranks.rank() == 0 and not self._has_logged:
            _announce(
                f"weights go through shared {'GPU' if uses_gpus else 'host'} memory",
                model_device != device,
            )
        self.device, self._has_logged = device, True

    def _memory(self, size: int) -> tuple[Tensor, BufferHandle | None]:
        self._buffers.reverse()
        if self._buffers[0] and len(self._buffers[0].memory) < size:
            self._buffers[0] = None  # before the larger buffer takes its memory
        buffer = self._buffers[0] = self._buffers[0] or SharedBuffer(size, self.device)
        return buffer.memory, buffer.handle

    def _free(self) -> None:
        self._buffers = [None, None]

    def leave(self) -> None:
        """Host memory stays for the next push, since new pages cost more than the copy."""
        if self.device != HOST:
            self._free()

    def send(self, transaction: FleetTransaction, bucket: Bucket) -> None:
        shapes = {name: list(tensor.shape) for name, tensor in bucket.tensors.items()}
        body = {"buffers": self.handles, "dtype": str(bucket.memory.dtype), "shapes": shapes}
        self._stage(transaction, body)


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
    def __init__(self, loop: LoopThread, root: str | None) -> None:
        super().__init__(loop)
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
        self._loop.run(transaction.stage({"model_path": str(self._folder.path)}))

    def tidy(self) -> None:
        if self._folder:
            self._folder.remove()
        self._folder, self._files = None, 0


def obstacle_to_nccl(device: torch.device, infos: Collection[dict[str, Any]]) -> str | None:
    """NCCL needs a GPU for each rank. Otherwise gloo carries the weights, through host memory."""
    if device.type != "cuda" or any(info["device"] != "cuda" for info in infos):
        return "the trainer or a server is on a CPU"
    gpus = [gpu_identity(device.index), *(gpu for info in infos for gpu in set(info["gpus"]))]
    if len(set(gpus)) < len(gpus):
        return 'two ranks share a GPU. On shared GPUs, the transport "shared" is faster'
    return None


class BroadcastTransport(Transport):
    def __init__(self, loop: LoopThread, address: str | None) -> None:
        super().__init__(loop)
        self.group: UpdateGroup | None = None
        self._address = address
        self._members: list[str] = []  # the ids of the servers in the group

    def open(self, transaction: FleetTransaction, model_device: torch.device) -> None:
        if transaction.server_ids != self._members:
            self.close()
        self._members = transaction.server_ids
        self.is_reused = self.group is not None
        obstacle = obstacle_to_nccl(model_device, transaction.servers.values())
        if self.group is None:
            how = f"gloo, through host memory, since {obstacle}" if obstacle else "NCCL"
            _announce(f"weights are broadcast over {how}", bool(obstacle) and model_device != HOST)
            sizes = {server: info["num_gpus"] for server, info in transaction.servers.items()}
            self.group = UpdateGroup(
                self._loop, sizes, "gloo" if obstacle else "nccl", self._address
            )
        self.device = HOST if obstacle else model_device

    def send(self, transaction: FleetTransaction, bucket: Bucket) -> None:
        assert self.group is not None
        body = {
            "names": list(bucket.tensors),
            "dtypes": [str(tensor.dtype) for tensor in bucket.tensors.values()],
            "shapes": [list(tensor.shape) for tensor in bucket.tensors.values()],
            "group_name": GROUP_NAME,
            "load_format": "flattened_bucket",
        }
        try:
            self.group.broadcast(bucket.memory.view(torch.uint8), self._stage(transaction, body))
        except Exception:
            self.close()  # a stuck broadcast must end before the trainer's own group is used
            raise

    def close(self) -> None:
        if self.group:
            self.group.close()
            self.group = None
