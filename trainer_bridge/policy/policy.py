"""Log-probabilities that equal the sampler's bit for bit, and have gradients."""

import json
import logging
import os
from dataclasses import dataclass
from typing import Any, cast

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from rollout.errors import InvalidInput
from rollout.kernels import choose_kernels
from rollout.models.config import read_spec
from rollout.protocol.sampling import GREEDY_BELOW
from rollout.runtime.system import usable_cores
from trainer_bridge.policy.exact import ExactPass
from trainer_bridge.policy.gradients import GradientPass, replaced
from trainer_bridge.policy.tree import pack
from trainer_bridge.stream.batch import Batch, Origin
from trainer_bridge.sync.parameters import list_weights, unwrap, without_wrappers
from trainer_bridge.sync.peft_layers import module_in_use

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PolicyOutput:
    """Both are [rows, width] as `batch.logprobs` is, in float32, and 0 outside the loss mask."""

    logprobs: Tensor
    entropy: Tensor | None = None


def _differences(origin: Origin, device: torch.device, kernels: str) -> list[str]:
    """Why the servers that sampled a batch may have had other bits."""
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


class Policy:
    """>>> out = Policy(engine)(batch)

    Under ZeRO-3, every rank must call it equally often. docs/policy.md has the conditions.
    """

    def __init__(self, model: Any) -> None:
        """`model` is a transformers or PEFT model, or a DeepSpeed engine."""
        self._model = model
        self._network = cast(Any, unwrap(model))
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
        self._passes: dict[tuple[str, torch.device], ExactPass] = {}
        self._warned: set[str] = set()

    def _head(self) -> nn.Linear:
        head = self._network.lm_head
        head = module_in_use(head) if hasattr(head, "original_module") else head
        if not isinstance(head, nn.Linear):
            raise InvalidInput("Policy does not support an adapter on lm_head: use modules_to_save")
        return head

    def _exact_pass(self, origin: Origin | None, own: Tensor) -> ExactPass:
        """In the servers' dtype, so that a trainer may keep its weights in a wider one."""
        dtype = origin.servers[0]["dtype"] if origin else str(own.dtype).removeprefix("torch.")
        name = "cpu" if own.device.type == "cpu" else "triton"
        if origin and {info["kernels"] for info in origin.servers} == {"triton"}:
            name = "triton" if name == "triton" or _is_interpreted() else name
        if (dtype, own.device) not in self._passes:
            threads = min(torch.get_num_threads(), usable_cores())
            kernels = choose_kernels(name, own.device, getattr(torch, dtype), True, threads)
            self._passes[dtype, own.device] = ExactPass(replace(self._spec, dtype=dtype), kernels)
        if new := sorted(
            set(_differences(origin, own.device, name) if origin else ()) - self._warned
        ):
            log.warning("Policy cannot equal the sampler bit for bit: %s", "; ".join(new))
            self._warned.update(new)
        return self._passes[dtype, own.device]

    def __call__(
        self, batch: Batch, temperature: float | None = None, *, entropy: bool = False
    ) -> PolicyOutput:
        """`temperature` is the stream's by default. `torch.no_grad()` skips torch's pass."""
        if any(group.images for group in batch.groups):
            raise InvalidInput("Policy does not support images")
        origin = batch._origin
        if temperature is None:
            temperature = origin.temperature if origin else 1.0
        return self._score(batch.input_ids, batch.loss_mask, origin, temperature, entropy)

    def _score(
        self, ids: Tensor, mask: Tensor, origin: Origin | None, temperature: float, entropy: bool
    ) -> PolicyOutput:
        """`ids` and `mask` are [rows, width], padded on the right."""
        if not 0 <= temperature <= 1e9:
            raise InvalidInput(f"temperature must be from 0 to 1e9, not {temperature}")
        temperature = 1.0 if temperature < GREEDY_BELOW else temperature
        weights = list_weights(self._model, None)
        device = weights[0].base.device
        ids, mask = ids.to(device), mask.to(device)
        if mask[:, 0].any():
            raise InvalidInput("a row's first token cannot be trained: nothing predicts it")
        # A row is needed up to the token before its last trained one.
        lengths = (mask * torch.arange(mask.shape[1], device=device)).amax(1).clamp(min=1).tolist()
        if max(lengths) > self._spec.context_length:
            raise InvalidInput(
                f"a row is longer than the model's {self._spec.context_length} tokens"
            )
        tree = pack(ids, lengths)
        targets = tree.places[:, :-1][mask[:, 1:]], ids[mask]
        exact = self._exact_pass(origin, weights[0].base).run(
            weights, tree, targets, temperature, entropy
        )

        values: Any = [each for each in (exact.logprobs, exact.entropy) if each is not None]
        if torch.is_grad_enabled() and any(x.requires_grad for w in weights for x in w.parts):
            gradients = GradientPass(self._spec, tree, exact, self._network.get_decoder())

            def forward() -> Tensor:
                return gradients.run(self._head(), targets, temperature)

            # Through the engine's own call, on which its hooks and its timers depend.
            with replaced(without_wrappers(self._model), "forward", forward):
                values = self._model()
        zeros = torch.zeros(mask.shape, device=device)
        return PolicyOutput(*(zeros.masked_scatter(mask, each) for each in values))


def _is_interpreted() -> bool:
    return bool(os.environ.get("TRITON_INTERPRET"))
