"""The same tree through the user's own modules, which gives the exact values their gradients.

The modules are called as in any forward pass, so DeepSpeed's and PEFT's hooks work. For the length
of a call, attention follows the tree, routers choose the exact pass's experts, and the head makes
no logits until the backward pass.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rollout.protocol.model_spec import ExpertsSpec, ModelSpec
from trainer_bridge.policy.exact import ExactValues, rows_at_once
from trainer_bridge.policy.tree import PrefixTree

_ATTENTION = "rollout_tree"
_TREE: ContextVar[PrefixTree] = ContextVar("tree")


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Each is [1, heads, packed, size]. Returns [1, packed, heads, size]."""
    segments = _TREE.get().segments
    window, sinks = options.get("sliding_window"), options.get("s_aux")
    queries, keys, values = (x.split([s.length for s in segments], 2) for x in (query, key, value))
    results = []
    for segment, own in zip(segments, queries, strict=True):
        seen = [torch.cat([each[index] for index in segment.path], 2) for each in (keys, values)]
        allowed = None
        if segment.position or window or sinks is not None:
            places = torch.arange(segment.position + segment.length, device=query.device)
            distance = places[segment.position :, None] - places
            allowed = (distance >= 0) & (distance < (window or len(places)))
        if sinks is not None and allowed is not None:  # one more key, with a value of zero
            scores = torch.where(allowed, 0, -torch.inf).to(own).expand(len(sinks), -1, -1)
            allowed = torch.cat([scores, sinks[:, None, None].expand(-1, segment.length, 1)], 2)
            seen = [F.pad(each, (0, 0, 0, 1)) for each in seen]
        results.append(
            F.scaled_dot_product_attention(
                own, seen[0], seen[1], allowed, is_causal=allowed is None,
                scale=options.get("scaling"), enable_gqa=True,
            )
        )  # fmt: skip
    return torch.cat(results, 2).transpose(1, 2), None


AttentionInterface.register(_ATTENTION, _attend)


def _along_paths(
    forward: Callable[..., Tensor], tree: PrefixTree, hidden_states: Tensor, **_: Any
) -> Tensor:
    """transformers' recurrence cannot branch, so it takes each path to a leaf as a padded row."""
    parents = {segment.path[-2] for segment in tree.segments if segment.path[1:]}
    paths = [tree.indices_of(x) for x in tree.segments if x.path[-1] not in parents]
    rows = nn.utils.rnn.pad_sequence(paths, batch_first=True)
    found = torch.empty(len(tree.tokens), dtype=torch.int64)
    for row, path in enumerate(paths):
        found[path] = row * rows.shape[1] + torch.arange(len(path))
    device = hidden_states.device
    return forward(hidden_states[0, rows.to(device)]).flatten(0, 1)[None, found.to(device)]


def _with_routes(forward: Callable[..., Any], spec: ExpertsSpec, chosen: Tensor, x: Tensor) -> Any:
    """Its own choice could differ in a near tie, and would then train other experts."""
    logits, own, _ = forward(x)
    weights = logits.float().sigmoid() if spec.sigmoid else logits.float().softmax(-1)
    gates = weights.gather(1, chosen)
    gates = gates / (gates.sum(-1, keepdim=True) + 1e-20) if spec.normalises else gates
    scale = spec.sigmoid.routed_scaling_factor if spec.sigmoid else 1
    return logits, (gates * scale).to(own.dtype), chosen


def _checkpointed(forward: Callable[..., Tensor], x: Tensor, *args: Any, **options: Any) -> Tensor:
    """Reentrant, because ZeRO-3 frees the weights that the other kind would save."""
    x = x if x.requires_grad else x.detach().requires_grad_()  # as under a frozen embedding
    return checkpoint(lambda own: forward(own, *args, **options), x, use_reentrant=True)


class _Head(torch.autograd.Function):
    """Returns the exact values. Its backward pass makes the logits, a few rows at a time."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        ids: Tensor,
        temperature: float,
        exact: ExactValues,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, ids)
        ctx.temperature = temperature
        return torch.stack([x for x in (exact.logprobs, exact.entropy) if x is not None])

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Any, ...]:
        hidden, weight, ids = ctx.saved_tensors
        of_hidden = torch.empty_like(hidden)
        of_weight = (
            torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        )
        size = rows_at_once(len(weight), weight.device)
        for rows in (slice(start, start + size) for start in range(0, len(ids), size)):
            own, factors = hidden[rows].to(weight.dtype), gradients[:, rows, None] / ctx.temperature
            logprobs = (own @ weight.T).float().div_(ctx.temperature).log_softmax(-1)
            of_logits = logprobs.exp()
            if len(factors) > 1:
                logprobs -= (of_logits * logprobs).sum(1, keepdim=True)
            of_logits *= -factors[0] - (factors[1] * logprobs if len(factors) > 1 else 0)
            of_logits.scatter_add_(1, ids[rows, None], factors[0])
            of_hidden[rows] = of_logits.to(weight.dtype) @ weight
            if of_weight is not None:
                of_weight.addmm_(of_logits.T, own.float())
        return (
            of_hidden,
            None if of_weight is None else of_weight.to(weight.dtype),
            None,
            None,
            None,
        )


class GradientPass:
    def __init__(self, spec: ModelSpec, tree: PrefixTree, exact: ExactValues, body: Any) -> None:
        """`body` is transformers' text model, without its head."""
        self._spec = spec
        self._tree = tree
        self._exact = exact
        self._body = body

    @contextlib.contextmanager
    def _attending(self) -> Iterator[None]:
        token = _TREE.set(self._tree)
        try:
            with replaced(self._body.config, "_attn_implementation_internal", _ATTENTION):
                yield
        finally:
            _TREE.reset(token)

    def _layer(self, index: int, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """A checkpoint calls this again in the backward pass, so it makes its changes itself."""
        layer, block = self._body.layers[index], self._spec.layers[index].feed_forward
        with self._attending(), contextlib.ExitStack() as stack:
            stack.enter_context(replaced(layer, "gradient_checkpointing", False))
            for dropout in (x for x in layer.modules() if isinstance(x, nn.Dropout)):
                stack.enter_context(replaced(dropout, "training", False))  # as in the sampler
            if mixer := getattr(layer, "linear_attn", None):
                stack.enter_context(
                    replaced(mixer, "forward", partial(_along_paths, mixer.forward, self._tree))
                )
            if isinstance(block, ExpertsSpec):
                router = layer.mlp.router if block.is_biased else layer.mlp.gate
                routed = partial(
                    _with_routes, router.forward, block, self._exact.routes[index].long()
                )
                stack.enter_context(replaced(router, "forward", routed))
            return forward(*args, **options)

    def run(self, head: nn.Linear, targets: tuple[Tensor, Tensor], temperature: float) -> Tensor:
        """[1 or 2, targets]: the exact log-probabilities, and the entropies if there are any."""
        with self._attending(), contextlib.ExitStack() as stack:
            for index, layer in enumerate(self._body.layers):
                forward: Any = partial(self._layer, index, layer.forward)
                if layer.gradient_checkpointing and layer.training:
                    forward = partial(_checkpointed, forward)
                stack.enter_context(replaced(layer, "forward", forward))
                stack.enter_context(replaced(layer, "gradient_checkpointing", False))
            tokens, positions = self._tree.tokens[None], self._tree.positions[None]
            hidden = self._body(input_ids=tokens, position_ids=positions, use_cache=False)[0][0]

        def without_logits(rows: Tensor) -> Tensor:
            return _Head.apply(rows, head.weight, targets[1], temperature, self._exact)

        # It is called once, since under ZeRO-3 all ranks must gather its weight equally often.
        with replaced(head, "forward", without_logits):
            return head(hidden[targets[0]])
