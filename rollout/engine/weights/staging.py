"""A second copy of the weights, where an update waits until it is whole and checked."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout.checkpoint.checksum import copy_with_digest, digest_term, read_digests
from rollout.checkpoint.delta import SUFFIX, bits_of, decode_delta
from rollout.checkpoint.tensors import NamedTensors, Sliceable
from rollout.errors import InvalidInput, name_some
from rollout.kernels.memory import mapped_zeros, pinned_zeros
from rollout.models.names import ROUTER_BIAS
from rollout.models.weights import LiveWeights
from rollout.protocol.weight_commands import Coverage, Digest, WeightPiece
from rollout.runtime import cuda
from rollout.runtime.gpu_memory.plan import GIB, StagingPlace

_READ_ELEMENTS = 2**20  # of the live weights at once
_WRITTEN = torch.empty(0)  # stands for a tensor of the first load, which is live already

Put = Callable[[str, Sliceable], None]
_Extremes = list[tuple[str, Tensor]]  # for each name, [2]: they show a NaN or an infinity


class Staging:
    """Holds one transaction's tensors. Safe to call from any thread.

    Where it has no buffers, as with the place `none`, it stages in temporary host memory.
    """

    def __init__(self, live: LiveWeights, place: StagingPlace) -> None:
        self.live = live
        self.place = place
        self._lock = threading.RLock()
        self._transaction: int | None = None
        self._received: set[str] = set()  # names as they were sent
        self._staged: dict[str, Tensor] = {}
        self._staged_digests: dict[str, Tensor] = {}  # those that were known on arrival
        self._memory: Tensor | None = None  # of the buffers
        self._buffers: dict[str, Tensor] = {}
        self._spare: dict[str, Tensor] = {}  # buffers on a released GPU, for one transaction
        self._is_released = False
        self._live_digests: dict[str, int] = {}
        self._is_loaded = False
        self._unsent_twins: set[str] = set()  # tied names that the last update brought by the other
        self.open(None)

    def load(self, tensors: NamedTensors) -> None:
        """Write the first weights straight into place, since there are no old ones to keep."""
        self.open(0)
        with self.bucket(0) as put:
            for name, tensor in tensors:
                put(name, tensor)
        self.check(is_partial=False)
        self.apply()
        self.reserve()

    def open(self, transaction: int | None, takes_deltas: bool = False) -> None:
        """Drop what is staged. From now on, only this transaction's tensors are taken."""
        with self._lock:
            had_spare = bool(self._spare)
            self._transaction = transaction
            self._takes_deltas = takes_deltas
            self._received, self._staged, self._staged_digests, self._spare = set(), {}, {}, {}
        if had_spare:
            cuda.return_unused_memory(self.live.device)

    def holding_still(self) -> contextlib.AbstractContextManager[object]:
        """Within this block no bucket reads the live weights, so they may move."""
        return self._lock

    def release(self) -> None:
        """Free the buffers, unless they are pinned beside a GPU: pinning again takes seconds."""
        with self._lock:
            self._is_released = True
            is_pinned = self.place == "host" and self.live.device.type == "cuda"
            if self._spare or (self._buffers and not is_pinned):
                # A view of them would keep all of their memory.
                self._staged = {n: t.to("cpu", copy=True) for n, t in self._staged.items()}
            self._spare = {}
            if not is_pinned:
                self._memory, self._buffers = None, {}

    def reserve(self) -> None:
        with self._lock:
            if self._memory is None and self.place != "none":
                self._memory, self._buffers = self._allocate(self.place)
            self._is_released = False

    @property
    def bytes_to_reserve(self) -> int:
        """What `reserve` would take on the device."""
        return self.live.own_bytes if self.place == "device" and self._memory is None else 0

    @property
    def is_on_spare_memory(self) -> bool:
        return bool(self._spare)

    def _allocate(self, place: StagingPlace) -> tuple[Tensor, dict[str, Tensor]]:
        """The few tensors of another dtype are tiny, and get temporary memory."""
        dtype, device = self.live.dtype, self.live.device
        shapes = {n: b.shape for n, b in self.live.blocks.items() if self.live.dtype_of(n) == dtype}
        sizes = [math.prod(shape) for shape in shapes.values()]
        if place == "host" or device.type == "cpu":
            memory = pinned_zeros((sum(sizes),), dtype, device)
        else:
            memory = torch.empty(sum(sizes), dtype=dtype, device=device)
        parts = zip(shapes.items(), memory.split(sizes), strict=True)
        return memory, {name: part.view(shape) for (name, shape), part in parts}

    def _buffer_for(self, parameter: str) -> Tensor:
        """A released GPU takes an update itself, if that and the weights both fit."""
        if self._is_released and not self._staged:
            free = cuda.free_bytes(self.live.device) or 0
            if not self._spare and free > 2 * self.live.own_bytes + GIB:
                with contextlib.suppress(torch.OutOfMemoryError):
                    self._spare = self._allocate("device")[1]
        if (buffer := (self._spare or self._buffers).get(parameter)) is not None:
            return buffer
        return mapped_zeros(self.live.blocks[parameter].shape, self.live.dtype_of(parameter))

    @contextlib.contextmanager
    def bucket(self, transaction: int | None) -> Iterator[Put]:
        """Yields a function that casts this rank's block of a tensor into the staging copy.

        It only queues work on a GPU. The block's end waits once, and checks the values.
        """
        extremes = _Extremes()
        try:
            yield partial(self._put, transaction, extremes)
        finally:
            cuda.fence(self.live.device)()
        for device in {each.device for _, each in extremes}:
            names, own = zip(*(item for item in extremes if item[1].device == device), strict=True)
            for name, is_finite in zip(
                names, torch.stack(own).isfinite().all(1).tolist(), strict=True
            ):
                if not is_finite:
                    dtype = self.live.dtype_of(name)
                    raise InvalidInput(f"{name!r} has values that are not finite in {dtype}")

    def _put(
        self, transaction: int | None, extremes: _Extremes, name: str, sent: Sliceable
    ) -> None:
        if name.endswith(SUFFIX):
            name = self.live.resolve(name.removesuffix(SUFFIX))
            extremes += self._stage(
                transaction, name, self._resolve(name), self._patched(name, sent)
            )
            return
        for ours, piece in self.live.translate(name, sent):
            parameter = self._parameter_for(ours, piece)
            own = self.live.blocks[parameter].cut_from(piece)
            extremes += self._stage(transaction, ours, parameter, own)

    def _patched(self, name: str, delta: Sliceable) -> Tensor:
        """This rank's block of the live tensor, with a delta applied on the device."""
        if not self._takes_deltas:
            raise InvalidInput("deltas need an update that was begun with their base_checksum")
        if not isinstance(delta, Tensor) or delta.dtype != torch.uint8:
            raise InvalidInput(f"the delta of {name!r} must be uint8")
        block = self.live.blocks[parameter := self._resolve(name)]
        with self._lock:
            old = self.live.read(parameter, slice(None)).to(self.live.device)
        flips = decode_delta(name, delta, math.prod(block.full_shape), old.dtype, old.device)
        return (bits_of(old) ^ block.cut_from(flips.view(block.full_shape))).view(old.dtype)

    def _stage(
        self, transaction: int | None, name: str, parameter: str, tensor: Tensor
    ) -> _Extremes:
        with self._lock:
            if transaction is None or transaction != self._transaction:
                raise InvalidInput("the update that this bucket belongs to has ended")
            if name in self._received:
                raise InvalidInput(f"{name!r} was sent twice")
            self._received.add(name)
            if (twin := self._staged.get(parameter)) is not None:
                cuda.fence(self.live.device)()  # the twin may be on its way to the host
                if not torch.equal(twin, tensor.to(twin)):
                    names = [parameter, *(a for a, b in self.live.tied.items() if b == parameter)]
                    raise InvalidInput(f"{name_some(names)} are tied, but their values differ")
                return []
            dtype = self.live.dtype_of(parameter)
            if not self._is_loaded:
                self.live.write(parameter, values := tensor.to(self.live.device, dtype))
                kept = values if parameter in self.live.tied.values() else _WRITTEN
            elif self.live.device.type == "cpu":
                return self._stage_in_one_pass(name, parameter, tensor)
            elif (kept := self._buffer_for(parameter)).is_cpu and not tensor.is_cpu:
                kept.copy_(values := tensor.to(dtype), non_blocking=True)
            else:
                values = kept.copy_(tensor)
            if self._is_loaded and not values.is_cpu:  # while the next bucket is on its way
                digest = self._digest_of(parameter, values.__getitem__, len(values))
                self._staged_digests[parameter] = digest
            self._staged[parameter] = kept
            return [(name, torch.stack(values.aminmax()).float())]

    def _stage_in_one_pass(self, name: str, parameter: str, tensor: Tensor) -> _Extremes:
        block, terms, is_finite = self.live.blocks[parameter], [], True
        kept = self._staged[parameter] = self._buffer_for(parameter)
        for rows, top in block.row_ranges(len(kept)):
            term, is_own_finite = copy_with_digest(
                parameter, kept[rows], tensor[rows], top, block.first_column
            )
            terms.append(term)
            is_finite &= is_own_finite
        self._staged_digests[parameter] = sum(terms[1:], terms[0])
        return [] if is_finite else [(name, torch.full([2], torch.nan))]

    def _parameter_for(self, name: str, tensor: Sliceable) -> str:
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
        if tensor.dtype.itemsize == 1:
            raise InvalidInput(
                f"{name!r} has dtype {tensor.dtype}: quantised weights need their scales, so they "
                "load only from a folder whose config.json has their quantization_config"
            )
        return parameter

    def _resolve(self, name: str) -> str:
        parameter = self.live.tied.get(name, name)
        if parameter not in self.live.blocks:
            raise InvalidInput(f"the model has no parameter {name!r}")
        return parameter

    def missing(self) -> list[str]:
        return [name for name in self.live.blocks if name not in self._staged]

    def coverage(self) -> Coverage:
        with self._lock:
            is_remainder = self._received <= self._unsent_twins and all(
                int(self._staged_digest(name, tensor)) == self._live_digest(name)
                for name, tensor in self._staged.items()
            )
            return Coverage(self.missing(), is_remainder)

    def check(
        self, is_partial: bool, with_digest: bool = False, may_lack_buffers: bool = False
    ) -> Digest:
        """Refuse an update that is incomplete. It has all of an optional group, or none."""
        with self._lock:
            missing = self.missing()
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
        owned = [name for name, block in self.live.blocks.items() if block.is_owned]
        staged = [self._staged_digest(name, replaced[name]) for name in owned if name in replaced]
        live = [self._live_digest(name) for name in owned if name not in replaced]
        return sum(read_digests(staged) + live) % 2**64

    def apply(self) -> bool:
        """Copy what is staged over the live weights, if anything is. No step may be running."""
        with self._lock:
            has_changes = bool(self._staged)
            for name in self._staged if self._is_loaded else ():
                self.live.write(name, self._staged[name])
                self._live_digests.pop(name, None)
            self._is_loaded = True
            pairs = (pair for pair in self.live.tied.items() if pair[1] in self._staged)
            self._unsent_twins = {name for pair in pairs for name in pair} - self._received
            cuda.fence(self.live.device)()  # before another stream may stage the next update
            self.open(None)
        return has_changes

    def tensor_digests(self) -> dict[str, int]:
        blocks = self.live.blocks.items()
        return {name: self._live_digest(name) % 2**64 if b.is_owned else 0 for name, b in blocks}

    def _digest_of(self, name: str, read: Callable[[slice], Tensor], rows_at_once: int) -> Tensor:
        block = self.live.blocks[name]
        pieces = block.row_ranges(rows_at_once)
        terms = [digest_term(name, read(rows), top, block.first_column) for rows, top in pieces]
        return sum(terms[1:], terms[0])

    def _staged_digest(self, name: str, tensor: Tensor) -> Tensor:
        known = self._staged_digests.get(name)
        return self._digest_of(name, tensor.__getitem__, len(tensor)) if known is None else known

    def _live_digest(self, name: str) -> int:
        if name not in self._live_digests:
            block = self.live.blocks[name]
            rows, *columns = block.shape
            step = rows if block.is_transposed else max(_READ_ELEMENTS // math.prod(columns), 1)
            self._live_digests[name] = int(
                self._digest_of(name, partial(self.live.read, name), step)
            )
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
