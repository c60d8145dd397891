"""Named tensors from checkpoint files, one at a time."""

import zlib
from collections.abc import Iterator

import torch
from safetensors import safe_open
from torch import Tensor

from rollout.errors import InvalidInput

NamedTensors = Iterator[tuple[str, Tensor]]

_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


def _read_safetensors(path: str) -> NamedTensors:
    # Not mapped: a trainer that rewrites a mapped file would kill this process with SIGBUS.
    with safe_open(path, "pt", backend="pread") as file:
        for name in file.offset_keys():
            yield name, file.get_tensor(name)


def _read_pickled(path: str) -> NamedTensors:
    for name, tensor in torch.load(path, map_location="cpu", weights_only=True).items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name!r} is not a tensor")
        yield str(name), tensor.detach()


def read_files(paths: list[str]) -> NamedTensors:
    """Whoever chose the paths has decided whether pickled files may be among them."""
    for path in paths:
        read = _read_safetensors if path.endswith(".safetensors") else _read_pickled
        try:
            # Old checkpoints carry rotary tables, which follow from the config.
            yield from (item for item in read(path) if not item[0].endswith(_DERIVED))
        except Exception as error:  # damaged files raise many kinds
            raise InvalidInput(f"cannot read {path}: {error}") from None


def dummy_tensors(shapes: dict[str, tuple[int, ...]], device: torch.device) -> NamedTensors:
    """Random weights that are the same on every start, for one kind of device."""
    for name, shape in shapes.items():
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.empty(shape, device=device).uniform_(-0.035, 0.035, generator=generator)
        yield name, noise.add_(1) if "norm" in name else noise
