"""Named tensors from checkpoint files, one at a time, and only the block that a rank needs."""

import json
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from rollout.errors import InvalidInput

READ_BYTES = 2**22  # of whole rows, from which a shard of the columns is cut
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


class Sliceable(Protocol):
    """A tensor, or something that reads a block of one, given a slice for every dimension."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, index: tuple[slice, ...], /) -> Tensor: ...


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in an open safetensors file, of which a rank reads only its shard.

    The library's own reader would read all of its rows.
    """

    path: str
    descriptor: int
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        block = torch.empty([each.stop - each.start for each in index], dtype=self.dtype)
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if block.shape[1:] == self.shape[1:]:
            self._read_rows(block, index[0].start, row_bytes)
            return block
        # A system call for each row would cost more than the other ranks' columns do.
        count = min(max(READ_BYTES // row_bytes, 1), len(block))
        rows = torch.empty((count, *self.shape[1:]), dtype=self.dtype)
        for first in range(0, len(block), count):
            own = block[first : first + count]
            self._read_rows(rows[: len(own)], index[0].start + first, row_bytes)
            own.copy_(rows[(slice(len(own)), *index[1:])])
        return block

    def _read_rows(self, rows: Tensor, first: int, row_bytes: int) -> None:
        self._fill(rows.view(-1).view(torch.uint8).numpy().data, self.offset + first * row_bytes)

    def _fill(self, memory: memoryview, offset: int) -> None:
        while len(memory):
            if not (count := os.preadv(self.descriptor, [memory], offset)):
                raise InvalidInput(f"cannot read {self.path}: it was cut short while being read")
            memory = memory[count:]
            offset = offset + count


NamedTensors = Iterator[tuple[str, Sliceable]]


def in_full(tensor: Sliceable) -> Tensor:
    return tensor[tuple(slice(0, size) for size in tensor.shape)]


def _list_safetensors(path: str, files: ExitStack, dtypes: dict[str, torch.dtype]) -> NamedTensors:
    # Not mapped: a trainer that rewrites a mapped file would kill this process with SIGBUS.
    raw = files.enter_context(open(path, "rb"))  # noqa: SIM115
    with safe_open(path, "pt", backend="pread") as checked:
        length = int.from_bytes(raw.read(8), "little")
        header: dict[str, Any] = json.loads(raw.read(length))
        for name in checked.offset_keys():
            entry = header[name]
            if entry["shape"] and (dtype := dtypes.get(entry["dtype"])):
                offset = 8 + length + entry["data_offsets"][0]
                yield name, StoredTensor(path, raw.fileno(), offset, tuple(entry["shape"]), dtype)
            else:
                yield name, checked.get_tensor(name)


def _list_pickled(path: str) -> NamedTensors:
    for name, tensor in torch.load(path, map_location="cpu", weights_only=True).items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name!r} is not a tensor")
        yield str(name), tensor.detach()


def list_file(path: str, files: ExitStack, dtypes: dict[str, torch.dtype] = FLOATS) -> NamedTensors:
    """Tensors of `dtypes` are read only when they are sliced, which works until `files` closes."""
    is_safe = path.endswith(".safetensors")
    try:
        listed = _list_safetensors(path, files, dtypes) if is_safe else _list_pickled(path)
        # Old checkpoints carry rotary tables, which follow from the config.
        yield from (item for item in listed if not item[0].endswith(_DERIVED))
    except Exception as error:  # damaged files raise many kinds
        raise InvalidInput(f"cannot read {path}: {error}") from None


def read_files(paths: list[str]) -> NamedTensors:
    """This also reads pickled files. `Checkpoint.weight_files` lists them only if allowed."""
    for path in paths:
        with ExitStack() as files:
            yield from list_file(path, files)


def dummy_tensors(shapes: dict[str, tuple[int, ...]], device: torch.device) -> NamedTensors:
    """Random weights that are the same on every start, for one kind of device."""
    for name, shape in shapes.items():
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.empty(shape, device=device).uniform_(-0.035, 0.035, generator=generator)
        yield name, noise.add_(1) if "norm" in name else noise
