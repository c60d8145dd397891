"""A second copy of the weights, where an update waits until it is whole and checked."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout.checkpoint.checksum import tensor_digest
from rollout.checkpoint.delta import SUFFIX, bits_of, decode_delta
from rollout.checkpoint.tensors import StoredTensor
from rollout.errors import InvalidInput, name_some
from rollout.kernels.memory import mapped_zeros
from rollout.models.names import ROUTER_BIAS
from rollout.models.weights import LiveWeights
from rollout.protocol.weight_commands import Coverage, Digest, WeightPiece
from rollout.runtime import cuda

_READ_ELEMENTS = 2**20  # of the live weights at once


class Staging:
    """Holds one transaction's tensors. Safe to call from any thread."""

    def __init__(self, live: LiveWeights, device: torch.device) -> None:
        self.live = live
        self._device = device
        self._lock = threading.RLock()
        self._transaction: int | None = None
        self._received: set[str] = set()  # names as they were sent
        self._staged: dict[str, Tensor] = {}
        self._staged_digests: dict[str, int] = {}  # those that were known on arrival
        self._buffers: dict[str, Tensor] = {}
        self._is_reserved = True
        self._live_digests: dict[str, int] = {}
        self._is_loaded = False
        self._unsent_twins: set[str] = set()  # tied names that the last update brought by the other
        self.open(None)

    def open(self, transaction: int | None, takes_deltas: bool = False) -> None:
        """Drop what is staged. From now on, only this transaction's tensors are taken."""
        with self._lock:
            self._transaction = transaction
            self._takes_deltas = takes_deltas
            self._received = set()
            self._staged = {}
            self._staged_digests = {}
            self.reserve(self._is_reserved)

    def reserve(self, is_reserved: bool) -> None:
        """Keep the staging buffers allocated, or free them and stage in temporary host memory."""
        with self._lock:
            self._is_reserved = is_reserved
            if not is_reserved:
                if self._buffers:  # a view of them would keep all of their memory
                    self._staged = {n: t.to("cpu", copy=True) for n, t in self._staged.items()}
                self._buffers = {}
            elif not self._buffers:
                self._buffers = self._allocate()

    def _allocate(self) -> dict[str, Tensor]:
        """The few tensors of another dtype are tiny, and get temporary memory."""
        dtype = self.live.dtype
        shapes = {n: b.shape for n, b in self.live.blocks.items() if self.live.dtype_of(n) == dtype}
        sizes = [math.prod(shape) for shape in shapes.values()]
        if self._device.type == "cpu":
            memory = mapped_zeros((sum(sizes),), dtype)
        else:
            memory = torch.empty(sum(sizes), dtype=dtype, device=self._device)
        parts = zip(shapes.items(), memory.split(sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}

    def put(self, transaction: int | None, name: str, sent: Tensor | StoredTensor) -> None:
        """Cast this rank's block of a tensor into the staging copy, or say what is wrong."""
        if name.endswith(SUFFIX):
            return self._put_delta(transaction, self.live.resolve(name.removesuffix(SUFFIX)), sent)
        for ours, piece in self.live.translate(name, sent):
            parameter = self._parameter_for(ours, piece)
            self._put(transaction, ours, parameter, self.live.blocks[parameter].cut_from(piece))

    def _put_delta(self, transaction: int | None, name: str, delta: Tensor | StoredTensor) -> None:
        if not self._takes_deltas:
            raise InvalidInput("deltas need an update that was begun with their base_checksum")
        if not isinstance(delta, Tensor) or delta.dtype != torch.uint8:
            raise InvalidInput(f"the delta of {name!r} must be uint8")
        block = self.live.blocks[parameter := self._resolve(name)]
        old = self.live.read(parameter, slice(None))
        flips = decode_delta(name, delta, math.prod(block.full_shape), old.dtype)
        own = block.cut_from(flips.view(block.full_shape)).to(old.device)
        self._put(transaction, name, parameter, (bits_of(old) ^ own).view(old.dtype))

    def _put(self, transaction: int | None, name: str, parameter: str, tensor: Tensor) -> None:
        with self._lock:
            if transaction is None or transaction != self._transaction:
                raise InvalidInput("the update that this bucket belongs to has ended")
            if name in self._received:
                raise InvalidInput(f"{name!r} was sent twice")
            self._received.add(name)
            if (twin := self._staged.get(parameter)) is not None:
                if not torch.equal(twin, tensor.to(twin)):
                    names = [parameter, *(a for a, b in self.live.tied.items() if b == parameter)]
                    raise InvalidInput(f"{name_some(names)} are tied, but their values differ")
                return
            if (buffer := self._buffers.get(parameter)) is None:
                buffer = mapped_zeros(tuple(tensor.shape), self.live.dtype_of(parameter))
            values = buffer.copy_(tensor)
            if tensor.is_cuda and not buffer.is_cuda:  # the GPU reads it many times faster
                values = tensor.to(buffer.dtype)
                digest = self._digest_of(parameter, values.__getitem__, len(values))
                self._staged_digests[parameter] = digest
            if not _is_finite(values):
                raise InvalidInput(f"{name!r} has values that are not finite in {buffer.dtype}")
            self._staged[parameter] = buffer

    def _parameter_for(self, name: str, tensor: Tensor | StoredTensor) -> str:
        parameter = self._resolve(name)
        shape = list(self.live.blocks[parameter].full_shape)
        if 0 in tensor.shape:
            raise InvalidInput(
                f"{name!r} is empty, not {shape}: under ZeRO-3 or FSDP, gather each parameter "
                "before sending it (gathering it is what gives it its values)"
            )
        if list(tensor.shape) != shape:
            raise InvalidInput(f"{name!r} has shape {list(tensor.shape)}; the model's is {shape}")
        if not tensor.dtype.is_floating_point:
            raise InvalidInput(f"{name!r} has dtype {tensor.dtype}, which is not a float")
        return parameter

    def _resolve(self, name: str) -> str:
        parameter = self.live.tied.get(name, name)
        if parameter not in self.live.blocks:
            raise InvalidInput(f"the model has no parameter {name!r}")
        return parameter

    def _missing(self) -> list[str]:
        return [name for name in self.live.blocks if name not in self._staged]

    def coverage(self) -> Coverage:
        with self._lock:
            is_remainder = self._received <= self._unsent_twins and all(
                self._staged_digest(name, tensor) == self._live_digest(name)
                for name, tensor in self._staged.items()
            )
            return Coverage(self._missing(), is_remainder)

    def check(
        self, is_partial: bool, with_digest: bool = False, may_lack_buffers: bool = False
    ) -> Digest:
        """Refuse an update that is incomplete. It has all of an optional group, or none."""
        with self._lock:
            missing = self._missing()
            buffers = {name for name in self.live.blocks if name.endswith(ROUTER_BIAS)}
            for group in (self.live.optional, buffers if may_lack_buffers else set()):
                if self._is_loaded and group.isdisjoint(self._staged):
                    missing = [name for name in missing if name not in group]
            if not self._staged:
                raise InvalidInput("the update holds no tensors")
            if missing and not is_partial:
                hint = " (an update that is meant to leave them as they are must say `partial`)"
                raise InvalidInput(
                    f"the weights are incomplete: missing {name_some(missing)}"
                    + hint * self._is_loaded
                )
            staged = dict(self._staged)
        return Digest(self.digest(staged) if with_digest else 0)

    def digest(self, replaced: dict[str, Tensor]) -> int:
        """What this rank adds to the checksum of the live weights, with some of them `replaced`."""
        digests = (
            self._staged_digest(name, replaced[name])
            if name in replaced
            else self._live_digest(name)
            for name, block in self.live.blocks.items()
            if block.is_owned
        )
        return sum(digests) % 2**64

    def apply(self) -> None:
        """Copy what is staged over the live weights. No step may be running."""
        with self._lock:
            for name, tensor in self._staged.items():
                self.live.write(name, tensor)
                self._live_digests.pop(name, None)
            self._is_loaded = True
            pairs = (pair for pair in self.live.tied.items() if pair[1] in self._staged)
            self._unsent_twins = {name for pair in pairs for name in pair} - self._received
            cuda.fence(self.live.device)()  # before another stream may stage the next update
            self.open(None)

    def tensor_digests(self) -> dict[str, int]:
        blocks = self.live.blocks.items()
        return {name: self._live_digest(name) % 2**64 if b.is_owned else 0 for name, b in blocks}

    def _digest_of(self, name: str, read: Callable[[slice], Tensor], rows_at_once: int) -> int:
        block = self.live.blocks[name]
        pieces = block.row_ranges(rows_at_once)
        return sum(tensor_digest(name, read(rows), top, block.first_column) for rows, top in pieces)

    def _staged_digest(self, name: str, tensor: Tensor) -> int:
        known = self._staged_digests.get(name)
        return self._digest_of(name, tensor.__getitem__, len(tensor)) if known is None else known

    def _live_digest(self, name: str) -> int:
        if name not in self._live_digests:
            block = self.live.blocks[name]
            rows, *columns = block.shape
            step = rows if block.is_transposed else max(_READ_ELEMENTS // math.prod(columns), 1)
            self._live_digests[name] = self._digest_of(name, partial(self.live.read, name), step)
        return self._live_digests[name]

    def export(self, first: int, size: int) -> list[WeightPiece]:
        """Return this rank's shards of the tensors from `first` on: one, or up to `size` bytes."""
        pieces = []
        for number, (name, block) in enumerate(list(self.live.blocks.items())[first:]):
            dtype = self.live.dtype_of(name)
            if (size := size - math.prod(block.full_shape) * dtype.itemsize) < 0 and number:
                break
            about = name, str(dtype).removeprefix("torch."), list(block.full_shape)
            for rows, top in block.row_ranges(block.shape[0]) if block.is_owned else ():
                values = self.live.read(name, rows).cpu().contiguous()
                content = bits_of(values).numpy().tobytes()
                pieces.append(WeightPiece(*about, top, block.first_column, len(values), content))
        return pieces

    def live_rows(self, name: str, count: int) -> list[tuple[int, list[Any]]]:
        """This rank's shard of a parameter's first rows, if any, as (first column, values)."""
        block = self.live.blocks[parameter := self._resolve(self.live.resolve(name))]
        if len(block.shards[0].ranges) > 1:
            raise InvalidInput(f"{name!r} is interleaved over the ranks, and cannot be read")
        top = block.shards[0].start
        if not block.is_owned or count <= top:
            return []
        return [(block.first_column, self.live.read(parameter, slice(count - top)).tolist())]


def _is_finite(tensor: Tensor) -> bool:
    # The extremes show a NaN or an infinity, in one pass and without a mask as large as the tensor.
    return all(extreme.isfinite() for extreme in tensor.aminmax())
