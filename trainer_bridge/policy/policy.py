"""Log-probabilities that equal the sampler's bit for bit, and have gradients."""

import contextlib
import json
import logging
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rollout.errors import InvalidInput, checks_keywords
from rollout.models.config import read_spec
from rollout.protocol.replay import Numerics
from rollout.protocol.settings import LARGEST, Settings
from rollout.protocol.validation import convert
from trainer_bridge.origin import Origin
from trainer_bridge.policy.attention import accept_trees
from trainer_bridge.policy.checkpointing import checkpointed_layers, with_exact_outputs
from trainer_bridge.policy.exact import Arithmetic, ExactPass, ExactValues
from trainer_bridge.policy.gradients import gradient_carrier
from trainer_bridge.policy.hooks import prepare_call, without_noise
from trainer_bridge.policy.images import TreeImages, feeding_images, place_images
from trainer_bridge.policy.rows import ScoredRows
from trainer_bridge.policy.targets import Entropy, Targets
from trainer_bridge.policy.tree import PrefixTree
from trainer_bridge.policy.verdict import require_reproduced
from trainer_bridge.stream.batch import Batch
from trainer_bridge.weights.peft_layers import module_in_use
from trainer_bridge.weights.source import Weight, WeightSource

if TYPE_CHECKING:  # importing it takes seconds
    from rollout.models.vision import ImageProcessor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PolicyOutput:
    """Both are [rows, width] as the ids are, in float32, and 0 outside the loss mask."""

    logprobs: Tensor
    entropy: Tensor | None = None


def _kernels_for(served: Numerics | None, device: torch.device) -> str:
    """On a CPU, Triton's kernels run only in its interpreter."""
    is_interpreted = served and served.kernels == "triton" and os.environ.get("TRITON_INTERPRET")
    return "triton" if device.type != "cpu" or is_interpreted else "cpu"


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Policy:
    """>>> out = Policy(engine)(batch)
    >>> out = Policy(model)(input_ids=ids, loss_mask=mask)

    If the model is sharded, every rank must call it equally often.
    """

    @checks_keywords
    def __init__(
        self,
        model: Any,
        *,
        dtype: torch.dtype | None = None,
        numerics: dict[str, Any] | None = None,
        adapter_only: bool = False,
        image_processor: str | os.PathLike[str] | None = None,
        check_exact: bool = True,
    ) -> None:
        """`model` is a transformers or PEFT model, in all the wrappers that it trains in.

        A stream's batch says how its servers compute. For plain tensors, give their `--dtype` as
        `dtype` or the `numerics` of their `/server_info`, and `adapter_only` for unmerged LoRA.
        `image_processor` is a folder or a hub name, in place of the one that the servers loaded.
        """
        if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise InvalidInput(f"dtype must be torch.float32, bfloat16 or float16, not {dtype!r}")
        self._model, self._dtype = model, dtype
        self._numerics = None if numerics is None else convert(numerics, Numerics, "numerics")
        self._is_adapter_only = adapter_only
        self._processor_location = image_processor and os.fspath(image_processor)
        self._checks_exact = check_exact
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
        self._passes: dict[Arithmetic, ExactPass] = {}
        self._image_processor: ImageProcessor | None = None
        self._warned: set[str] = set()

    def _head(self) -> nn.Linear:
        head = self._network.lm_head
        head = module_in_use(head) if hasattr(head, "original_module") else head
        if not isinstance(head, nn.Linear):
            raise InvalidInput("Policy does not support an adapter on lm_head: use modules_to_save")
        return head

    def _arithmetic(
        self, served: Numerics | None, origin: Origin | None, like: Weight
    ) -> Arithmetic:
        kernels, context = _kernels_for(served, like.device), self._spec.context_length
        has_adapter = origin.has_adapter if origin else self._is_adapter_only
        if served is None:
            dtype = _name_of(self._dtype or like.base.dtype)
            return Arithmetic(
                kernels,
                like.device,
                dtype,
                context,
                has_adapter=has_adapter,
                prefers_bfloat16=self._dtype == torch.bfloat16,
            )
        if self._dtype and _name_of(self._dtype) != served.dtype:
            raise InvalidInput(
                f"Policy's dtype is {self._dtype}, but the servers' is {served.dtype}"
            )
        return Arithmetic(
            kernels,
            like.device,
            served.dtype,
            max(context, origin.context_length if origin else 0),
            served.kv_cache_dtype if served.kernels == kernels else None,
            served.tp_size,
            served.tower_threads,
            has_adapter,
            prefers_bfloat16=served.operand_dtype == "bfloat16",
        )

    def _exact_pass(self, arithmetic: Arithmetic) -> ExactPass:
        if arithmetic not in self._passes:
            self._passes[arithmetic] = ExactPass(self._spec, arithmetic)
        return self._passes[arithmetic]

    def _warn_of_obstacles(self, origin: Origin) -> None:
        if new := sorted(
            set(filter(None, map(origin.obstacle_to, origin.numerics))) - self._warned
        ):
            log.warning("Policy cannot equal the sampler bit for bit: %s", "; ".join(new))
            self._warned.update(new)

    def _images(self, rows: ScoredRows) -> TreeImages | None:
        if not (spare := rows.any_image) or rows.origin is None:
            return None
        if not self._spec.has_vision:
            raise InvalidInput(
                "the batch has images, but the model has no vision tower: load it with "
                "AutoModelForImageTextToText"
            )
        if self._image_processor is None:
            from rollout.models.vision import ImageProcessor

            location = self._processor_location or rows.origin.processors
            settings = Settings(model_path=location, max_image_pixels=LARGEST)
            self._image_processor = ImageProcessor(self._spec, rows.tree.tokens.device, settings)
        return place_images(self._image_processor, rows.tree, rows.prompts_and_images, spare)

    def _gradient_carrier(
        self, tree: PrefixTree, images: TreeImages | None, targets: Targets, exact: ExactValues
    ) -> Tensor:
        body = self._network.get_decoder()
        accept_trees(body.config)
        call = prepare_call(self._spec, body.layers, tree, exact.routes)
        with (
            without_noise(self._network),
            with_exact_outputs(body.layers, exact.outputs),
            feeding_images(self._network, images) if images else contextlib.nullcontext(),
        ):
            return gradient_carrier(self._model, self._head(), call, targets)

    @checks_keywords
    def __call__(
        self,
        batch: Batch | None = None,
        temperature: float | None = None,
        *,
        entropy: Entropy = False,
        input_ids: Tensor | None = None,
        loss_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> PolicyOutput:
        """Score a batch, or the tokens of `input_ids` at which `loss_mask` is true.

        `attention_mask` is needed for padding that is not on the right. The default `temperature`
        is the one that sampled, or 1 for plain tensors. `torch.no_grad()` skips the gradient pass.
        """
        plain = input_ids, loss_mask, attention_mask
        if batch is not None and (
            not isinstance(batch, Batch) or any(x is not None for x in plain)
        ):
            raise InvalidInput("give either a batch, or input_ids= and loss_mask= by name")
        weights = self._source.weights()
        device = weights[0].device
        rows = ScoredRows(batch, plain, temperature, self._spec, device)
        known = next(filter(None, [*rows.servers, self._numerics]), self._spec)
        targets = rows.targets(entropy, known.placeholder_ids)
        origin, images = rows.origin, self._images(rows)
        trains = torch.is_grad_enabled() and any(
            x.requires_grad for each in weights for x in (each.base, *each.adapter_tensors)
        )
        kept_layers = checkpointed_layers(self._network.get_decoder().layers) if trains else ()

        # One pass, unless the servers differ, say in their tensor-parallel size.
        by_server = {
            served: self._arithmetic(served, origin, weights[0])
            for served in rows.servers or [self._numerics]
        }
        first, *others = dict.fromkeys(by_server.values())
        with (
            torch.autocast(device.type, enabled=False),
            torch.cuda.device_of(rows.tree.tokens),  # Triton launches on the current GPU
            torch.inference_mode(False),  # a pass keeps its buffers for later calls
            torch.no_grad(),
        ):
            exact = self._exact_pass(first).run(weights, rows.tree, images, targets, kept_layers)
            values = exact.values
            for other in others:
                own = self._exact_pass(other).run(weights, rows.tree, images, targets).values
                is_own = [by_server.get(served) == other for served in rows.numerics]
                values = own.where(torch.tensor(is_own, dtype=torch.bool, device=device), values)
        if trains:
            values = values + self._gradient_carrier(rows.tree, images, targets, exact)
        if batch is not None and origin:
            self._warn_of_obstacles(origin)
            if self._checks_exact:
                found, trained = values[0].detach(), self._network if trains else None
                require_reproduced(found, rows.owed(), origin, batch.version, weights, trained)
        return PolicyOutput(*rows.laid_out(values))
