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

from rollout.errors import InvalidInput
from rollout.kernels.interface import ForwardBatch, Kernels, LayerCache, LoraBatch
from rollout.models.interface import InputEmbeddings
from rollout.models.shards import TensorParallel
from rollout.models.weights import LiveWeights
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import ModelSpec, TransformersSpec

_NAME = "rollout"
_LACKING = (
    "s_aux",
    "position_bias",
    "alibi",
    "head_mask",
)  # attention options that our kernels lack
_PROBE_TOKENS = 12


@dataclass
class _PagedState:
    """Travels through the model as a keyword argument."""

    model: "TransformersModel"
    batch: ForwardBatch
    caches: list[LayerCache]
    layer: int = 0


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """query: [1, heads, tokens, size], already rotated. Returns [1, tokens, heads, size]."""
    if (state := options.get("paged")) is None:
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
    kernels = state.model.kernels
    size = query.shape[3]
    batch = state.batch
    if state.layer == len(state.caches):  # at start-up
        state.model.layouts.append((key.shape[1], size))
        state.caches.append(kernels.new_cache(2, key.shape[1], size))
    cache = state.caches[state.layer]
    state.layer = state.layer + 1
    query = query * ((options.get("scaling") or size**-0.5) * size**0.5)
    qkv = (
        torch.cat([query, key, value], 1)[0]
        .transpose(0, 1)
        .to(kernels.activation_dtype)
        .contiguous()
    )
    # The model has rotated already, so the kernel gets one position, with cosines of 1.
    no_rotation = (torch.arange(size, device=qkv.device) < size // 2).float()[None]
    at_position_zero = replace(batch, positions=torch.zeros_like(batch.positions))
    queries = kernels.rotate_and_cache(qkv, no_rotation, None, cache, at_position_zero)
    window = options.get("sliding_window") or state.model.spec.context_length
    state.model.windows.add(options.get("sliding_window"))
    return kernels.attend(queries, cache, batch, window, options.get("softcap") or 0.0)[None], None


AttentionInterface.register(_NAME, _attention)


def _probe_batch(tokens: Tensor, start: int) -> ForwardBatch:
    """Two sequences of equal length from position `start` on. Sequence i has slot i and page i."""
    count = tokens.shape[1]
    sequences = torch.arange(2, device=tokens.device)
    slots = sequences.repeat_interleave(count)
    positions = torch.arange(start, start + count, device=tokens.device).repeat(2)
    starts = torch.arange(3, device=tokens.device) * count
    kv_indices = slots * PAGE_SIZE + positions
    return ForwardBatch(
        sequences[:, None], 0, tokens.flatten(), positions, slots, kv_indices, starts
    )


class TransformersModel:
    parallel = TensorParallel()
    routes: Tensor | None = None

    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        assert isinstance(spec.network, TransformersSpec)
        self.spec = spec
        self.kernels = kernels
        self.layouts: list[tuple[int, int]] = []  # each layer's KV heads and head size
        self.windows: set[int | None] = set()
        config = AutoConfig.for_model(**json.loads(spec.network.config))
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
        family = self.spec.model_type
        device = self.kernels.device
        half = _PROBE_TOKENS // 2
        rows = torch.arange(2 * _PROBE_TOKENS).view(2, -1) * 7 % min(self.spec.vocab_size, 100)
        expected = (
            self.network(input_ids=rows.to(device), use_cache=False)
            .logits[:, half:]
            .flatten(0, 1)
            .float()
        )
        self._config._attn_implementation = _NAME
        caches = list[LayerCache]()
        try:
            for start in (0, half):
                batch = _probe_batch(rows[:, start : start + half].to(device), start)
                found = self.logits(self.forward(batch, caches))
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
        batch: ForwardBatch,
        caches: list[LayerCache],
        inputs: InputEmbeddings | None = None,
        lora: LoraBatch | None = None,
    ) -> Tensor:
        assert lora is None, "the front end refuses adapters for these models"
        x = self.network.get_input_embeddings()(batch.tokens)
        positions = batch.positions[None]
        if inputs:
            x = inputs.replace_rows(x)
            positions = positions if inputs.positions is None else inputs.positions[:, None]
        state = _PagedState(self, batch, caches)
        output = self._body(
            inputs_embeds=x[None], position_ids=positions, use_cache=False, paged=state
        )
        return output.last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.network.get_output_embeddings()(hidden).float()
        config = self._config
        logits *= (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )
        cap = getattr(config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    def pool(self, hidden: Tensor) -> Tensor:
        return hidden
