"""A trainer's model as the tensors that a server knows: named, merged, and gathered in buckets."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from rollout.errors import InvalidInput
from rollout.models.names import HEAD, ROUTER_BIAS
from trainer_bridge.sync.peft_layers import (
    Change,
    changes_of,
    check_configs,
    is_peft_layer,
    module_in_use,
)

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")  # torch.compile, activation checkpointing


@dataclass(frozen=True)
class Weight:
    name: str
    base: Tensor
    changes: list[Change] = field(default_factory=list)
    original: Tensor | None = None  # what `base` is a copy of, under `modules_to_save`
    untied_from: str | None = None  # the weight that it was tied to, until PEFT changed either

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.base, "ds_shape", self.base.shape))  # ZeRO-3 leaves it empty

    @property
    def parts(self) -> list[Tensor]:
        return [self.base, *(part for change in self.changes for part in change.parts)]

    def value(self) -> Tensor:
        """Adapters are added to a copy: merging and unmerging in place would drift the base."""
        value = self.base.detach()
        for change in self.changes:
            value = change.applied_to(value)
        return value


def without_wrappers(model: Any) -> Any:
    """The model inside a DeepSpeed engine, DDP or `torch.compile`."""
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"expected a DeepSpeed engine or an nn.Module, not {type(model)}")
    while list(model._modules) in (["module"], ["_orig_mod"]):
        model = next(model.children())
    return model


def unwrap(model: Any) -> nn.Module:
    check_configs(model := without_wrappers(model))
    is_peft = hasattr(model, "peft_config") and hasattr(model, "get_base_model")
    return model.get_base_model() if is_peft else model


def _walk(module: Any, prefix: str) -> Iterator[Weight]:
    if is_peft_layer(module):
        changes = changes_of(prefix.removesuffix("."), module)
        # Layers nest, one for each of a module's targeted parameters.
        for weight in _walk(module.base_layer, prefix):
            own = [change for key, change in changes if prefix + key == weight.name]
            yield replace(weight, changes=weight.changes + own)
    elif module._modules.keys() & {"modules_to_save", "token_adapter"}:
        originals = {each.name: each.base for each in _walk(module.original_module, prefix)}
        for weight in _walk(module_in_use(module), prefix):
            yield replace(weight, original=originals.get(weight.name))
    else:
        for key, parameter in module.named_parameters(recurse=False):
            yield Weight(prefix + key, parameter)
        if (bias := module._buffers.get(ROUTER_BIAS)) is not None:
            yield Weight(prefix + ROUTER_BIAS, bias)
        for key, child in module._modules.items():
            if child is not None:
                yield from _walk(child, prefix if key in _WRAPPERS else f"{prefix}{key}.")


def _identity(weight: Weight) -> Hashable:
    """Equal for weights that stay equal as they train.

    `ensure_weight_tying` gives the head parameters of its own, which are transposed views of the
    embedding's A and B. They are therefore compared by address, which a ZeRO-3 parameter lacks.
    """
    memory = (id(part) if hasattr(part, "ds_id") else part.data_ptr() for part in weight.parts[1:])
    scales = (getattr(change, "scale", None) for change in weight.changes)
    return id(weight.base), frozenset(memory), tuple(scales)


def _check(weight: Weight) -> None:
    if hasattr(weight.base, "full_tensor"):
        raise InvalidInput(f"{weight.name} is a DTensor: only ZeRO's sharding is gathered")
    if not weight.base.is_floating_point() or weight.base.itemsize == 1:
        raise InvalidInput(
            f"{weight.name} is {weight.base.dtype}: quantized weights cannot be sent"
        )


def list_weights(model: Any, rename: Callable[[str], str | None] | None) -> list[Weight]:
    """Tied weights come once, under their first name."""
    weights: dict[Hashable, Weight] = {}
    first_names: dict[int, str] = {}
    for weight in _walk(unwrap(model), ""):
        if name := rename(weight.name) if rename else weight.name:
            _check(weight)
            source = weight.base if weight.original is None else weight.original
            named = replace(weight, name=name, untied_from=first_names.get(id(source)))
            first_names.setdefault(id(source), name)
            weights.setdefault(_identity(weight), named)
    if not weights:
        raise InvalidInput("the model has no parameters to push")
    return list(weights.values())


def check_ties(weights: list[Weight], servers: Iterable[dict[str, Any]]) -> None:
    """Refuse a head that PEFT has untied at the first push, before training makes it differ."""
    untied = next((w for w in weights if w.untied_from and w.name == HEAD), None)
    if untied and any(info.get("tie_word_embeddings") for info in servers):
        raise InvalidInput(
            f"the server ties {HEAD} to {untied.untied_from}, but the adapter's target_modules, "
            "modules_to_save or trainable_token_indices train them apart. Set ensure_weight_tying "
            "(ZeRO undoes it for target_modules), or start the server with "
            """--load-format dummy --json-model-override-args '{"tie_word_embeddings": false}'"""
        )


def sent_dtype(weight: Weight, serving: torch.dtype) -> torch.dtype:
    return torch.float32 if weight.name.endswith(ROUTER_BIAS) else serving


def size_of(weights: list[Weight], dtype: torch.dtype) -> int:
    return sum(math.prod(weight.shape) for weight in weights) * dtype.itemsize


def into_buckets(weights: list[Weight], dtype: torch.dtype, limit: int) -> list[list[Weight]]:
    """A tensor above the limit is a bucket by itself. So are those of another dtype, together."""
    buckets: list[list[Weight]] = []
    room = 0
    others = [weight for weight in weights if sent_dtype(weight, dtype) != dtype]
    for weight in (each for each in weights if sent_dtype(each, dtype) == dtype):
        if (size := size_of([weight], dtype)) > room:
            buckets.append([])
            room = limit
        buckets[-1].append(weight)
        room -= size
    return [*buckets, others] if others else buckets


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
