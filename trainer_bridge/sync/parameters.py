"""A trainer's model as the tensors that a server knows: named, merged, and gathered in buckets."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rollout.errors import InvalidInput

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")  # torch.compile, activation checkpointing


@dataclass(frozen=True)
class _PeftLora:
    down: Tensor
    up: Tensor
    scale: float
    is_transposed: bool


@dataclass(frozen=True)
class Weight:
    name: str
    base: Tensor
    adapters: list[_PeftLora] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.base, "ds_shape", self.base.shape))  # ZeRO-3 leaves it empty

    @property
    def parts(self) -> list[Tensor]:
        return [self.base, *(part for lora in self.adapters for part in (lora.down, lora.up))]

    def value(self) -> Tensor:
        """Adapters are added to a copy: merging and unmerging in place would drift the base."""
        value = self.base.detach()
        for lora in self.adapters:
            change = lora.up.detach().float() @ lora.down.detach().float() * lora.scale
            value = value.float() + (change.T if lora.is_transposed else change)
        return value


def _unwrap(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"expected a DeepSpeed engine or an nn.Module, not {type(model)}")
    while list(model._modules) in (["module"], ["_orig_mod"]):
        model = next(model.children())
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        kinds = {str(config.peft_type.value) for config in model.peft_config.values()}
        if kinds != {"LORA"}:
            raise InvalidInput(f"of PEFT's methods only LoRA can be merged, not {sorted(kinds)}")
        return model.get_base_model()
    return model


def _adapters(name: str, layer: Any) -> list[_PeftLora]:
    if layer.merged or layer.disable_adapters:
        return []
    found = []
    for adapter in (each for each in layer.active_adapters if each in layer.scaling):
        is_plain = (
            not getattr(layer, "lora_variant", {}).get(adapter) and not layer.lora_bias[adapter]
        )
        if not is_plain or hasattr(layer, "parameter_name"):
            raise InvalidInput(f"{name}: only plain LoRA can be merged (no DoRA, no lora_bias)")
        if adapter in layer.lora_embedding_A:
            down = layer.lora_embedding_A[adapter]
            up = layer.lora_embedding_B[adapter]
            is_transposed = True
        else:
            down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
            is_transposed = layer.fan_in_fan_out
        found.append(_PeftLora(down, up, layer.scaling[adapter], is_transposed))
    return found


def _walk(module: Any, prefix: str) -> Iterator[Weight]:
    if hasattr(module, "lora_A") and "base_layer" in module._modules:
        for key, parameter in module.base_layer.named_parameters():
            yield Weight(
                prefix + key, parameter, _adapters(prefix, module) if key == "weight" else []
            )
    elif "modules_to_save" in module._modules:  # PEFT trains a copy of the whole module
        active = [] if module.disable_adapters else module.active_adapters
        copies = [module.modules_to_save[name] for name in active if name in module.modules_to_save]
        yield from _walk(copies[0] if copies else module.original_module, prefix)
    else:
        for key, parameter in module.named_parameters(recurse=False):
            yield Weight(prefix + key, parameter)
        for key, child in module._modules.items():
            if child is not None:
                yield from _walk(child, prefix if key in _WRAPPERS else f"{prefix}{key}.")


def list_weights(model: Any, rename: Callable[[str], str | None] | None) -> list[Weight]:
    """Tied weights come once, under their first name."""
    weights: dict[tuple[int, ...], Weight] = {}
    for weight in _walk(_unwrap(model), ""):
        if hasattr(weight.base, "full_tensor"):
            raise InvalidInput(f"{weight.name} is a DTensor: only ZeRO's sharding is gathered")
        if name := rename(weight.name) if rename else weight.name:
            weights.setdefault(
                tuple(map(id, weight.parts)), Weight(name, weight.base, weight.adapters)
            )
    if not weights:
        raise InvalidInput("the model has no parameters to push")
    return list(weights.values())


def size_of(weights: list[Weight], dtype: torch.dtype) -> int:
    return sum(math.prod(weight.shape) for weight in weights) * dtype.itemsize


def into_buckets(weights: list[Weight], dtype: torch.dtype, limit: int) -> list[list[Weight]]:
    """A tensor above the limit is a bucket by itself."""
    buckets: list[list[Weight]] = []
    room = 0
    for weight in weights:
        if (size := size_of([weight], dtype)) > room:
            buckets.append([])
            room = limit
        buckets[-1].append(weight)
        room -= size
    return buckets


@contextlib.contextmanager
def gathered(bucket: list[Weight]) -> Iterator[None]:
    """Collective under ZeRO-3. Inside, the bucket's parameters are whole."""
    parts = {id(part): part for weight in bucket for part in weight.parts}
    if sharded := [part for part in parts.values() if hasattr(part, "ds_id")]:
        import deepspeed

        with deepspeed.zero.GatheredParameters(sharded):
            yield
    else:
        yield
