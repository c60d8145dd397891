"""LoRA adapters in PEFT's format, added to the GEMMs of the rows that chose them."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rollout.checkpoint.checksum import format_checksum, tensor_digest
from rollout.checkpoint.tensors import NamedTensors
from rollout.engine.scheduling.plan import Chunk
from rollout.errors import InvalidInput
from rollout.kernels.interface import Kernels, Lora, LoraBatch
from rollout.models.adapters import by_projection, on_device
from rollout.models.weights import LiveWeights
from rollout.protocol.commands import AdapterChanges
from rollout.protocol.weight_commands import LoadAdapter
from rollout.runtime import cuda

_NAME = re.compile(r"(?:base_model\.model\.)?(model\.[\w.]+)\.lora_([AB])\.weight")


def _scale(module: str, rank: int, command: LoadAdapter) -> float:
    alpha = command.module_alphas.get(module, rank if command.alpha is None else command.alpha)
    return alpha / (rank**0.5 if command.is_rank_stabilised else rank)


def _read(command: LoadAdapter, tensors: NamedTensors) -> dict[str, dict[str, Tensor]]:
    modules = defaultdict[str, dict[str, Tensor]](dict)
    digests = []
    for name, stored in tensors:
        if not (found := _NAME.fullmatch(name)) or len(stored.shape) != 2 or 0 in stored.shape:
            raise InvalidInput(f"{name!r} is not a LoRA matrix of an attention or MLP projection")
        tensor = modules[found[1]][found[2]] = stored[
            slice(0, stored.shape[0]), slice(0, stored.shape[1])
        ].float()
        digests.append(tensor_digest(name, tensor) if command.checksum else 0)
    if not modules:
        raise InvalidInput("the adapter holds no tensors")
    if command.checksum not in (None, format_checksum(digests)):
        raise InvalidInput(
            f"the adapter has checksum {format_checksum(digests)}, not {command.checksum!r}"
        )
    return modules


def _scaled(
    command: LoadAdapter, tensors: NamedTensors, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor, Tensor]]:
    for module, halves in _read(command, tensors).items():
        if len(halves) < 2:
            raise InvalidInput(f"{module!r} lacks one of its two matrices")
        down, up = halves["A"], halves["B"] * _scale(module, len(halves["A"]), command)
        if not all(x.to(dtype).isfinite().all() for x in (down, up)):
            raise InvalidInput(f"{module!r} has values that are not finite")
        yield module, down, up


class LoraPool:
    """The loaded adapters, by their keys."""

    def __init__(self, weights: LiveWeights, kernels: Kernels) -> None:
        self._default = 0  # the key for chunks that name no adapter
        self._weights = weights
        self._kernels = kernels
        self._unpacked: dict[int, list[tuple[Tensor, Tensor] | None]] = {}  # by projection
        self._packed: dict[int, Lora] = {}
        self._by_handle: dict[int, Lora] = {}

    def load(self, command: LoadAdapter, tensors: NamedTensors) -> None:
        """Read and check an adapter. This may run off the step loop."""
        dtype = self._kernels.activation_dtype
        modules = _scaled(command, tensors, dtype)
        self._unpacked[command.key] = by_projection(modules, self._weights, dtype)

    def apply(self, changes: AdapterChanges) -> None:
        self._default = changes.default
        for key, successor in changes.replaced.items():
            self.drop(key)
            self._unpacked[key] = self._unpacked.pop(successor)  # no request has used it yet

    def drop(self, key: int) -> None:
        self._unpacked.pop(key, None)
        if lora := self._packed.pop(key, None):
            del self._by_handle[lora.handle]

    def _on_device(self, key: int) -> Lora:
        """An adapter is packed at its first use, since that needs the step loop's threads."""
        if key not in self._packed:
            lora = self._packed[key] = on_device(self._unpacked.pop(key), self._kernels)
            self._by_handle[lora.handle] = lora
        return self._packed[key]

    def for_step(self, plan: list[Chunk], size: int) -> LoraBatch | None:
        """Which adapter each of the step's tokens has, padded to `size` tokens."""
        keys = [chunk.adapter or self._default for chunk in plan]
        if not (used := {key: self._on_device(key) for key in set(keys) - {0}}):
            return None
        by_chunk = [used[key].handle if key else 0 for key in keys]
        handles = np.repeat(by_chunk, [len(chunk.tokens) for chunk in plan])
        handles = np.pad(handles, (0, size - len(handles)))
        ranks = tuple(map(max, zip(*(lora.ranks for lora in used.values()), strict=True)))
        return LoraBatch(
            cuda.upload(handles, np.int64, self._kernels.device), ranks, self._by_handle
        )
