"""A trainer's model as whole tensors under checkpoint names, however it is wrapped or sharded."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from rollout.errors import InvalidInput
from rollout.models.names import ROUTER_BIAS, without_wrapper_names
from rollout.models.weights import held_dtype
from trainer_bridge.weights import peft_layers, sharding


@dataclass(frozen=True)
class Weight:
    """One tensor of the checkpoint: a parameter, and what PEFT adds to it."""

    name: str
    base: Tensor
    changes: list[peft_layers.Change] = field(default_factory=list)
    original: Tensor | None = None  # the parameter that `modules_to_save` copied to make `base`
    untied_from: str | None = None  # the weight that it was tied to, until PEFT changed either

    @property
    def shape(self) -> tuple[int, ...]:
        return sharding.full_shape(self.base)

    @property
    def device(self) -> torch.device:
        return sharding.compute_device(self.base)

    @property
    def adapter_tensors(self) -> list[Tensor]:
        return [tensor for change in self.changes for tensor in change.tensors]

    def merged(self) -> Tensor:
        """Call it on a gathered weight. It merges into a copy, since unmerging would drift."""
        value = self.base.detach()
        with torch.autocast(value.device.type, enabled=False):
            for change in self.changes:
                value = change.applied_to(value)
        return value


@contextlib.contextmanager
def gathered(weights: list[Weight], dtype: torch.dtype | None = None) -> Iterator[list[Weight]]:
    """Collective: the weights with whole tensors, which last until the block ends.

    `dtype` is what the caller will cast them to. A merge needs the base's own precision.
    """

    def whole(weight: Weight) -> Weight:
        cast = held_dtype(weight.name, dtype) if dtype and not weight.changes else None
        changes = [
            replace(change, tensors=list(map(sharding.unsharded, change.tensors)))
            for change in weight.changes
        ]
        return replace(weight, base=sharding.unsharded(weight.base, cast), changes=changes)

    with sharding.zero3_gathered(x for each in weights for x in (each.base, *each.adapter_tensors)):
        result = list(map(whole, weights))
        try:
            yield result
        finally:
            result.clear()  # the caller's variable would keep them during the next gather


def into_buckets(weights: list[Weight], dtype: torch.dtype, limit: int) -> list[list[Weight]]:
    """Each bucket has one dtype and at most `limit` bytes, unless it is a single tensor."""
    buckets: list[list[Weight]] = []
    for own_dtype in dict.fromkeys(held_dtype(weight.name, dtype) for weight in weights):
        room = 0
        for weight in (each for each in weights if held_dtype(each.name, dtype) == own_dtype):
            # A base that is merged is gathered in its own dtype, which may be wider.
            itemsize = max(own_dtype.itemsize, weight.base.itemsize if weight.changes else 0)
            if (size := math.prod(weight.shape) * itemsize) > room:
                buckets.append([])
                room = limit
            buckets[-1].append(weight)
            room -= size
    return buckets


def _walk(module: Any, prefix: str) -> Iterator[Weight]:
    if peft_layers.is_peft_layer(module):
        changes = peft_layers.changes_of(prefix.removesuffix("."), module)
        # PEFT nests one layer for each targeted parameter of a module.
        for weight in _walk(module.base_layer, prefix):
            own = [change for key, change in changes if prefix + key == weight.name]
            yield replace(weight, changes=weight.changes + own)
    elif module._modules.keys() & {"modules_to_save", "token_adapter"}:
        originals = {each.name: each.base for each in _walk(module.original_module, prefix)}
        for weight in _walk(peft_layers.module_in_use(module), prefix):
            yield replace(weight, original=originals.get(weight.name))
    else:
        for key, parameter in module.named_parameters(recurse=False):
            yield Weight(prefix + key, parameter)
        if (bias := module._buffers.get(ROUTER_BIAS)) is not None:
            yield Weight(prefix + ROUTER_BIAS, bias)
        for key, child in module._modules.items():
            if child is not None:
                yield from _walk(child, f"{prefix}{key}.")


def _state_dict_entry(name: str, tensor: Any) -> Weight:
    if peft_layers.is_peft_name(name):
        raise InvalidInput(
            f"{name}: a state dict lacks its adapter's scale, so pass the PEFT model"
        )
    if not isinstance(tensor, Tensor) or not tensor.numel():
        raise InvalidInput(f"{name} holds no values. Under ZeRO-3, pass the engine itself")
    return Weight(name, tensor)


def _tie_key(weight: Weight) -> Hashable:
    """A key that is equal for weights that stay equal as they train.

    It compares memory, because a state dict holds a tied weight as two tensors, and PEFT's
    `ensure_weight_tying` gives the head transposed views of the embedding's A and B.
    """
    adapter = frozenset(map(sharding.memory_key, weight.adapter_tensors))
    scales = tuple(change.scale for change in weight.changes)
    return sharding.memory_key(weight.base), weight.shape, adapter, scales


def _without_wrappers(model: Any) -> Any:
    """The model inside a DeepSpeed engine, DDP or `torch.compile`."""
    while list(getattr(model, "_modules", ())) in (["module"], ["_orig_mod"]):
        model = next(model.children())
    return model


class WeightSource:
    """Reads a module, a DeepSpeed engine or a state dict. Every call sees its present weights.

    It may be wrapped by DDP, PEFT, `torch.compile` and activation checkpointing, and sharded by
    ZeRO or as DTensors. To save a model, iterate on every rank and write on one:

    >>> for name, tensor in WeightSource(engine).tensors(): ...
    """

    def __init__(self, model: Any, rename: Callable[[str], str | None] | None = None) -> None:
        """`rename` maps a parameter's name to the checkpoint's, or to None to leave it out."""
        if not isinstance(model, nn.Module | Mapping):
            raise InvalidInput(
                f"expected a DeepSpeed engine, an nn.Module or a state dict, not {type(model)}"
            )
        self._model = _without_wrappers(model)
        self._rename = rename or (lambda name: name)

    @property
    def network(self) -> Any:
        """The model inside all wrappers, PEFT's included."""
        is_peft = hasattr(self._model, "peft_config") and hasattr(self._model, "get_base_model")
        return self._model.get_base_model() if is_peft else self._model

    def _listed(self) -> Iterator[Weight]:
        if isinstance(self._model, Mapping):
            return (_state_dict_entry(*item) for item in self._model.items())
        sharding.expose_shards(self._model)
        peft_layers.check_configs(self._model)
        return _walk(self.network, "")

    def weights(self) -> list[Weight]:
        """List the weights without gathering them. Tied ones come once, under their first name."""
        weights: dict[Hashable, Weight] = {}
        first_names: dict[Hashable, str] = {}
        for weight in self._listed():
            if not (name := self._rename(without_wrapper_names(weight.name))):
                continue
            if not weight.base.is_floating_point() or weight.base.itemsize == 1:
                raise InvalidInput(
                    f"{name} is {weight.base.dtype}: quantized weights cannot be sent"
                )
            memory = sharding.memory_key(
                weight.base if weight.original is None else weight.original
            )
            named = replace(weight, name=name, untied_from=first_names.get(memory))
            first_names.setdefault(memory, name)
            weights.setdefault(_tie_key(weight), named)
        if not weights:
            raise InvalidInput("the model has no parameters to push")
        return list(weights.values())

    def config(self) -> Any:
        """The config of the outermost transformers model that holds listed weights, or None."""
        listed = {id(weight.base) for weight in self.weights()}
        for module in () if isinstance(self.network, Mapping) else self.network.modules():
            config = getattr(module, "config", None)
            if hasattr(config, "get_text_config") and listed & set(map(id, module.parameters())):
                return config
        return None

    def tensors(self, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """Collective: a host copy of each whole tensor, with LoRA merged, in `dtype` or its own.

        Every rank must iterate to the end. One tensor is gathered at a time.
        """
        return _host_copies(self.weights(), dtype)

    def adapter_state_dict(self) -> dict[str, Tensor]:
        """Collective: host copies of the adapter's tensors, and of whatever else trains.

        The names are the PEFT model's own, for its `save_pretrained(folder, state_dict=...)`.
        """
        adapter = {id(tensor) for weight in self.weights() for tensor in weight.adapter_tensors}
        if not adapter:
            raise InvalidInput("the model has no active, unmerged LoRA adapter")
        named = self._model.named_parameters(remove_duplicate=False)
        own = [(name, x) for name, x in named if x.requires_grad or id(x) in adapter]
        return dict(_host_copies([Weight(without_wrapper_names(name), x) for name, x in own], None))


def _host_copies(weights: list[Weight], dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
    for weight in weights:
        own_dtype = held_dtype(weight.name, dtype or weight.base.dtype)
        with gathered([weight], own_dtype) as whole:
            tensor = whole[0].merged().to("cpu", own_dtype, copy=True)
        yield weight.name, tensor.contiguous()
