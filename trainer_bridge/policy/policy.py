"""Log-probabilities that equal the sampler's bit for bit, and have gradients."""

import json
import logging
import os
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from rollout.errors import InvalidInput, checks_keywords
from rollout.kernels import choose_kernels
from rollout.models.config import read_spec
from rollout.protocol.sampling import scoring_temperature
from rollout.runtime.system import usable_cores
from trainer_bridge.policy.attention import accept_trees
from trainer_bridge.policy.exact import ExactPass, Targets
from trainer_bridge.policy.gradients import with_gradients
from trainer_bridge.policy.hooks import prepare_call
from trainer_bridge.policy.tree import PrefixTree, pack
from trainer_bridge.stream.batch import Batch, Origin
from trainer_bridge.weights.peft_layers import module_in_use
from trainer_bridge.weights.source import WeightSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PolicyOutput:
    """Both are [rows, width] as the ids are, in float32, and 0 outside the loss mask."""

    logprobs: Tensor
    entropy: Tensor | None = None


def _differences(origin: Origin, device: torch.device, kernels: str) -> list[str]:
    """The reasons why these servers' log-probabilities may differ from ours in their bits."""
    found = {
        "the stream has penalties, a logit bias, a grammar or min_new_tokens": origin.is_adjusted,
        "the servers apply an adapter that is not merged": origin.has_adapter,
    }
    for info in origin.servers:
        kv_dtypes = ("auto", "float32" if kernels == "cpu" else info["dtype"])
        is_exact = info["kernels"] == "cpu" or info["enable_deterministic_inference"]
        own = {
            f"a server runs the {info['kernels']} kernels on {info['device']}": (
                (info["kernels"], info["device"]) != (kernels, device.type)
            ),
            "a server lacks --enable-deterministic-inference": not is_exact,
            "a server has tensor parallelism": info["tp_size"] > 1,
            "a server has another --kv-cache-dtype": info["kv_cache_dtype"] not in kv_dtypes,
            "a server has --json-model-override-args": info["json_model_override_args"] != "{}",
        }
        found |= {reason: True for reason, applies in own.items() if applies}
    return [reason for reason, applies in found.items() if applies]


def _kernels_for(origin: Origin | None, device: torch.device) -> str:
    """On a CPU, Triton's kernels run only in its interpreter."""
    follows_triton = origin and all(info["kernels"] == "triton" for info in origin.servers)
    is_interpreted = follows_triton and os.environ.get("TRITON_INTERPRET")
    return "triton" if device.type != "cpu" or is_interpreted else "cpu"


def _checked_rows(input_ids: Any, loss_mask: Any, attention_mask: Any) -> tuple[Tensor, ...]:
    """The ids, whether each is scored, and whether each is a token and no padding."""
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or not input_ids.numel():
        raise InvalidInput("give a batch, or input_ids of [rows, width] and a loss_mask")
    if input_ids.is_floating_point():
        raise InvalidInput(f"input_ids must be integers, not {input_ids.dtype}")
    attention_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    for name, mask in (("loss_mask", loss_mask), ("attention_mask", attention_mask)):
        if not isinstance(mask, Tensor) or mask.shape != input_ids.shape:
            raise InvalidInput(f"{name} must be a tensor of the shape of input_ids")
    return input_ids.long(), loss_mask.bool(), attention_mask.bool()


class Policy:
    """>>> out = Policy(engine)(batch)
    >>> out = Policy(model)(input_ids=ids, loss_mask=mask)

    If the model is sharded, every rank must call it equally often. See docs/policy.md.
    """

    def __init__(self, model: Any, *, dtype: torch.dtype | None = None) -> None:
        """`model` is a transformers or PEFT model, in all the wrappers that it trains in.

        `dtype` is the servers'. A stream's batch names it, and otherwise it is the weights' own.
        """
        if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise InvalidInput(f"dtype must be torch.float32, bfloat16 or float16, not {dtype!r}")
        self._model, self._dtype = model, dtype
        self._source = WeightSource(model)
        self._network = self._source.network
        if not all(hasattr(self._network, name) for name in ("config", "lm_head")):
            kind = type(self._network).__name__
            raise InvalidInput(f"Policy needs a causal model of transformers, not {kind}")
        config = json.loads(self._network.config.to_json_string(use_diff=False))
        self._spec = read_spec(config | {"architectures": None}, {}, {})
        if self._spec.uses_transformers:
            raise InvalidInput(
                f"Policy does not support {self._spec.model_type}: our decoder does not run it"
            )
        self._head()
        self._passes: dict[tuple[torch.dtype, torch.device], ExactPass] = {}
        self._warned: set[str] = set()

    def _head(self) -> nn.Linear:
        head = self._network.lm_head
        head = module_in_use(head) if hasattr(head, "original_module") else head
        if not isinstance(head, nn.Linear):
            raise InvalidInput("Policy does not support an adapter on lm_head: use modules_to_save")
        return head

    def _exact_pass(
        self, origin: Origin | None, device: torch.device, dtype: torch.dtype
    ) -> ExactPass:
        """It computes in the servers' dtype, so a trainer may keep its weights in a wider one."""
        name = _kernels_for(origin, device)
        if origin:
            dtype = getattr(torch, origin.servers[0]["dtype"])
            if self._dtype not in (None, dtype):
                raise InvalidInput(f"Policy's dtype is {self._dtype}, but the servers' is {dtype}")
            if new := sorted(set(_differences(origin, device, name)) - self._warned):
                log.warning("Policy cannot equal the sampler bit for bit: %s", "; ".join(new))
                self._warned.update(new)
        if (dtype, device) not in self._passes:
            threads = min(torch.get_num_threads(), usable_cores())
            kernels = choose_kernels(name, device, dtype, True, threads)
            spec = replace(self._spec, dtype=str(dtype).removeprefix("torch."))
            self._passes[dtype, device] = ExactPass(spec, kernels)
        return self._passes[dtype, device]

    @checks_keywords
    def __call__(
        self,
        batch: Batch | None = None,
        temperature: float | None = None,
        *,
        entropy: bool = False,
        input_ids: Tensor | None = None,
        loss_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        origin: Origin | None = None,
    ) -> PolicyOutput:
        """Score a batch, or the tokens of `input_ids` at which `loss_mask` is true.

        `attention_mask` is needed for padding that is not on the right. `origin` describes the
        sampler, as a stream's batch does. It gives the default `temperature`, which is otherwise 1.
        `torch.no_grad()` skips the gradient pass.
        """
        if batch is not None:
            if not isinstance(batch, Batch) or any(
                each is not None for each in (input_ids, loss_mask, attention_mask, origin)
            ):
                raise InvalidInput("give either a batch, or input_ids= and loss_mask= by name")
            if any(group.images for group in batch.groups):
                raise InvalidInput("Policy does not support images")
            input_ids, loss_mask, origin = batch.input_ids, batch.loss_mask, batch._origin
        if temperature is None:
            temperature = origin.temperature if origin else 1.0
        if not 0 <= temperature <= 1e9:
            raise InvalidInput(f"temperature must be from 0 to 1e9, not {temperature}")
        weights = self._source.weights()
        device = weights[0].device
        ids, mask, is_token = (
            x.to(device) for x in _checked_rows(input_ids, loss_mask, attention_mask)
        )
        tree, places = self._pack(ids, mask, is_token)
        targets = Targets(ids[mask], places, scoring_temperature(temperature))

        exact_pass = self._exact_pass(origin, device, self._dtype or weights[0].base.dtype)
        with torch.autocast(device.type, enabled=False):
            exact = exact_pass.run(weights, tree, targets, entropy)
        values = exact.values
        trains = any(
            x.requires_grad for each in weights for x in (each.base, *each.adapter_tensors)
        )
        if trains and torch.is_grad_enabled():
            body = self._network.get_decoder()
            accept_trees(body.config)
            call = prepare_call(self._spec, body.layers, tree, exact.routes)
            values = with_gradients(values, self._model, self._head(), call, targets)
        zeros = torch.zeros(mask.shape, device=device)
        return PolicyOutput(*(zeros.masked_scatter(mask, each) for each in values))

    def _pack(self, ids: Tensor, mask: Tensor, is_token: Tensor) -> tuple[PrefixTree, Tensor]:
        """The rows' tree, and for each scored token the packed token that predicts it."""
        if (mask & ~is_token).any():
            raise InvalidInput("loss_mask is true where attention_mask marks padding")
        order = (~is_token).argsort(dim=1, stable=True)  # moves the padding to the right
        ids, mask = ids.gather(1, order), mask.gather(1, order)
        if mask[:, 0].any():
            raise InvalidInput("a row's first token cannot be trained: nothing predicts it")
        # A row is needed up to the token before its last scored one.
        columns = torch.arange(mask.shape[1], device=ids.device)
        lengths = (mask * columns).amax(1).clamp(min=1).tolist()
        if max(lengths) > (context := self._spec.context_length):
            raise InvalidInput(f"a row is longer than the model's {context} tokens")
        tree = pack(ids, lengths)
        used = torch.cat([tree.tokens, ids[mask]])
        if used.min() < 0 or used.max() >= self._spec.vocab_size:
            raise InvalidInput(f"input_ids must be from 0 to {self._spec.vocab_size - 1}")
        return tree, tree.places[:, :-1][mask[:, 1:]]
