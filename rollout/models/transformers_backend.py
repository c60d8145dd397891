"""Any attention-only causal model of transformers, with our paged attention plugged in.

A batch goes through it as one long row. Nothing is assumed about the model: at start-up its layers
are counted as they call us, and our result is compared with that of its own attention.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.initialization import no_init_weights

from rollout.engine.execution.batch import BatchBuilder
from rollout.engine.execution.extras import Extras
from rollout.engine.scheduling.plan import Chunk
from rollout.errors import InvalidInput
from rollout.kernels.interface import Batch, Kernels, LayerCache, LoraBatch
from rollout.models.shards import Ranks
from rollout.models.spec import ModelSpec
from rollout.models.weights import LiveWeights

_NAME = "rollout"
_LACKING = ("s_aux", "position_bias", "alibi", "head_mask")  # options of attention that we lack
_PROBE_TOKENS = 12


@dataclass
class _Step:
    """Travels through the model as a keyword argument."""

    model: "Foreign"
    batch: Batch
    caches: list[LayerCache]
    layer: int = 0


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """query: [1, heads, tokens, size], already rotated. Returns [1, tokens, heads, size]."""
    if (step := options.get("paged")) is None:
        raise InvalidInput("its layers do not pass keyword arguments on to their attention")
    lacking = [name for name in _LACKING if options.get(name) is not None]
    if (
        lacking
        or mask is not None
        or not getattr(module, "is_causal", True)
        or key.shape != value.shape
    ):
        raise InvalidInput(
            f"its attention needs {', '.join(lacking) or 'a mask or layout of its own'}"
        )
    kernels, size, batch = step.model.kernels, query.shape[3], step.batch
    if step.layer == len(step.caches):  # at start-up
        step.model.layouts.append((key.shape[1], size))
        step.caches.append(kernels.new_cache(2, key.shape[1], size))
    cache, step.layer = step.caches[step.layer], step.layer + 1
    query = query * ((options.get("scaling") or size**-0.5) * size**0.5)
    qkv = (
        torch.cat([query, key, value], 1)[0]
        .transpose(0, 1)
        .to(kernels.activation_dtype)
        .contiguous()
    )
    no_turn = (torch.arange(size, device=qkv.device) < size // 2).float()[None]
    unplaced = replace(batch, positions=torch.zeros_like(batch.positions))
    queries = kernels.rotate_and_cache(qkv, no_turn, None, cache, unplaced)
    window = options.get("sliding_window") or step.model.spec.context_length
    step.model.windows.add(options.get("sliding_window"))
    return kernels.attend(queries, cache, batch, window, options.get("softcap") or 0.0)[None], None


AttentionInterface.register(_NAME, _attention)


class Foreign:
    ranks = Ranks()
    routes: Tensor | None = None

    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        self.spec, self.kernels = spec, kernels
        self.layouts: list[tuple[int, int]] = []  # each layer's KV heads and head size
        self.windows: set[int | None] = set()
        config = AutoConfig.for_model(**json.loads(spec.foreign_config or ""))
        kind: Any = AutoModelForImageTextToText if spec.has_vision else AutoModelForCausalLM
        with no_init_weights(), kernels.device:
            self.network = kind.from_config(
                config,
                dtype=kernels.activation_dtype,
                attn_implementation="eager",
                trust_remote_code=False,
            )
        self.network.eval().requires_grad_(False).tie_weights()
        self._body = (
            self.network.model.get_decoder() if spec.has_vision else self.network.base_model
        )
        self._config = self._body.config
        self.weights = LiveWeights(kernels, getattr(torch, spec.dtype))
        self.weights.adopt(self.network)

    def verify(self) -> None:
        """Two sequences, computed together and in two steps, must give what transformers gives."""
        family, device, half = self.spec.model_type, self.kernels.device, _PROBE_TOKENS // 2
        rows = torch.arange(2 * _PROBE_TOKENS).view(2, -1) * 7 % min(self.spec.vocab_size, 100)
        expected = (
            self.network(input_ids=rows.to(device), use_cache=False)
            .logits[:, half:]
            .flatten(0, 1)
            .float()
        )
        self._config._attn_implementation, caches = _NAME, list[LayerCache]()
        try:
            for start in (0, half):
                tokens = rows[:, start : start + half].tolist()
                plan = [Chunk(tokens[slot], start, slot, pages=[slot]) for slot in (0, 1)]
                found = self.logits(self.forward(BatchBuilder(device, 0).build(plan), caches))
        except (InvalidInput, TypeError, KeyError) as error:
            raise InvalidInput(f"{family} is not supported: {error}") from None
        tolerance = 1e-3 if self.kernels.activation_dtype == torch.float32 else 5e-2
        if not caches or not (found - expected).abs().max() <= tolerance * expected.abs().max():
            raise InvalidInput(
                f"{family} is not supported: with paged attention, it does not compute what "
                "transformers does (it may have recurrent layers, or attention of its own)"
            )
        kinds = getattr(self._config, "layer_types", None)
        window = getattr(self._config, "sliding_window", None)
        if window and (not kinds or "sliding_attention" in kinds) and window not in self.windows:
            raise InvalidInput(f"{family} is not supported: its sliding_window is only in a mask")

    @property
    def cache_bytes_per_token(self) -> int:
        return (
            sum(2 * heads * size for heads, size in self.layouts)
            * self.kernels.activation_dtype.itemsize
        )

    def new_caches(self, pages: int) -> list[LayerCache]:
        return [self.kernels.new_cache(pages, heads, size) for heads, size in self.layouts]

    def forward(
        self,
        batch: Batch,
        caches: list[LayerCache],
        extras: Extras | None = None,
        lora: LoraBatch | None = None,
    ) -> Tensor:
        assert lora is None, "the front end refuses adapters for these models"
        x, positions = self.network.get_input_embeddings()(batch.tokens), batch.positions[None]
        if extras:
            x = extras.embed(x)
            positions = positions if extras.positions is None else extras.positions[:, None]
        step = _Step(self, batch, caches)
        output = self._body(
            inputs_embeds=x[None], position_ids=positions, use_cache=False, paged=step
        )
        return output.last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits, config = self.network.get_output_embeddings()(hidden).float(), self._config
        logits *= (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )
        cap = getattr(config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    def pool(self, hidden: Tensor) -> Tensor:
        return hidden
