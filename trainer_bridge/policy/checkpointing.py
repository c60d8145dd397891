"""Under activation checkpointing, the exact pass is the forward pass.

A checkpointed layer keeps nothing of its forward pass but the output, and the exact pass has
computed that. Autograd, DDP, ZeRO and FSDP2 still need to see the layer run. So it runs on shapes
alone, and its own modules do their arithmetic only once, when the backward pass recomputes them.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_MARK = "_rollout_is_activation"
_NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return (
        tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)
    )


def _blank_maker(result: Any) -> Callable[[], Any]:
    """Floats are left unset. Integers may be used as indices, so they keep their valid values."""
    if isinstance(result, list | tuple):
        kind, makers = type(result), list(map(_blank_maker, result))
        return lambda: kind([make() for make in makers])
    if not isinstance(result, Tensor):
        return lambda: result
    if not result.is_floating_point():
        return result.clone().clone
    shape, strides, dtype, device = result.shape, result.stride(), result.dtype, result.device
    return lambda: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _has_activation(args: Any) -> bool:
    return any(
        _has_activation(x) if isinstance(x, list | tuple) else hasattr(x, _MARK) for x in args
    )


class _ShapesOnly(TorchDispatchMode):
    """An operation on activations runs once for each signature, and then returns blanks.

    Layers repeat their signatures, so little more than the first layer is computed. What does not
    derive from the layer's input, such as a wrapper's gather of the weights, runs as usual.
    """

    def __init__(self) -> None:
        super().__init__()
        self.blanks: dict[Any, Callable[[], Any]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _has_activation(args):
            return op(*args, **kwargs)
        is_pure = op.namespace == "aten" and not (op.is_view or op._schema.is_mutable)
        if types or not is_pure or _NEEDS_VALUES.intersection(op.tags):
            result = op(*args, **kwargs)
        elif blank := self.blanks.get(key := (op, _signature((args, tuple(kwargs.items()))))):
            result = blank()
        else:
            self.blanks[key] = _blank_maker(result := op(*args, **kwargs))
        for each in (result,) if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(each, Tensor):
                setattr(each, _MARK, True)
        return result


class _WithValues(torch.autograd.Function):
    """Returns `values`, and passes their gradient to `blank`."""

    @staticmethod
    def forward(ctx: Any, blank: Tensor, values: Tensor) -> Tensor:
        return values.to(blank.dtype).view_as(blank)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _checkpoint_attribute(layer: Any) -> str | None:
    """Where a layer keeps the function that checkpoints it, if that recomputes all of it."""
    if "checkpoint_fn" in vars(layer):  # torch's `checkpoint_wrapper`
        name = "checkpoint_fn"
    elif getattr(layer, "gradient_checkpointing", False) and layer.training:
        name = "_gradient_checkpointing_func"
    else:
        return None
    function = getattr(layer, name)
    maker = getattr(getattr(function, "func", None), "__module__", "")
    is_known = maker in ("torch.utils.checkpoint", "transformers.modeling_utils")
    is_selective = is_known and "context_fn" in function.keywords  # it keeps some results
    return name if is_known and not is_selective else None


def checkpointed_layers(layers: nn.ModuleList) -> set[int]:
    return {index for index, layer in enumerate(layers) if _checkpoint_attribute(layer)}


def _skipping_forward(checkpoint: Any, output: Tensor, mode: _ShapesOnly) -> Callable[..., Tensor]:
    def skipping(forward: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
        calls = itertools.count()

        def run(hidden: Tensor, *others: Any, **own: Any) -> Tensor:
            if next(calls):
                return forward(hidden, *others, **own)
            setattr(hidden, _MARK, True)
            with mode:
                return forward(hidden, *others, **own)

        return _WithValues.apply(checkpoint(run, *args, **options), output)

    return skipping


@contextlib.contextmanager
def with_exact_outputs(layers: nn.ModuleList, outputs: dict[int, Tensor]) -> Iterator[None]:
    """For one call of the model, the layers with these indices return these outputs."""
    mode = _ShapesOnly()
    with contextlib.ExitStack() as restore:
        restore.callback(mode.blanks.clear)  # the graph holds the mode until its backward pass
        for index, output in outputs.items():
            layer, name = layers[index], _checkpoint_attribute(layers[index])
            assert name is not None
            restore.callback(setattr, layer, name, checkpoint := getattr(layer, name))
            setattr(layer, name, _skipping_forward(checkpoint, output, mode))
        yield
