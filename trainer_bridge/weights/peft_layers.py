"""What PEFT's layers do to the weights that they wrap. PEFT itself is never imported."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from rollout.checkpoint.lora_fields import check_fields
from rollout.errors import InvalidInput

# These variants train differently, and compute what plain LoRA does.
_PLAIN_VARIANTS = ("MiCALinearVariant", "MiCAEmbeddingVariant", "VeloraLinearVariant")


@dataclass(frozen=True)
class Change:
    """What one adapter does to one parameter of the base."""

    tensors: list[Tensor]
    scale: float

    def applied_to(self, value: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class LowRank(Change):
    """LoRA on a linear layer or an embedding. The tensors are A and B."""

    is_transposed: bool

    def applied_to(self, value: Tensor) -> Tensor:
        down, up = (tensor.float() for tensor in self.tensors)
        change = (up @ down).mul_(self.scale)
        return (change.T if self.is_transposed else change).add_(value)


class _LoraBias(Change):
    def applied_to(self, value: Tensor) -> Tensor:
        return value.float() + self.tensors[0].float() * self.scale


@dataclass(frozen=True)
class _ParameterLora(Change):
    """`target_parameters`, as on fused experts. Only PEFT knows its version's layout of A and B."""

    layer: Any
    adapter: str

    def applied_to(self, value: Tensor) -> Tensor:
        down, up = ({self.adapter: SimpleNamespace(weight=tensor)} for tensor in self.tensors)
        layer = copy.copy(self.layer)  # to read the gathered tensors in place of its shards
        vars(layer).update(lora_A=down, lora_B=up, get_param=lambda: value)
        return value.float() + layer.get_delta_weight(self.adapter).view_as(value)


@dataclass(frozen=True)
class _TokenRows(Change):
    """`trainable_token_indices`: rows that replace the base's."""

    indices: list[int]

    def applied_to(self, value: Tensor) -> Tensor:
        value = value.clone()
        value[self.indices] = self.tensors[0].to(value)
        return value


def is_peft_name(name: str) -> bool:
    return not {"base_layer", "lora_A", "modules_to_save"}.isdisjoint(name.split("."))


def is_peft_layer(module: Any) -> bool:
    return "base_layer" in module._modules and hasattr(module, "active_adapters")


def _adapters_in_use(layer: Any) -> list[str]:
    """A merged adapter is in the base already."""
    return [] if layer.merged or layer.disable_adapters else layer.active_adapters


def check_configs(model: Any) -> None:
    """Refuse an adapter in use that cannot be merged. The model may be any module."""
    if configs := getattr(model, "peft_config", None):
        layers = filter(is_peft_layer, model.modules())
        in_use = {adapter for layer in layers for adapter in _adapters_in_use(layer)}
        for adapter, config in configs.items():
            if adapter in in_use or config.is_prompt_learning or config.is_adaption_prompt:
                check_fields(vars(config), can_merge=True)


def _lora_changes(name: str, layer: Any, adapter: str) -> dict[str, Change]:
    variant = getattr(layer, "lora_variant", {}).get(adapter)
    if variant and type(variant).__name__ not in _PLAIN_VARIANTS:
        raise InvalidInput(f"{name}: PEFT's {type(variant).__name__} cannot be merged")
    scale = layer.scaling[adapter]
    if adapter in layer.lora_embedding_A:
        down, up = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
        return {"weight": LowRank([down, up], scale, is_transposed=True)}
    down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    if hasattr(layer, "parameter_name"):
        return {layer.parameter_name: _ParameterLora([down, up], scale, layer, adapter)}
    if down.dim() > 2 or not hasattr(layer.get_base_layer(), "weight"):
        kind = type(layer.get_base_layer()).__name__
        raise InvalidInput(f"{name}: LoRA on a {kind} cannot be merged; see target_modules")
    changes: dict[str, Change] = {"weight": LowRank([down, up], scale, layer.fan_in_fan_out)}
    if (bias := layer.lora_B[adapter].bias) is not None:
        if getattr(layer.get_base_layer(), "bias", None) is None:
            raise InvalidInput(f"{name}: lora_bias cannot be merged into a layer without a bias")
        changes["bias"] = _LoraBias([bias], scale)
    return changes


def changes_of(name: str, layer: Any) -> list[tuple[str, Change]]:
    """What a layer's active adapters change, each with the name of the base layer's parameter."""
    is_lora = hasattr(layer, "lora_A")
    if not is_lora and not hasattr(layer, "trainable_tokens_delta"):
        raise InvalidInput(f"{name}: of PEFT's methods only LoRA is supported, not {type(layer)}")
    if layer.merged and layer.disable_adapters:
        raise InvalidInput(f"{name}: its adapter is disabled but still merged; unmerge it first")
    changes: list[tuple[str, Change]] = []
    for adapter in _adapters_in_use(layer):
        if is_lora and adapter in layer.scaling:
            changes += _lora_changes(name, layer, adapter).items()
        elif not is_lora and adapter in layer.trainable_tokens_delta:
            rows = layer.trainable_tokens_delta[adapter]
            changes.append(("weight", _TokenRows([rows], 1.0, layer.token_indices[adapter])))
    return changes


def module_in_use(wrapper: Any) -> Any:
    """The module that a wrapper of `modules_to_save` or `trainable_token_indices` calls."""
    active = [] if wrapper.disable_adapters else wrapper.active_adapters
    if "token_adapter" in wrapper._modules:
        return wrapper.token_adapter if active else wrapper.original_module
    copies = [wrapper.modules_to_save[name] for name in active if name in wrapper.modules_to_save]
    return copies[0] if copies else wrapper.original_module
