"""Hooks that make a layer compute what the exact pass did, in a call that carries a tree.

Routers take the exact pass's experts, recurrent mixers follow the tree's paths, and noise is off.
The hooks stay on the modules, because activation checkpointing calls those again in the backward
pass. In any other call they do nothing.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from rollout.protocol.model_spec import ExpertsSpec, ModelSpec
from trainer_bridge.policy.attention import KEYWORD
from trainer_bridge.policy.tree import PrefixTree


class TreeCall:
    """What one call's hooks need. No dataclass, or DDP and FSDP2 would copy and cast its fields."""

    def __init__(self, tree: PrefixTree) -> None:
        self.tree = tree
        self.routes: dict[nn.Module, tuple[ExpertsSpec, Tensor]] = {}  # by router


class _LayerContext(threading.local):
    """The call that a layer is in. transformers passes no keyword arguments to routers."""

    call: TreeCall | None = None


_context = _LayerContext()


def _enter_layer(layer: nn.Module, args: Any, options: dict[str, Any]) -> None:
    _context.call = options.get(KEYWORD)


def _leave_layer(layer: nn.Module, args: Any, options: dict[str, Any], output: Tensor) -> None:
    """A layer is recomputed just after its output's gradient arrives, so enter the call again."""
    call, _context.call = options.get(KEYWORD), None
    if output.requires_grad:
        output.register_hook(lambda _: setattr(_context, "call", call))


def _is_noisy(module: nn.Module) -> bool:
    """Dropout, Mixtral's jitter of the router's input, and NEFTune on the embeddings."""
    rate = module.p if isinstance(module, nn.Dropout) else getattr(module, "jitter_noise", 0)
    return bool(rate) or hasattr(module, "neftune_noise_alpha")


@contextlib.contextmanager
def without_noise(network: nn.Module) -> Iterator[None]:
    """For the forward pass. `_hush` does the same in a layer that is recomputed."""
    noisy = [each for each in network.modules() if each.training and _is_noisy(each)]
    try:
        for each in noisy:
            each.training = False
        yield
    finally:
        for each in noisy:
            each.training = True


def _hush(module: nn.Module, args: Any, options: Any) -> None:
    if _context.call and module.training:
        vars(module).update(training=False, _is_hushed=True)


def _unhush(module: nn.Module, args: Any, options: Any, output: Any) -> None:
    if vars(module).pop("_is_hushed", False):
        module.training = True


def _force_routes(router: nn.Module, args: Any, options: Any, output: Any) -> Any:
    """The router's own choice could differ in a near tie, and would then train other experts."""
    if _context.call is None:
        return None
    (logits, own_gates, _), (spec, chosen) = output, _context.call.routes[router]
    scores = logits.float().sigmoid() if spec.sigmoid else logits.float().softmax(-1)
    gates = scores.gather(1, chosen)
    gates = gates / (gates.sum(-1, keepdim=True) + 1e-20) if spec.normalises else gates
    scale = spec.sigmoid.routed_scaling_factor if spec.sigmoid else 1
    return logits, (gates * scale).to(own_gates.dtype), chosen


def _unfold_paths(mixer: nn.Module, args: Any, options: dict[str, Any]) -> Any:
    """transformers' recurrence cannot branch, so it gets each path to a leaf as a padded row."""
    if _context.call is None:
        return None
    return (), {"hidden_states": options["hidden_states"][0, _context.call.tree.leaf_paths[0]]}


def _fold_paths(mixer: nn.Module, args: Any, options: Any, output: Tensor) -> Tensor | None:
    return output.flatten(0, 1)[None, _context.call.tree.leaf_paths[1]] if _context.call else None


def _hook(module: nn.Module, before: Callable[..., Any] | None, after: Callable[..., Any]) -> None:
    """Register once. Ours run next to the forward, inside the hooks of ZeRO and FSDP2."""
    if after not in module._forward_hooks.values():
        # A recomputation ends early by an exception.
        always = after is _unhush
        module.register_forward_hook(after, prepend=True, with_kwargs=True, always_call=always)
        if before:
            module.register_forward_pre_hook(before, with_kwargs=True)


def _hook_layer(layer: nn.Module, hooks: list[Any]) -> None:
    """A dense layer without noise needs no hook."""
    hooks += [(each, _hush, _unhush) for each in layer.modules() if _is_noisy(each)]
    for hook in [*hooks, (layer, _enter_layer, _leave_layer)] if hooks else ():
        _hook(*hook)


def prepare_tower(tower: Any) -> None:
    for block in tower.blocks:
        _hook_layer(block, [])


def prepare_call(
    spec: ModelSpec, layers: Any, tree: PrefixTree, routes: dict[int, Tensor]
) -> TreeCall:
    """Hook those of transformers' `layers` that need it."""
    call = TreeCall(tree)
    for index, (layer, kind) in enumerate(zip(layers, spec.layers, strict=True)):
        hooks: list[Any] = []
        if mixer := getattr(layer, "linear_attn", None):
            hooks.append((mixer, _unfold_paths, _fold_paths))
        if isinstance(block := kind.feed_forward, ExpertsSpec):
            router = layer.mlp.router if block.is_biased else layer.mlp.gate
            call.routes[router] = block, routes[index].long()
            hooks.append((router, None, _force_routes))
        _hook_layer(layer, hooks)
    return call
